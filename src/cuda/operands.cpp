#include "cuda/operands.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kRepack{"repack.cuh", "anyattn_repack"};
constexpr KernelFile kScanKeyMask{"scan_key_mask.cuh", "anyattn_scan_key_mask"};

constexpr int64_t kElementBytes = 2;

/// TMA takes strides from 0 up to 2^40 bytes.
bool readable_in_place(const Tensor& tensor) {
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t stride = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    if (stride < 0 || stride >= (int64_t{1} << 40) / kElementBytes) return false;
  }
  return has_aligned_rows(tensor, 16);
}

}  // namespace

kernels::View view_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

kernels::Sizes sizes_of(const Problem& problem) {
  return {int(problem.batch), int(problem.heads), int(problem.group()), int(problem.queries), int(problem.keys)};
}

bool has_aligned_rows(const Tensor& tensor, int alignment) {
  for (size_t axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] * kElementBytes % alignment != 0) return false;
  }
  return tensor.strides[3] == 1 && tensor.shape[3] % 8 == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
}

AlignedInput::AlignedInput(const Tensor& source, Workspace& workspace)
    : source_(source), aligned_(source), copied_(!readable_in_place(source)) {
  if (!copied_) return;
  Extents& shape = aligned_.shape;
  shape[3] = round_up(shape[3], 8);
  aligned_.strides = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
  aligned_.data = workspace.take<uint16_t>(shape[0] * aligned_.strides[0]);
}

Kernel AlignedInput::kernel() { return Kernel(kRepack); }

void AlignedInput::fill(Launcher& launcher) const {
  if (!copied_) return;
  constexpr int kThreads = 256;
  const Extents& shape = source_.shape;
  const kernels::RepackParams params{.source = view_of(source_),
                                     .destination = aligned_.data,
                                     .rows = shape[0] * shape[1] * shape[2],
                                     .heads = int(shape[1]),
                                     .tokens = int(shape[2]),
                                     .channels = int(shape[3]),
                                     .padded_channels = int(aligned_.shape[3])};
  launcher.launch(kernel(), {ceil_div(params.rows * params.padded_channels / 8, kThreads), kThreads}, params);
}

kernels::TensorMap AlignedInput::tensor_map(int box_rows, int swizzle_bytes) const {
  const auto size = [&](size_t axis) { return uint64_t(aligned_.shape[axis]); };
  const auto stride = [&](size_t axis) {
    return uint64_t(size(axis) > 1 ? aligned_.strides[axis] * kElementBytes : 16);
  };
  return encode_tensor_map(aligned_.data, {size(3), size(2), size(1), size(0)}, {stride(2), stride(1), stride(0)},
                           box_rows, swizzle_bytes);
}

ScannedMask::ScannedMask(const Problem& problem, int tile_keys, Workspace& workspace) : dtype_(problem.mask.dtype) {
  if (!problem.mask.present()) return;
  const bool by_batch = problem.mask.strides[0] != 0;
  const bool by_head = problem.mask.strides[1] != 0;
  const int heads = by_head ? int(problem.heads) : 1;
  const int64_t tiles = ceil_div(problem.keys, tile_keys);
  rows_ = (by_batch ? problem.batch : 1) * heads;
  params_ = {.source = view_of(problem.mask),
             .mask = {.bias = workspace.take<float>(rows_ * tiles * tile_keys),
                      .next_tile = workspace.take<int>(rows_ * (tiles + 1)),
                      .tiles = int(tiles),
                      .batch_stride = by_batch ? heads : 0,
                      .head_stride = by_head ? 1 : 0},
             .heads = heads,
             .keys = int(problem.keys),
             .tile_keys = tile_keys};
}

Kernel ScannedMask::kernel(DType source) {
  Kernel kernel(kScanKeyMask);
  kernel.define("source", source);
  return kernel;
}

void ScannedMask::fill(Launcher& launcher) const {
  if (rows_ > 0) launcher.launch(kernel(dtype_), {rows_, 32 * std::min(params_.mask.tiles, 32)}, params_);
}

}  // namespace anyattn::cuda
