// A planned call with its workspace laid out, ready to enqueue its kernels.
#pragma once

#include "cuda/aligned_input.hpp"
#include "cuda/plan.hpp"
#include "cuda/quantised_inputs.hpp"

namespace anyattn::cuda {

class ForwardCall {
 public:
  ForwardCall(const Problem& problem, const ForwardTensors& tensors, const ForwardPlan& plan, Workspace& workspace);
  void enqueue(Launcher& launcher) const;

 private:
  const Problem& problem_;
  const ForwardTensors& tensors_;
  const ForwardPlan& plan_;
  AlignedInput query_, key_, value_;
  PreparedMask mask_;
  PreparedCentres centres_;
  QuantisedInputs quantised_;
};

class BackwardCall {
 public:
  BackwardCall(const Problem& problem, const BackwardTensors& tensors, const BackwardPlan& plan, Workspace& workspace);
  void enqueue(Launcher& launcher) const;

 private:
  kernels::BackwardBuffers take_buffers(Workspace& workspace) const;

  const Problem& problem_;
  const BackwardTensors& tensors_;
  const BackwardPlan& plan_;
  AlignedInput query_, key_, value_, output_, grad_output_;
  PreparedMask mask_;
  PreparedCentres centres_;
  QuantisedInputs quantised_;
  kernels::BackwardBuffers buffers_;
};

}  // namespace anyattn::cuda
