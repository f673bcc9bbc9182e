// What the backward keeps for a tile of queries: the queries, the output's gradient, and each query's terms.
//
// delta = sum(P dP) = sum(dO O). The second form needs no pass over the keys, but its rounding differs from that of
// dP, so a row of dS does not quite sum to 0, and an offset that all keys share multiplies the rest into dQ. That
// shows in rows with few keys. So queries whose keys all lie in one tile take the first form, and never read O. The
// others read O with its residual.
#pragma once

#include <array>

#include "attention/thresholds.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

/// Whether the caller's results for this row were merged with those of other keys. See BackwardTensors::given.
inline bool was_merged(const BackwardTensors& tensors, int64_t row) {
  const auto& [output, lse, residual] = tensors.given;
  return lse != nullptr && is_merged(lse[row], residual != nullptr ? residual + row : nullptr, tensors.lse[row],
                                     tensors.lse_residual[row]);
}

class Rows {
 public:
  Rows() = default;
  /// `spare` has `spare_shape`, and may be shared.
  Rows(const CpuTiling& tiling, Matrix spare, Workspace& workspace);

  static Shape spare_shape(const CpuTiling& tiling) {
    return tiling.operand(kRightOverChannels, tiling.tile_queries, tiling.value_size);
  }
  /// The tensors that are worth fetching ahead of a query tile, or null.
  static std::array<const Tensor*, 3> inputs(const CpuTiling& tiling, const BackwardTensors& tensors) {
    return {tiling.key_tiles > 1 ? &tensors.output : nullptr, &tensors.grad_output, &tiling.problem.query};
  }

  void begin(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const;
  /// Completes the terms for a tile of scores, whose probabilities have the `gradients`.
  void finish_terms(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries, Scores& scores,
                    Matrix gradients) const;

  Matrix query{}, gradient{};  // the operands of the two Products
  RowTerms terms{};

 private:
  void delta_from_output(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const;
  void finish_delta(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const;

  Matrix spare_{};
  float* totals_ = nullptr;  // of each query's probabilities
  float* shifts_ = nullptr;  // of the scores
  bool* one_key_tile_ = nullptr;
};

}  // namespace anyattn::cpu
