// Brings the caller's tensors into the form that the kernels read.
#pragma once

#include "core/tensor.hpp"
#include "core/workspace.hpp"
#include "cuda/kernels/common/params.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

kernels::View view_of(const Tensor& tensor);

/// A contiguous tensor in the workspace.
Tensor take_tensor(DType dtype, const Extents& shape, Workspace& workspace);

/// For 16-bit elements, in rows aligned to 16 bytes. With no `box_columns`, a box is as wide as the swizzle.
kernels::TensorMap tensor_map(const Tensor& tensor, int box_rows, int swizzle_bytes, int box_columns = 0);

/// An input with rows aligned to 16 bytes: the caller's own tensor if it has them, else a copy in the workspace,
/// padded with zeros.
class AlignedInput {
 public:
  /// With `on_sectors`, rows must also start on the cache's sectors of 32 bytes.
  AlignedInput(const Tensor& source, Workspace& workspace, bool on_sectors = false);

  static Kernel kernel(DType element);
  /// Enqueues the copy, if there is one.
  void fill(Launcher& launcher) const;

  bool copied() const { return copied_; }
  kernels::View view() const { return view_of(aligned_); }
  const Tensor& tensor() const { return aligned_; }

 private:
  Tensor source_, aligned_;
  bool copied_;
};

}  // namespace anyattn::cuda
