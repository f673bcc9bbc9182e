// The C ABI in the form of MindSpore's "aot" custom operators, which needs none of MindSpore's headers.
//
// An operator gets its inputs and then its outputs, as dense buffers. Both operators here start with query, key, value,
// mask, options, and anyattn/mindspore/_operators.py describes them.
#include <algorithm>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "anyattn/anyattn.h"

namespace {

enum Slot : int {
  kQuery,
  kKey,
  kValue,
  kMask,
  kOptions,
  kOutput,
  kLse,
  kGradOutput,
  kGradQuery,
  kGradKey,
  kGradValue,
  kGradMask
};

/// MindSpore reports an exception with its message, and a status with only its number.
void check(anyattn_status status) {
  if (status != ANYATTN_OK) throw std::runtime_error(std::string("anyattn: ") + anyattn_last_error());
}

anyattn_dtype read_dtype(std::string_view name) {
  if (name == "float32") return ANYATTN_FLOAT32;
  if (name == "float16") return ANYATTN_FLOAT16;
  if (name == "bfloat16") return ANYATTN_BFLOAT16;
  if (name == "float64") return ANYATTN_FLOAT64;
  if (name == "bool") return ANYATTN_BOOL;
  throw std::runtime_error("anyattn: MindSpore passed a tensor of the unknown dtype '" + std::string(name) + "'");
}

struct Arguments {
  void** data;
  const int* ranks;
  int64_t** shapes;
  const char** dtypes;

  /// Adds the leading axes here, as MindSpore's graphs cannot reshape bfloat16 on the CPU.
  anyattn_tensor tensor(Slot slot) const {
    if (ranks[slot] > 4) return {};
    const int missing = 4 - ranks[slot];
    anyattn_tensor result{.data = data[slot], .dtype = read_dtype(dtypes[slot])};
    int64_t stride = 1;
    for (int axis = 3; axis >= 0; stride *= result.shape[axis--]) {
      result.shape[axis] = axis < missing ? 1 : shapes[slot][axis - missing];
      result.strides[axis] = stride;
    }
    return result;
  }

  anyattn_problem problem() const {
    const auto* options = static_cast<const double*>(data[kOptions]);
    return {
        .size = sizeof(anyattn_problem),
        .query = tensor(kQuery),
        .key = tensor(kKey),
        .value = tensor(kValue),
        .mask = tensor(kMask),
        .flags = uint32_t(options[0]),
        .backend = ANYATTN_BACKEND_CPU,
        .scale = options[1],
    };
  }

  /// Plane 0 is the log-sum-exp, and plane 1 its residual.
  float* lse(int plane) const {
    const anyattn_tensor planes = tensor(kLse), query = tensor(kQuery);
    if (planes.dtype != ANYATTN_FLOAT32 || planes.shape[0] != 2 ||
        !std::equal(planes.shape + 1, planes.shape + 4, query.shape)) {
      throw std::runtime_error("anyattn: the buffer that MindSpore passed for the log-sum-exp does not fit the query");
    }
    return static_cast<float*>(planes.data) + plane * planes.strides[0];
  }
};

template <auto kMeasure, auto kRun, class Tensors>
int launch(const anyattn_problem& problem, const Tensors& tensors) {
  anyattn_context context{.size = sizeof(anyattn_context)};
  check(kMeasure(&problem, &tensors, &context, &context.workspace_bytes));
  const std::unique_ptr<std::byte[]> workspace(new std::byte[context.workspace_bytes]);
  context.workspace = workspace.get();
  check(kRun(&problem, &tensors, &context));
  return 0;
}

}  // namespace

extern "C" ANYATTN_API int anyattn_mindspore_forward(int /*count*/, void** data, int* ranks, int64_t** shapes,
                                                     const char** dtypes, void* /*stream*/, void* /*extra*/) {
  const Arguments given{data, ranks, shapes, dtypes};
  const anyattn_forward_tensors tensors{
      .size = sizeof(anyattn_forward_tensors),
      .output = given.tensor(kOutput),
      .lse = given.lse(0),
      .lse_residual = given.lse(1),
  };
  return launch<anyattn_forward_workspace, anyattn_forward>(given.problem(), tensors);
}

extern "C" ANYATTN_API int anyattn_mindspore_backward(int /*count*/, void** data, int* ranks, int64_t** shapes,
                                                      const char** dtypes, void* /*stream*/, void* /*extra*/) {
  const Arguments given{data, ranks, shapes, dtypes};
  const anyattn_backward_tensors tensors{
      .size = sizeof(anyattn_backward_tensors),
      .output = given.tensor(kOutput),
      .lse = given.lse(0),
      .lse_residual = given.lse(1),
      .grad_output = given.tensor(kGradOutput),
      .grad_query = given.tensor(kGradQuery),
      .grad_key = given.tensor(kGradKey),
      .grad_value = given.tensor(kGradValue),
      .grad_mask = given.tensor(kGradMask),
  };
  anyattn_problem problem = given.problem();
  if (tensors.grad_mask.dtype != ANYATTN_ABSENT) problem.flags |= ANYATTN_MASK_GRADIENT;
  return launch<anyattn_backward_workspace, anyattn_backward>(problem, tensors);
}
