// The forward for very few queries, which both back ends leave to decoding.cuh: its plan, and its call.
#pragma once

#include "cuda/attention/aligned_input.hpp"
#include "cuda/attention/split_results.hpp"

namespace anyattn::cuda {

bool suits_decoding(const Problem& problem, const Card& card);

struct DecodingPlan {
  Kernel kernel, combine;
  Geometry geometry;
  int tile_rows, key_splits;
};

DecodingPlan plan_decoding(const Problem& problem, const Card& card, bool residual);

std::string describe(const Problem& problem, const DecodingPlan& plan);

class DecodingCall {
 public:
  DecodingCall(const Problem& problem, const ForwardTensors& tensors, const DecodingPlan& plan, Workspace& workspace);
  void enqueue(Launcher& launcher) const;

 private:
  const Problem& problem_;
  const DecodingPlan& plan_;
  AlignedInput query_, key_, value_;
  SplitResults results_;
};

}  // namespace anyattn::cuda
