// Runs a pass of the C ABI on torch's stream or threads, with a workspace from torch's allocator.
#pragma once

#include <exception>
#include <memory>

#include "torch.hpp"

namespace anyattn::python {

class Launch {
 public:
  /// On the device of `like`, which `view` describes.
  Launch(nb::handle like, const anyattn_tensor& view);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  /// False if the plan leaves the call to torch's operations.
  template <class Pass, class Problem, class Tensors>
  bool run(Pass pass, const Problem& problem, const Tensors& tensors) {
    const anyattn_status status = without_gil(pass, &problem, &tensors, &context_);
    if (failure_) std::rethrow_exception(failure_);
    if (plan.backend == ANYATTN_BACKEND_SLICED) return false;
    check(status);
    return true;
  }

  /// Leaves any other failure to the caller.
  template <class Function, class Call>
  anyattn_status run(Function function, const Call& call) {
    const anyattn_status status = without_gil(function, &call, &context_);
    if (failure_) std::rethrow_exception(failure_);
    return status;
  }

  anyattn_plan plan{.size = sizeof(anyattn_plan)};

 private:
  struct Release {
    void operator()(ManagedTensor* tensor) const { tensor->release(tensor); }
  };

  /// Torch's allocator orders the memory's reuse on the stream.
  void* allocate(int64_t bytes);

  nb::handle like_;
  nb::dlpack::device device_;
  anyattn_context context_{.size = sizeof(anyattn_context)};
  std::unique_ptr<ManagedTensor, Release> managed_;
  nb::object workspace_;  // where DLPack's allocator is missing or fails
  std::exception_ptr failure_;
};

}  // namespace anyattn::python
