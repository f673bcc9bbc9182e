#include "cpu/attention/rows.hpp"

#include <cmath>
#include <limits>

#include "cpu/attention/products.hpp"
#include "cpu/attention/visibility.hpp"

namespace anyattn::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// exp(-residual). The residual is tiny unless scores are huge.
float correction_for(float residual) { return std::abs(residual) < 1e-4F ? 1 - residual : std::exp(-residual); }

SplitLse lse_of(const BackwardTensors& tensors, int64_t row) {
  if (!was_merged(tensors, row)) return {tensors.lse[row], tensors.lse_residual[row]};
  const BackwardTensors::Given& given = tensors.given;
  return {given.lse[row], given.lse_residual != nullptr ? given.lse_residual[row] : 0};
}

}  // namespace

Rows::Rows(const CpuTiling& tiling, Matrix spare, Workspace& workspace)
    : query(Product::of_scores(tiling).query_shape().take(workspace)),
      gradient(Product::of_gradients(tiling).query_shape().take(workspace)),
      spare_(spare) {
  for (float** array : {&terms.lse, &terms.correction, &terms.delta, &terms.mean, &totals_, &shifts_}) {
    *array = workspace.take<float>(tiling.tile_queries);
  }
  one_key_tile_ = workspace.take<bool>(1);
}

void Rows::begin(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const {
  const Product scores = Product::of_scores(tiling);
  scores.pack_queries(tiling.problem.query, queries, query, shifts_);
  Product::of_gradients(tiling).pack_queries(tensors.grad_output, queries, gradient, nullptr);
  const int64_t first_row = tiling.first_row(queries);
  const int lanes = tiling.lanes(queries);
  for (int lane = 0; lane < lanes; ++lane) {
    const int64_t row = first_row + lane;
    SplitLse lse{-kInfinity, 0};
    if (lane < queries.count) lse = lse_of(tensors, row);
    if (lse.value == -kInfinity) {
      terms.lse[lane] = kInfinity;  // makes every probability 0
      terms.correction[lane] = 0;
    } else {
      if (scores.in_8_bits()) lse = lse.shifted(-tiling.problem.scale * shifts_[lane]);
      terms.lse[lane] = lse.value;
      terms.correction[lane] = correction_for(lse.residual);
    }
  }
  *one_key_tile_ = !sees_several_key_tiles(tiling, queries);
  if (!*one_key_tile_) delta_from_output(tiling, tensors, queries);
}

void Rows::finish_terms(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries, Scores& scores,
                        Matrix gradients) const {
  if (!*one_key_tile_) return;
  tiling.kernels.average_gradients(scores, gradients, terms, totals_);
  // The probabilities fall short of 1 if the lse and the output were merged with those of other keys.
  constexpr float kRounding = 2e-6F;
  int partial_rows = 0;
  for (int lane = 0; lane < queries.count; ++lane) {
    partial_rows += int(terms.correction[lane] != 0) & int(!(std::abs(totals_[lane] - 1) <= kRounding));
  }
  if (partial_rows == 0) return finish_delta(tiling, tensors, queries);
  std::fill_n(terms.mean, scores.lanes, 0.0F);
  delta_from_output(tiling, tensors, queries);
}

void Rows::delta_from_output(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const {
  const Product product = Product::of_gradients(tiling);
  product.dots(terms.delta, tensors.output, queries, gradient, spare_);
  if (tensors.output_residual != nullptr) {
    tiling.kernels.add_residual_dots(terms.delta, block_of(tensors.output, queries),
                                     tiling.residual_of(tensors.output_residual, queries),
                                     block_of(tensors.grad_output, queries));
  }
  if (tensors.given.lse != nullptr) {
    float* const given = totals_;
    product.dots(given, tensors.given.output, queries, gradient, spare_);
    for (int lane = 0; lane < queries.count; ++lane) {
      if (was_merged(tensors, tiling.first_row(queries) + lane)) terms.delta[lane] = given[lane];
    }
  }
  finish_delta(tiling, tensors, queries);
}

void Rows::finish_delta(const CpuTiling& tiling, const BackwardTensors& tensors, const Tile& queries) const {
  if (tensors.grad_lse != nullptr) {
    const float* grad_lse = tensors.grad_lse + tiling.first_row(queries);
    for (int lane = 0; lane < queries.count; ++lane) terms.delta[lane] -= grad_lse[lane];
  }
  const int lanes = tiling.lanes(queries);
  for (int lane = 0; lane < lanes; ++lane) terms.delta[lane] = terms.correction[lane] == 0 ? 0 : terms.delta[lane];
}

}  // namespace anyattn::cpu
