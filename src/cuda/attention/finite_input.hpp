// Keeps a NaN within its own packed sequence; see copy_finite.cuh.
#pragma once

#include "cuda/attention/prepared_mask.hpp"

namespace anyattn::cuda {

/// With packed sequences a finite copy of an input, and otherwise that input.
class FiniteInput {
 public:
  FiniteInput(const Problem& problem, const AlignedInput& source, Workspace& workspace);

  static Kernel kernel(const Problem& problem);
  void fill(Launcher& launcher, const PreparedMask& mask, Pass pass) const;

  const Tensor& tensor() const { return finite_; }

 private:
  const Problem& problem_;
  Tensor source_, finite_;
};

}  // namespace anyattn::cuda
