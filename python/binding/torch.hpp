// What the binding needs from torch, reached through Python so that one build serves every version.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "anyattn/anyattn.h"

namespace anyattn::python {

namespace nb = nanobind;

/// Looks up torch's types and functions. `parallel_for` is the address of torch_parallel_for, or 0. `exchange_api` is
/// the capsule of torch's DLPack C functions; with anything else, tensors are read through their Python methods.
void bind_torch(uintptr_t parallel_for, nb::handle exchange_api);

/// Turns torch tensors into views, which stay valid as long as both the tensors and the reader.
class TensorReader {
 public:
  /// Without `needs_data` it also reads tensors that have no memory, such as meta and vmap's.
  explicit TensorReader(bool needs_data) : needs_data_(needs_data) {}

  /// None gives an absent tensor.
  anyattn_tensor operator()(const char* name, nb::handle tensor);

 private:
  bool needs_data_;
  std::vector<nb::object> copies_;
};

/// The address of `count` contiguous integers on the device of `like`. `dtype` is their type's name in torch.
const void* read_integers(const char* name, nb::handle tensor, const char* dtype, int64_t count, nb::handle like);

/// The current stream of a CUDA tensor's device, or torch's threads for a CPU tensor.
anyattn_context context_for(const anyattn_tensor& tensor);

/// A byte tensor on the device of `like` and its address. Torch's allocator orders its reuse on the stream.
nb::object allocate_bytes(nb::handle like, size_t bytes, void** data);

}  // namespace anyattn::python
