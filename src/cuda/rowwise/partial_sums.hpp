// The last kernel of a backward that sums gradients over tokens.
#pragma once

#include "cuda/kernels/rowwise/params.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

class SummedGradients {
 public:
  explicit SummedGradients(int64_t channels);

  /// `sums` says where the partial sums lie. The gradient has a row for each result, along `row_axis`.
  void add(kernels::PartialSums sums, const Tensor& gradient, size_t row_axis, int64_t channel_stride);
  void enqueue(Launcher& launcher) const;
  std::string compile(const Target& target) const;

 private:
  kernels::AddPartialsParams params_;
  int64_t count_ = 0;
};

}  // namespace anyattn::cuda
