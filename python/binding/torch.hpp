// What the binding needs from torch, reached through Python so that one build serves every version.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "anyattn/anyattn.h"

namespace anyattn::python {

namespace nb = nanobind;

struct ManagedTensor;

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

/// A new tensor on the device of `like`, which `like_view` describes.
struct Result {
  /// With the sizes and the memory order of `like`, but for its channels.
  Result(nb::handle like, const anyattn_tensor& like_view, int64_t channels);
  /// Float32, shaped (2, batch, heads, tokens).
  static Result lse(nb::handle like, const anyattn_tensor& like_view);

  nb::object tensor;
  anyattn_tensor view{};

 private:
  explicit Result(nb::object made);
};

/// The address of `count` contiguous integers on the device of `like`. `dtype` is their type's name in torch.
const void* read_integers(const char* name, nb::handle tensor, const char* dtype, int64_t count, nb::handle like);

/// The current stream of a CUDA tensor's device, or torch's threads for a CPU tensor.
anyattn_context context_for(const anyattn_tensor& tensor);

/// Memory from torch's allocator, which orders its reuse on the stream.
class Scratch {
 public:
  /// On the device of `like`, which `view` describes.
  Scratch(nb::handle like, const anyattn_tensor& view, size_t bytes);

  void* data() const { return data_; }

 private:
  struct Release {
    void operator()(ManagedTensor* tensor) const;
  };

  std::unique_ptr<ManagedTensor, Release> managed_;
  nb::object tensor_;  // where DLPack's allocator is missing or fails
  void* data_ = nullptr;
};

}  // namespace anyattn::python
