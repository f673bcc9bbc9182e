// What both passes make of the problem's tensors before their main kernel.
#pragma once

#include "cuda/attention/finite_input.hpp"
#include "cuda/attention/quantised_inputs.hpp"

namespace anyattn::cuda {

struct PreparedInputs {
  PreparedInputs(const Problem& problem, const Tiling& tiling, Pass pass, bool with_lse, Workspace& workspace)
      : query(problem.query, workspace, tiling.streams_sectors && pass == Pass::backward),
        key(problem.key, workspace, tiling.streams_sectors && pass == Pass::forward),
        value(problem.value, workspace, tiling.streams_sectors && pass == Pass::forward),
        mask(problem, tiling, pass, workspace),
        finite(problem, pass == Pass::forward ? value : query, workspace),
        centres(problem, tiling, pass, workspace),
        quantised(problem, tiling, pass, with_lse, workspace) {}

  void fill(Launcher& launcher, Pass pass) const {
    for (const AlignedInput* input : {&query, &key, &value}) input->fill(launcher);
    mask.fill(launcher, query, key);
    finite.fill(launcher, mask, pass);
    const Tensor& values = pass == Pass::forward ? finite.tensor() : value.tensor();
    centres.fill(launcher, key, values, mask.scoring());
    quantised.fill(launcher, query, key, values, mask.scoring(), centres.centres());
  }

  AlignedInput query, key, value;
  PreparedMask mask;
  FiniteInput finite;  // the forward's value, or the backward's query
  PreparedCentres centres;
  QuantisedInputs quantised;
};

}  // namespace anyattn::cuda
