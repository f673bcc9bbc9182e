// anyattn for C++17 and newer: initialised structs, exceptions and an owned workspace over the C ABI of anyattn.h,
// which documents each field.
#ifndef ANYATTN_ANYATTN_HPP_
#define ANYATTN_ANYATTN_HPP_

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "anyattn/anyattn.h"

namespace anyattn {
inline namespace api {  // keeps these names apart from the library's own

/// what() is the library's message.
class Error : public std::runtime_error {
 public:
  Error(anyattn_status status, const char* message) : std::runtime_error(message), status_(status) {}
  anyattn_status status() const noexcept { return status_; }

 private:
  anyattn_status status_;
};

inline void check(anyattn_status status) {
  if (status != ANYATTN_OK) throw Error(status, anyattn_last_error());
}

/// A number for each of batch, heads, tokens and channels.
using Axes = std::array<int64_t, 4>;

/// A view of the caller's memory, on the CPU unless on_cuda says otherwise. Only outputs are written to.
struct Tensor : anyattn_tensor {
  Tensor(const void* memory, anyattn_dtype type, const Axes& sizes, const Axes& steps) : anyattn_tensor{} {
    data = const_cast<void*>(memory);
    dtype = type;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      shape[axis] = sizes[axis];
      strides[axis] = steps[axis];
    }
  }
  /// Contiguous.
  Tensor(const void* memory, anyattn_dtype type, const Axes& sizes)
      : Tensor(memory, type, sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}) {}

  [[nodiscard]] Tensor on_cuda(int32_t index) const {
    Tensor moved = *this;
    moved.device_type = ANYATTN_DEVICE_CUDA;
    moved.device_index = index;
    return moved;
  }
};

/// The setters are for the fields that need a flag or a second field. Assign the others.
struct Problem : anyattn_problem {
  Problem(const anyattn_tensor& q, const anyattn_tensor& k, const anyattn_tensor& v, uint32_t chosen_flags = 0)
      : anyattn_problem{} {
    size = sizeof(anyattn_problem);
    query = q;
    key = k;
    value = v;
    flags = chosen_flags;
  }

  void set_scale(double factor) {
    flags |= ANYATTN_HAS_SCALE;
    scale = factor;
  }
  void set_window(int64_t left, int64_t right) {
    flags |= ANYATTN_HAS_WINDOW;
    window_left = left;
    window_right = right;
  }
  void set_dropout(double probability, const uint64_t* seed) {
    dropout = probability;
    dropout_seed = seed;
  }
  void set_sequences(int64_t count, const int32_t* of_queries, const int32_t* of_keys) {
    flags |= ANYATTN_PACKED;
    sequences = count;
    query_starts = of_queries;
    key_starts = of_keys;
  }
};

/// The size of `output_residual` for this output: 0 unless its dtype has 16 bits.
inline size_t output_residual_bytes(const anyattn_tensor& output) {
  if (output.dtype != ANYATTN_FLOAT16 && output.dtype != ANYATTN_BFLOAT16) return 0;
  return size_t(output.shape[0] * output.shape[1] * output.shape[2] * ((output.shape[3] + 7) / 8 * 8));
}

/// A backward needs `log_sums`. Without the residuals it is as accurate, but first runs the forward again.
struct ForwardTensors : anyattn_forward_tensors {
  explicit ForwardTensors(const anyattn_tensor& result, float* log_sums = nullptr, float* residuals = nullptr,
                          void* result_residual = nullptr)
      : anyattn_forward_tensors{} {
    size = sizeof(anyattn_forward_tensors);
    output = result;
    lse = log_sums;
    lse_residual = residuals;
    output_residual = result_residual;
  }
};

struct BackwardTensors : anyattn_backward_tensors {
  BackwardTensors(const anyattn_forward_tensors& forward, const anyattn_tensor& d_output, const anyattn_tensor& d_query,
                  const anyattn_tensor& d_key, const anyattn_tensor& d_value)
      : anyattn_backward_tensors{} {
    size = sizeof(anyattn_backward_tensors);
    output = forward.output;
    lse = forward.lse;
    lse_residual = forward.lse_residual;
    output_residual = forward.output_residual;
    grad_output = d_output;
    grad_query = d_query;
    grad_key = d_key;
    grad_value = d_value;
  }
};

