// The operands of a backward's V dO^T in int8.
#pragma once

#include "cuda/attention/quantised_inputs.hpp"

namespace anyattn::cuda {

/// They are made as those of K Q^T, with dO for the queries and V for the keys, but share no scales. The values' centre
/// then drops out of dP - delta, once the `lse_shift` is taken off delta. All of this does nothing unless the tiling
/// asks for it.
class QuantisedGradWeights {
 public:
  QuantisedGradWeights(const Problem& problem, const Tiling& tiling, Workspace& workspace)
      : problem_(mirrored(problem, tiling)),
        centres_(problem_, tiling, Pass::grad_weights, workspace),
        quantised_(problem_, tiling, Pass::grad_weights, /*with_lse=*/true, workspace) {}
  QuantisedGradWeights(const QuantisedGradWeights&) = delete;
  QuantisedGradWeights& operator=(const QuantisedGradWeights&) = delete;

  static std::vector<Kernel> kernels_for(const Problem& problem, const Tiling& tiling) {
    std::vector<Kernel> list = PreparedCentres::kernels_for(mirrored(problem, tiling), tiling, Pass::grad_weights);
    for (const Kernel& kernel : QuantisedInputs::kernels_for(mirrored(problem, tiling), tiling, Pass::grad_weights))
      list.push_back(kernel);
    return list;
  }

  void fill(Launcher& launcher, const AlignedInput& grad_output, const AlignedInput& value, const Tensor& output,
            kernels::Scoring scoring) const {
    scoring.scale = 1;
    centres_.fill(launcher, value, {}, scoring);
    quantised_.fill(launcher, grad_output, value, output, scoring, centres_.centres());
  }

  const kernels::Quantised& params() const { return quantised_.params(); }

 private:
  static Problem mirrored(Problem problem, const Tiling& tiling) {
    problem.head_size = problem.value_size;
    problem.precision = tiling.quantises_grad_weights ? Precision::int8 : Precision::exact;
    return problem;
  }

  Problem problem_;
  PreparedCentres centres_;
  QuantisedInputs quantised_;
};

}  // namespace anyattn::cuda
