#include "cuda/attention/aligned_input.hpp"

#include <algorithm>
#include <utility>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kRepack{"common/repack.cuh", "anyattn_repack"};
ANYATTN_CONFIG(RepackConfig, ANYATTN_REPACK_FIELDS);

constexpr int kSectorBytes = 32;

/// TMA takes strides from 0 up to 2^40 bytes, and an element has at most 4.
bool readable_in_place(const Tensor& tensor, int alignment) {
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t stride = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    if (stride < 0 || stride >= int64_t{1} << 38) return false;
  }
  return has_aligned_rows(tensor, alignment);
}

}  // namespace

kernels::View view_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

Tensor take_tensor(DType dtype, const Extents& shape, Workspace& workspace) {
  const Extents strides{shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
  return {.data = workspace.take<std::byte>(shape[0] * strides[0] * size_of(dtype)),
          .dtype = dtype,
          .shape = shape,
          .strides = strides};
}

kernels::TensorMap tensor_map(const Tensor& tensor, int box_rows, int swizzle_bytes, int box_columns) {
  const auto size = [&](size_t axis) { return uint64_t(tensor.shape[axis]); };
  const auto stride = [&](size_t axis) { return uint64_t(size(axis) > 1 ? tensor.strides[axis] * 2 : 16); };
  kernels::TensorMap map{};
  encode_tensor_map(&map, tensor.data, {size(3), size(2), size(1), size(0)}, {stride(2), stride(1), stride(0)},
                    box_rows, box_columns > 0 ? box_columns : swizzle_bytes / 2, swizzle_bytes);
  return map;
}

AlignedInput::AlignedInput(const Tensor& source, Workspace& workspace, bool on_sectors)
    : source_(source), aligned_(source), copied_(!readable_in_place(source, on_sectors ? kSectorBytes : 16)) {
  if (!copied_) return;
  const Extents& shape = source.shape;
  const int64_t pitch = round_up(shape[3], on_sectors ? 32 : 8);  // 16 would do, but loads more slowly
  aligned_ = take_tensor(source.dtype, {shape[0], shape[1], shape[2], pitch}, workspace);
  aligned_.shape[3] = round_up(shape[3], 8);
}

Kernel AlignedInput::kernel(DType element) { return Kernel(kRepack, RepackConfig{element}); }

void AlignedInput::fill(Launcher& launcher) const {
  if (!copied_) return;
  constexpr int kThreads = 256;
  const Extents& shape = source_.shape;
  // Where there is room it writes whole sectors, which the cache need not read first.
  const int64_t written = std::min(round_up(aligned_.shape[3], 16), aligned_.strides[2]);
  kernels::RepackParams params{.source = view_of(source_),
                               .destination = view_of(aligned_),
                               .rows = shape[0] * shape[1] * shape[2],
                               .heads = int(shape[1]),
                               .tokens = int(shape[2]),
                               .channels = int(shape[3]),
                               .padded_channels = int(written),
                               .aligned = has_aligned_rows(source_, 8 * int(size_of(source_.dtype)))};
  if (source_.strides[1] < source_.strides[2]) {  // then it reads in the order of memory
    std::swap(params.heads, params.tokens);
    for (kernels::View* view : {&params.source, &params.destination}) std::swap(view->head_stride, view->token_stride);
  }
  launcher.launch(kernel(source_.dtype), {ceil_div(params.rows * params.padded_channels / 8, kThreads), kThreads},
                  params);
}

}  // namespace anyattn::cuda