/// Assign at least one of the inputs' tangents. The forward needs `log_sums`, and in 16 bits `result_residual`.
struct JvpTensors : anyattn_jvp_tensors {
  JvpTensors(const anyattn_forward_tensors& forward, const anyattn_tensor& result) : anyattn_jvp_tensors{} {
    size = sizeof(anyattn_jvp_tensors);
    output = forward.output;
    lse = forward.lse;
    output_residual = forward.output_residual;
    tangent_output = result;
  }
};

struct Plan {
  anyattn_backend backend;
  anyattn_precision precision;
  std::string reasons;
};

inline Plan explain(const anyattn_problem& problem, int32_t architecture = 0) {
  anyattn_plan plan{};
  plan.size = sizeof plan;
  const char* reasons = nullptr;
  check(anyattn_explain(&problem, architecture, &plan, &reasons));
  return {anyattn_backend(plan.backend), anyattn_precision(plan.precision), reasons};
}

/// Runs calls one after another, and keeps the largest workspace that they have needed. Give each thread its own.
class Context {
 public:
  /// Gives memory on the tensors' device. Kernels on the stream may still use it when its deleter is called.
  using Allocate = std::function<std::shared_ptr<void>(size_t bytes)>;

  /// For the CPU.
  explicit Context(const anyattn_executor& executor = {}) : executor_(executor) {}
  /// For one CUDA device.
  Context(void* stream, Allocate allocate) : stream_(stream), allocate_(std::move(allocate)) {}
  Context(Context&&) noexcept = default;
  Context& operator=(Context&&) noexcept = default;

  void forward(const anyattn_problem& problem, const anyattn_forward_tensors& tensors) {
    run(problem, tensors, anyattn_forward);
  }
  void backward(const anyattn_problem& problem, const anyattn_backward_tensors& tensors) {
    run(problem, tensors, anyattn_backward);
  }
  void jvp(const anyattn_problem& problem, const anyattn_jvp_tensors& tensors) { run(problem, tensors, anyattn_jvp); }

 private:
  template <class Tensors, class Pass>
  void run(const anyattn_problem& problem, const Tensors& tensors, Pass pass) {
    if ((problem.query.device_type == ANYATTN_DEVICE_CUDA) != bool(allocate_)) {
      throw Error(ANYATTN_INVALID_ARGUMENT, allocate_ ? "this Context is for CUDA, but the tensors are not on CUDA"
                                                      : "CUDA tensors need a Context with a stream and an allocator");
    }
    anyattn_context context{};
    context.size = sizeof context;
    context.stream = stream_;
    context.executor = executor_;
    context.workspace = workspace_.get();
    context.workspace_bytes = capacity_;
    context.allocate = grow;
    context.allocator = this;
    const anyattn_status status = pass(&problem, &tensors, &context);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    check(status);
  }

  /// An exception must not cross the C ABI, so it waits in `failure_`.
  static void* grow(void* context, size_t bytes) noexcept {
    Context& self = *static_cast<Context*>(context);
    self.workspace_.reset();
    try {
      self.workspace_ = self.allocate_ ? self.allocate_(bytes) : allocate_on_cpu(bytes);
    } catch (...) {
      self.failure_ = std::current_exception();
    }
    self.capacity_ = bytes;
    return self.workspace_.get();
  }

  static std::shared_ptr<void> allocate_on_cpu(size_t bytes) {
    return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
  }

  anyattn_executor executor_{};
  void* stream_ = nullptr;
  Allocate allocate_;
  std::shared_ptr<void> workspace_;
  size_t capacity_ = 0;
  std::exception_ptr failure_;
};

}  // namespace api
}  // namespace anyattn

#endif  // ANYATTN_ANYATTN_HPP_
