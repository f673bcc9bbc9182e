// Brings masks, block lists and packed sequences into the form that the kernels read, on the device and with no
// synchronisation.
#pragma once

#include <optional>
#include <vector>

#include "cuda/attention/aligned_input.hpp"
#include "cuda/attention/plan.hpp"

namespace anyattn::cuda {

kernels::BlockListView view_of_lists(const BlockLists& lists);

class PreparedMask {
 public:
  PreparedMask(const Problem& problem, const Tiling& tiling, Pass pass, Workspace& workspace);

  /// The kernels that `fill` launches.
  static std::vector<Kernel> kernels_for(const Problem& problem, const Tiling& tiling, Pass pass);
  void fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key) const;

  const kernels::Scoring& scoring() const { return map_.scoring; }
  /// Only where the tiling stages biases.
  kernels::TensorMap bias_map() const;

 private:
  void lay_out_tiles(Workspace& workspace);
  void lay_out_biases(Workspace& workspace);
  void lay_out_blocks(Workspace& workspace);
  void map_blocks(Launcher& launcher) const;

  const Problem& problem_;
  TileConfig tiles_;
  std::optional<AlignedInput> biases_;
  kernels::MapMaskParams map_{};
  int64_t map_lines_ = 0;
  kernels::Norms* norms_ = nullptr;
  kernels::Span* spans_ = nullptr;
  int* sequence_of_ = nullptr;
};

}  // namespace anyattn::cuda
