// The parts of the forward that do not depend on how its products are made. For each tile of keys:
//
//   P = exp(scale Q K^T + mask - reference)     sum += rowsum(P)     O += P V
//
// and at the end O /= sum.
#pragma once

#include "attention/output_residual.cuh"
#include "attention/params.hpp"
#include "attention/softmax.cuh"
#include "attention/visibility/element_mask.cuh"

namespace anyattn::kernels {

template <class Config>
struct ForwardWork {
  using RowSoftmax = Softmax<Operands<Config>::of_output>;

  /// Whether the kernel sums the rounded weights too. After dropout they would lack some, and no offset cancels there.
  static constexpr bool kSumsRounded = Config::residual && !Config::dropout;

  int batch, head, first_query;
  u32 split = 0;  // of the keys

  /// Work tiles that run at the same time share a head, so that its keys and values stay in L2. Long causal ones go
  /// first.
  DEVICE ForwardWork(u32 index, const ForwardParams& params) {
    if constexpr (Config::split_keys) {
      split = params.partials.splits.remainder(index);
      index = params.partials.splits.quotient(index);
    }
    const bool takes_turns = Config::banded && params.causal_order.group_heads.value > 1;
    const auto [matrix, position] =
        takes_turns ? params.causal_order[index]
                    : CausalOrder::Place{params.query_tiles.quotient(index), params.query_tiles.remainder(index)};
    batch = int(params.heads.quotient(matrix));
    head = int(params.heads.remainder(matrix));
    if (Config::bias_stages > 0 && params.scoring.heads_outer) {
      head = int(matrix / params.scoring.sizes.batch);
      batch = int(matrix % params.scoring.sizes.batch);
    }
    constexpr bool kLastFirst = Config::banded || Config::block_mask;
    first_query = int(kLastFirst ? params.query_tiles.value - 1 - position : position) * Config::tile_queries;
  }

  DEVICE ElementMask<Config> mask(const ForwardParams& params) const { return {params.scoring, batch, head}; }

  DEVICE auto walk(const ForwardParams& params) const {
    auto tiles = mask(params).key_walk(first_query);
    if constexpr (Config::split_keys) {
      const u32 count = tiles.end - tiles.first;
      tiles.end = tiles.first + int(params.partials.splits.quotient(count * (split + 1)));
      tiles.first += int(params.partials.splits.quotient(count * split));
    }
    return tiles;
  }

  DEVICE int key_head(const ForwardParams& params) const { return int(u32(head) / params.scoring.sizes.gqa_group); }
  DEVICE int key_matrix(const ForwardParams& params) const {
    return int(u32(batch * params.scoring.sizes.heads + head) / params.scoring.sizes.gqa_group);
  }
  DEVICE const float* key_scales(int tile, const ForwardParams& params) const {
    const QuantisedRows& keys = params.quantised.key;
    return keys.scales + i64(key_matrix(params)) * keys.pitch + tile * Config::tile_keys;
  }
  DEVICE const float* run_scales(int tile, const ForwardParams& params) const {
    const i64 runs_of_head = u32(params.quantised.key.pitch) / kRunKeys;
    return params.quantised.run_scales + key_matrix(params) * runs_of_head + tile * (Config::tile_keys / kRunKeys);
  }

  /// Whether a tile that nothing but `dense` masks can take the skip-rescale step.
  template <class Dense>
  DEVICE static bool is_quick(const Dense& dense) {
    return ScoreTransform<Config>::kPlain && (Dense::kQuick || !dense.partial);
  }

  /// The online step, from products to weights, for 16 queries from the work tile's row `row` on.
  template <int Columns, class Dense>
  DEVICE void to_weights(Fragment<Columns>& x, RowSoftmax& softmax, float (&rescale)[2], const ForwardParams& params,
                         int row, int tile, const Dense& dense, bool masked) const {
    const ScoreTransform<Config> transform(params.scoring, batch, head);
    transform.squash(x);
    mask(params).template apply<false>(x, transform, dense, masked, first_query + row, tile * Config::tile_keys);
    softmax.online_step(x, rescale);
    drop<0, Fragment<Columns>::size>(x, params, row, tile);
  }

  /// Applies dropout to some of those weights, once they are summed.
  template <int From, int To, int Columns>
  DEVICE void drop(Fragment<Columns>& x, const ForwardParams& params, int row, int tile) const {
    ScoreTransform<Config>(params.scoring, batch, head)
        .template for_dropped<false, From, To>(first_query + row, tile * Config::tile_keys, [&](int i) { x[i] = 0; });
  }

