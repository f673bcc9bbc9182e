// Brings the caller's tensors and mask into the forms that the kernels read.
#pragma once

#include "core/problem.hpp"
#include "core/workspace.hpp"
#include "cuda/kernel.hpp"

namespace anyattn::cuda {

kernels::View view_of(const Tensor& tensor);
kernels::Sizes sizes_of(const Problem& problem);

/// Whether a tensor of 16-bit elements has adjacent channels, a multiple of 8 of them, and rows that start at
/// multiples of `alignment` bytes.
bool has_aligned_rows(const Tensor& tensor, int alignment);

/// A 16-bit input with rows aligned to 16 bytes: the caller's own tensor if it has them, else a copy in the workspace,
/// padded with zeros.
class AlignedInput {
 public:
  AlignedInput(const Tensor& source, Workspace& workspace);

  static Kernel kernel();
  /// Enqueues the copy, if there is one.
  void fill(Launcher& launcher) const;

  kernels::View view() const { return view_of(aligned_); }
  kernels::TensorMap tensor_map(int box_rows, int swizzle_bytes) const;

 private:
  Tensor source_, aligned_;
  bool copied_;
};

/// The problem's key mask, if it has one, rewritten in the workspace for tiles of `tile_keys`.
class ScannedMask {
 public:
  ScannedMask(const Problem& problem, int tile_keys, Workspace& workspace);

  static Kernel kernel(DType source);
  /// Enqueues the scan, if there is a mask.
  void fill(Launcher& launcher) const;

  const kernels::KeyMask& view() const { return params_.mask; }

 private:
  kernels::ScanKeyMaskParams params_{};
  DType dtype_;
  int64_t rows_ = 0;
};

}  // namespace anyattn::cuda
