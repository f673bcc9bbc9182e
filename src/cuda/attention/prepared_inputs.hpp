// What both passes make of the problem's tensors before their main kernel.
#pragma once

#include "cuda/attention/aligned_input.hpp"
#include "cuda/attention/quantised_inputs.hpp"

namespace anyattn::cuda {

struct PreparedInputs {
  PreparedInputs(const Problem& problem, const Tiling& tiling, Pass pass, bool with_lse, Workspace& workspace)
      : query(problem.query, workspace),
        key(problem.key, workspace),
        value(problem.value, workspace),
        mask(problem, tiling, pass, workspace),
        centres(problem, pass, workspace),
        quantised(problem, tiling, pass, with_lse, workspace) {}

  void fill(Launcher& launcher) const {
    for (const AlignedInput* input : {&query, &key, &value}) input->fill(launcher);
    mask.fill(launcher, query, key);
    centres.fill(launcher, key, value, mask);
    quantised.fill(launcher, query, key, value, mask, centres.centres());
  }

  AlignedInput query, key, value;
  PreparedMask mask;
  PreparedCentres centres;
  QuantisedInputs quantised;
};

}  // namespace anyattn::cuda
