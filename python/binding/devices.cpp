#include "devices.hpp"

#include <bit>
#include <stdexcept>

#include "tensors.hpp"

namespace anyattn::python {
namespace {

void run_on_torch_threads(void* /*self*/, int32_t count, void (*task)(void*), void* argument) {
  struct Task {
    void (*run)(void*);
    void* argument;
  } shared{task, argument};
  const auto body = [](int64_t begin, int64_t end, void* raw) {
    const Task& task = *static_cast<Task*>(raw);
    for (int64_t index = begin; index < end; ++index) task.run(task.argument);
  };
  if (torch.parallel_for(0, count, 1, body, &shared) != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace

Launch::Launch(nb::handle like, const anyattn_tensor& view)
    : like_(like), device_{nb::device::cpu::value, view.device_index} {
  context_.plan = &plan;
  context_.allocator = this;
  context_.allocate = [](void* self, size_t bytes) { return static_cast<Launch*>(self)->allocate(int64_t(bytes)); };
  if (view.device_type == ANYATTN_DEVICE_CUDA) {
    device_.device_type = nb::device::cuda::value;
    context_.stream = std::bit_cast<void*>(nb::cast<uintptr_t>(torch.current_stream(view.device_index)));
  } else {
    context_.executor.run = torch.parallel_for != nullptr ? run_on_torch_threads : nullptr;
    context_.executor.threads = nb::cast<int32_t>(torch.get_num_threads());
  }
}

void* Launch::allocate(int64_t bytes) {
  nb::dlpack::dltensor prototype{
      .device = device_, .ndim = 1, .dtype = {uint8_t(nb::dlpack::dtype_code::UInt), 8, 1}, .shape = &bytes};
  ManagedTensor* managed = nullptr;
  const auto ignore = [](void*, const char*, const char*) {};  // the slow way then raises torch's own exception
  if (torch.exchange_api != nullptr && torch.exchange_api->allocate(&prototype, &managed, nullptr, ignore) == 0) {
    managed_.reset(managed);
    return static_cast<char*>(managed->tensor.data) + managed->tensor.byte_offset;
  }
  const nb::gil_scoped_acquire gil;
  try {
    workspace_ = new_empty(like_, {1, 1, 1, (bytes + 3) / 4}, torch.int32);
    return Result(workspace_).view.data;
  } catch (const std::exception&) {
    failure_ = std::current_exception();
    return nullptr;
  }
}

}  // namespace anyattn::python