  /// Normalises and writes those queries' output. The work tile that holds the first channel also writes their lse.
  /// `rounded_sum` is that of the lane's `own_row`.
  template <bool NarrowValues = false, int Columns>
  DEVICE void store(Fragment<Columns>& output, const auto& softmax, float rounded_sum, const ForwardParams& params,
                    int row, const Span& channels) const {
    if constexpr (Config::split_keys) return store_partial(output, softmax, rounded_sum, params, row, channels);
    const Sizes& sizes = params.scoring.sizes;
    float normaliser[2];
    float sum[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto result = softmax.finish(half);
      const int query = first_query + row + thread_row() + 8 * half;
      const i64 at = i64(batch * sizes.heads + head) * sizes.queries + query;
      const bool writes = channels.first == 0 && thread_column() == 0 && query < sizes.queries;
      sum[half] = result.sum;
      if constexpr (Config::packed) {
        if (result.normaliser != 0 && mask(params).meets_bad_value(query)) result.normaliser = not_a_number();
        result.normaliser *= offsets_factor(params.scoring);
        result.lse *= offsets_factor(params.scoring);
      }
      if (Config::int8 && writes && params.quantised.lse_shift != nullptr)
        shift_lse(result.lse, result.lse_residual, params.quantised.lse_shift[at]);
      if (writes && params.lse != nullptr) params.lse[at] = result.lse;
      if (writes && params.lse_residual != nullptr) params.lse_residual[at] = result.lse_residual;
      normaliser[half] = result.normaliser * (NarrowValues     ? 1 / kLargestNarrowValue
                                              : Config::float8 ? 1 / kLargestFloat8
                                                               : ScoreTransform<Config>::kept_factor(params.scoring));
    }
    const float ratio = sums_ratio(own_row(sum[0], sum[1]), rounded_sum, kSumsRounded);
    output.scale_rows(normaliser);
    if constexpr (Config::float8 || NarrowValues) restore_values(output, normaliser, params, row);
    const Place place{batch, head, {first_query + row, sizes.queries}, channels};
    store_fragment<Config::element, Config::aligned>(output, params.output, place);
    if constexpr (Config::residual) {
      OutputResidual<Config::element, Config::value_size>::store(output, ratio, params.output_residual,
                                                                 batch * sizes.heads + head, place);
    }
  }

 private:
  template <int Columns>
  DEVICE void store_partial(const Fragment<Columns>& output, const RowSoftmax& softmax, float rounded_sum,
                            const ForwardParams& params, int row, const Span& channels) const {
    const Sizes& sizes = params.scoring.sizes;
    const Partials& partials = params.partials;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const PartialRow sums{softmax.reference(half), softmax.finish(half).sum, rounded_sum};
      const int query = first_query + row + thread_row() + 8 * half;
      const i64 at = (i64(batch * sizes.heads + head) * sizes.queries + query) * partials.splits.value + split;
      if (query < sizes.queries && channels.first == 0 && lane() % 4 == half) partials.rows[at] = sums;
      float* start = partials.outputs + at * round_up(Config::value_size, 8) + channels.first + thread_column();
#pragma unroll
      for (int i = 2 * half; i < Fragment<Columns>::size; i += 4) {
        ptx::store_if(query < sizes.queries && channels.first + column_of(i) < channels.end, start + column_of(i),
                      {__float_as_uint(output[i]), __float_as_uint(output[i + 1])});
      }
    }
  }

  template <int Columns>
  DEVICE void restore_values(Fragment<Columns>& output, const float (&normaliser)[2], const ForwardParams& params,
                             int row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(first_query + row + thread_row() + 8 * half, params.scoring.sizes.queries - 1);
      const i64 at = centre_offset<Columns, Config::packed>(params.scoring, batch, key_head(params), query);
      const auto* reach = reinterpret_cast<const float2*>(params.centres.value_reach + at + thread_column());
      const auto* centre = reinterpret_cast<const float2*>(params.centres.value + at + thread_column());
#pragma unroll
      for (int i = 2 * half; i < Fragment<Columns>::size; i += 4) {
        const float2 factors = reach[column_of(i) / 2], shifts = centre[column_of(i) / 2];
        output[i] = fmaf(output[i], factors.x, shifts.x);
        output[i + 1] = fmaf(output[i + 1], factors.y, shifts.y);
      }
    }
    if (!any_lane(normaliser[0] == 0 || normaliser[1] == 0)) return;
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) output[i] = normaliser[half_of(i)] == 0 ? 0.f : output[i];
  }
};

}  // namespace anyattn::kernels
