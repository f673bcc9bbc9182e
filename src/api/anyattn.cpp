// The C ABI: reads size-tagged structs, and turns exceptions into status codes.
#include "anyattn/anyattn.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "api/plan.hpp"
#include "attention/validate.hpp"
#include "core/error.hpp"
#include "cpu/attention/backend.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/status.hpp"

namespace anyattn {
namespace {

thread_local std::string last_error;
thread_local std::string last_text;

template <class Body>
anyattn_status guarded(const Body& body) noexcept {
  try {
    body();
    return ANYATTN_OK;
  } catch (const InvalidArgument& error) {
    last_error = error.what();
    return ANYATTN_INVALID_ARGUMENT;
  } catch (const Unsupported& error) {
    last_error = error.what();
    return ANYATTN_UNSUPPORTED;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ANYATTN_RUNTIME_ERROR;
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail(name, " is null");
  return *pointer;
}

/// The size of each struct in the first header, which no caller's can be below.
template <class T>
constexpr size_t kFirstSize = sizeof(T);
template <>
constexpr size_t kFirstSize<anyattn_context> = offsetof(anyattn_context, allocate);
template <>
constexpr size_t kFirstSize<anyattn_forward_tensors> = offsetof(anyattn_forward_tensors, output_residual);
template <>
constexpr size_t kFirstSize<anyattn_backward_tensors> = offsetof(anyattn_backward_tensors, output_residual);

template <class T>
size_t checked_size(const char* name, const T* pointer) {
  const size_t size = required(name, pointer).size;
  if (size < kFirstSize<T>) fail(name, ".size is ", size, "; set it to the struct's size, ", sizeof(T));
  return size;
}

/// Copies a caller's struct. Fields that an older one lacks are zero; those of a newer one that are unknown must be.
template <class T>
T read_struct(const char* name, const T* pointer) {
  const size_t size = checked_size(name, pointer);
  const size_t known = std::min(size, sizeof(T));
  const auto* bytes = reinterpret_cast<const char*>(pointer);
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    fail<Unsupported>(name, " sets fields that anyattn " ANYATTN_VERSION " does not know; upgrade the library");
  }
  T value{};
  std::memcpy(&value, bytes, known);
  return value;
}

void write_plan(anyattn_plan* out, const Plan& plan, const Problem& problem) {
  const anyattn_plan value{checked_size("plan", out), plan.id, int32_t(problem.precision)};
  std::memcpy(out, &value, std::min(value.size, sizeof value));
}

void plan_into(const anyattn_problem* raw, int architecture, anyattn_plan* result, std::string* reasons) {
  Problem problem = validate(read_struct("problem", raw));
  write_plan(result, make_plan(problem, raw->backend, architecture, reasons), problem);
}

const Backend& fused_backend(Problem& problem, int requested, int architecture, anyattn_plan* result = nullptr) {
  const Plan plan = make_plan(problem, requested, architecture);
  if (result != nullptr) write_plan(result, plan, problem);
  if (plan.backend != nullptr) return *plan.backend;
  std::string reasons;
  make_plan(problem, requested, architecture, &reasons);
  fail<Unsupported>("this call has no fused kernel, and only the Python package runs the sliced back end:\n", reasons);
}

/// Validates a forward or backward call. Writes its workspace size to `bytes` if that is given, else runs it.
template <class RawTensors>
void measure_or_run(const anyattn_problem* raw, const RawTensors* raw_tensors, const anyattn_context* raw_context,
                    size_t* bytes) {
  Problem problem = validate(read_struct("problem", raw));
  problem.needs_backward |= std::is_same_v<RawTensors, anyattn_backward_tensors>;
  const Context context{read_struct("context", raw_context), bytes != nullptr};
  const Backend& backend = fused_backend(problem, raw->backend, 0, context.given.plan);
  const size_t needed = backend.run(problem, validate(problem, read_struct("tensors", raw_tensors)), context);
  if (bytes != nullptr) *bytes = needed;
}

}  // namespace
}  // namespace anyattn

using namespace anyattn;

const char* anyattn_version() { return ANYATTN_VERSION; }

const char* anyattn_last_error() { return last_error.c_str(); }

anyattn_status anyattn_make_plan(const anyattn_problem* problem, anyattn_plan* plan) {
  return guarded([&] { plan_into(problem, 0, plan, nullptr); });
}

anyattn_status anyattn_explain(const anyattn_problem* problem, int32_t architecture, anyattn_plan* plan,
                               const char** reasons) {
  return guarded([&] {
    last_text.clear();
    plan_into(problem, architecture, plan, &last_text);
    required("reasons", reasons) = last_text.c_str();
  });
}

anyattn_status anyattn_compile(const anyattn_problem* problem, int32_t architecture, const char** report) {
  return guarded([&] {
    Problem checked = validate(read_struct("problem", problem));
    const Backend& backend = fused_backend(checked, problem->backend, architecture);
    last_text = backend.compile(checked, architecture);
    required("report", report) = last_text.c_str();
  });
}

anyattn_status anyattn_forward_workspace(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                                         const anyattn_context* context, size_t* bytes) {
  return guarded([&] { measure_or_run(problem, tensors, context, &required("bytes", bytes)); });
}

anyattn_status anyattn_backward_workspace(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                          const anyattn_context* context, size_t* bytes) {
  return guarded([&] { measure_or_run(problem, tensors, context, &required("bytes", bytes)); });
}

anyattn_status anyattn_forward(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                               const anyattn_context* context) {
  return guarded([&] { measure_or_run(problem, tensors, context, nullptr); });
}

anyattn_status anyattn_backward(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                const anyattn_context* context) {
  return guarded([&] { measure_or_run(problem, tensors, context, nullptr); });
}

anyattn_status anyattn_set_nvrtc_path(const char* path) {
  return guarded([&] { cuda::set_nvrtc_path(&required("path", path)); });
}

anyattn_status anyattn_cuda_status(const char** text) {
  return guarded([&] {
    last_text = cuda::status();
    required("text", text) = last_text.c_str();
  });
}

const char* anyattn_cpu_targets() {
  static const std::string names = cpu::target_names();
  return names.c_str();
}
