#include "cuda/rowwise/partial_sums.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

using kernels::AddPartialsParams;
constexpr KernelFile kAddPartials{"rowwise/add_partials.cuh", "anyattn_add_partials"};

}  // namespace

SummedGradients::SummedGradients(int64_t channels)
    : params_{.channels = int(channels), .column_blocks = int(ceil_div(channels, AddPartialsParams::kColumns))} {}

void SummedGradients::add(kernels::PartialSums sums, const Tensor& gradient, size_t row_axis, int64_t channel_stride) {
  sums.results = int(gradient.shape[row_axis]);
  sums.gradient = gradient.data;
  sums.row_stride = gradient.strides[row_axis];
  sums.channel_stride = channel_stride;
  sums.is_float32 = gradient.dtype == DType::float32;
  sums.is_bfloat16 = gradient.dtype == DType::bfloat16;
  params_.sums[count_++] = sums;
  params_.most_results = std::max(params_.most_results, sums.results);
}

void SummedGradients::enqueue(Launcher& launcher) const {
  const int64_t blocks = count_ * params_.most_results * params_.column_blocks;
  if (blocks > 0) launcher.launch(Kernel(kAddPartials), {blocks, AddPartialsParams::kThreads}, params_);
}

std::string SummedGradients::compile(const Target& target) const {
  return count_ > 0 ? Kernel(kAddPartials).compile(target) : "";
}

}  // namespace anyattn::cuda
