// A planned call with its workspace laid out, ready to enqueue its kernels.
#pragma once

#include "cuda/attention/plan.hpp"
#include "cuda/attention/prepared_inputs.hpp"
#include "cuda/attention/quantised_grad_weights.hpp"
#include "cuda/attention/split_results.hpp"

namespace anyattn::cuda {

class ForwardCall {
 public:
  ForwardCall(const Problem& problem, const ForwardTensors& tensors, const ForwardPlan& plan, Workspace& workspace);
  void enqueue(Launcher& launcher) const;

 private:
  const Problem problem_;  // of the main kernel
  const ForwardTensors& tensors_;
  const ForwardPlan& plan_;
  PreparedInputs inputs_;
  SplitResults split_results_;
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
  PreparedInputs inputs_;
  AlignedInput output_, grad_output_;
  FiniteInput finite_grad_output_;
  QuantisedGradWeights grad_weights_;
  kernels::BackwardBuffers buffers_;
};

}  // namespace anyattn::cuda
