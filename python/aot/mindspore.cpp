// The C ABI in the form of MindSpore's "aot" custom operators, which needs none of MindSpore's headers.
//
// An operator gets its inputs and then its outputs, as dense buffers. Both operators here start with query, key, value,
// mask, options, and anyattn/mindspore/_operators.py describes them.
#include <stdexcept>
#include <string>
#include <string_view>

#include "anyattn/anyattn.hpp"

namespace {

enum Slot : int {
  kQuery,
  kKey,
  kValue,
  kMask,
  kOptions,
  kOutput,
  kState,
  kGradOutput,
  kGradQuery,
  kGradKey,
  kGradValue,
  kGradMask
};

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

  /// The state holds the log-sum-exp, its residual, and then any residual of the output.
  template <class Tensors>
  Tensors with_results(Tensors tensors) const {
    tensors.size = sizeof tensors;
    tensors.output = tensor(kOutput);
    const anyattn_tensor state = tensor(kState);
    const int64_t* shape = tensors.output.shape;
    const int64_t rows = shape[0] * shape[1] * shape[2];
    const auto residual_words = int64_t(anyattn::output_residual_bytes(tensors.output) / sizeof(float));
    if (state.dtype != ANYATTN_FLOAT32 || state.shape[3] != 2 * rows + residual_words) {
      throw std::runtime_error("anyattn: the buffer that MindSpore passed for the log-sum-exp does not fit the output");
    }
    auto* words = static_cast<float*>(state.data);
    tensors.lse = words;
    tensors.lse_residual = words + rows;
    tensors.output_residual = words + 2 * rows;
    return tensors;
  }
};

/// MindSpore reports an exception with its message, and a status with only its number.
template <class Body>
int reported(const Body& body) try {
  body();
  return 0;
} catch (const anyattn::Error& error) {
  throw std::runtime_error(std::string("anyattn: ") + error.what());
}

}  // namespace

extern "C" ANYATTN_API int anyattn_mindspore_forward(int /*count*/, void** data, int* ranks, int64_t** shapes,
                                                     const char** dtypes, void* /*stream*/, void* /*extra*/) {
  const Arguments given{data, ranks, shapes, dtypes};
  return reported([&] { anyattn::Context().forward(given.problem(), given.with_results(anyattn_forward_tensors{})); });
}

extern "C" ANYATTN_API int anyattn_mindspore_backward(int /*count*/, void** data, int* ranks, int64_t** shapes,
                                                      const char** dtypes, void* /*stream*/, void* /*extra*/) {
  const Arguments given{data, ranks, shapes, dtypes};
  const anyattn_backward_tensors tensors{
      .grad_output = given.tensor(kGradOutput),
      .grad_query = given.tensor(kGradQuery),
      .grad_key = given.tensor(kGradKey),
      .grad_value = given.tensor(kGradValue),
      .grad_mask = given.tensor(kGradMask),
  };
  anyattn_problem problem = given.problem();
  if (tensors.grad_mask.dtype != ANYATTN_ABSENT) problem.flags |= ANYATTN_MASK_GRADIENT;
  return reported([&] { anyattn::Context().backward(problem, given.with_results(tensors)); });
}
