// Lays buffers out in the caller's scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tensor.hpp"

namespace anyattn {

/// Hands out aligned buffers one after another. A back end runs the same layout code over a default-constructed
/// Workspace to learn the size (those pointers must not be used), and over the caller's memory.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 256;

  Workspace() = default;
  explicit Workspace(void* memory)
      : start_((reinterpret_cast<uintptr_t>(memory) + kAlignment - 1) / kAlignment * kAlignment) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = start_ + used_;
    used_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): the measuring pass has no object
  }

  /// What the caller must provide for the buffers taken so far, whatever its alignment.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  uintptr_t start_ = kAlignment;  // not null, so that a measuring pass takes the same branches
  size_t used_ = 0;
};

}  // namespace anyattn
