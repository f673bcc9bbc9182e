// Reads and makes torch's tensors.
#pragma once

#include <span>
#include <vector>

#include "torch.hpp"

namespace anyattn::python {

/// Dtypes that the C ABI takes only behind plain pointers.
constexpr int32_t kInt32 = -1, kInt64 = -2;

/// Turns torch tensors into views, which stay valid as long as both the tensors and the reader. None is absent.
class TensorReader {
 public:
  /// Without `needs_data` it also reads tensors that have no memory, such as vmap's.
  explicit TensorReader(bool needs_data) : needs_data_(needs_data) {}

  /// A tensor with four axes.
  anyattn_tensor operator()(const char* name, nb::handle tensor);
  /// The address of `count` contiguous elements on the device of `like`.
  void* buffer(const char* name, nb::handle tensor, int32_t dtype, int64_t count, const anyattn_tensor& like);
  /// Missing axes come first. It may have any dtype of `buffer`.
  anyattn_tensor read(const char* name, nb::handle tensor, int fewest_axes);

 private:
  bool needs_data_;
  std::vector<nb::object> copies_;
};

/// Whether no dispatch mode is on, and no tensor among these is of a subclass. Either would miss what a kernel writes.
bool are_plain(const nb::tuple& values);

/// Whether it is a plain tensor with a storage, which torch.func's wrappers and batched gradients lack.
bool has_memory(nb::handle tensor);

/// The fast way to a view. False for every unusual tensor, and with a torch that lacks DLPack's C functions.
bool read_through_dlpack(nb::handle tensor, int fewest_axes, anyattn_tensor& result);

/// Raises if the tensor's storage has been freed or shrunk. It may have any rank, or no storage at all.
void check_storage(const char* name, nb::handle tensor);

/// A tensor that has just been made.
struct Result {
  explicit Result(nb::object made);

  nb::object tensor;
  anyattn_tensor view{};
};

/// A contiguous tensor on the device of `like`.
nb::object new_empty(nb::handle like, std::span<const int64_t> shape, nb::handle dtype);
inline nb::object new_empty(nb::handle like, const int64_t (&shape)[4], nb::handle dtype) {
  return new_empty(like, std::span<const int64_t>(shape), dtype);
}

}  // namespace anyattn::python
