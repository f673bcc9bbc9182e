// The parts of the forward that do not depend on how its products are made. For each tile of keys:
//
//   P = exp(scale Q K^T + mask - reference)     sum += rowsum(P)     O += P V
//
// and at the end O /= sum.
#pragma once

#include "mask.cuh"
#include "softmax.cuh"

namespace anyattn::kernels {

template <class Config>
struct ForwardJob {
  int batch, head, first_query;

  /// Jobs that run at the same time share a head, so that its keys and values stay in L2. Long causal ones go first.
  DEVICE ForwardJob(u32 index, const ForwardParams& params) {
    const u32 matrix = params.query_tiles.quotient(index);
    const u32 position = params.query_tiles.remainder(index);
    batch = int(params.heads.quotient(matrix));
    head = int(params.heads.remainder(matrix));
    first_query = int(Config::banded ? params.query_tiles.value - 1 - position : position) * Config::tile_queries;
  }

  DEVICE Mask<Config> mask(const ForwardParams& params) const { return {params.scoring, batch, head}; }

  /// Whether a tile of keys needs masking for queries that all see `common`.
  DEVICE static bool needs_mask(const Visit& visit, const Span& common) {
    const int first_key = visit.tile * Config::tile_keys;
    return visit.partial || first_key < common.first || first_key + Config::tile_keys > common.end;
  }

  /// The careful step, from products to weights, for 16 queries from the job's row `row` on.
  template <int Columns>
  DEVICE void weigh(Fragment<Columns>& x, Softmax<Config::element>& softmax, float (&shrink)[2],
                    const ForwardParams& params, int row, int tile, bool masked) const {
    const Mask<Config> hook = mask(params);
    hook.squash(x);
    if (masked) {
      hook.template apply<false>(x, first_query + row, tile * Config::tile_keys);
    } else {
      hook.scale(x);
    }
    softmax.careful_step(x, shrink);
    hook.template for_dropped<false, Columns>(first_query + row, tile * Config::tile_keys, [&](int i) { x[i] = 0; });
  }

  /// Normalises and writes those queries' output. The job that holds the first channel also writes their lse.
  template <int Columns>
  DEVICE void store(Fragment<Columns>& output, const Softmax<Config::element>& softmax, const ForwardParams& params,
                    int row, const Span& channels) const {
    const Sizes& sizes = params.scoring.sizes;
    float normaliser[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto result = softmax.finish(half);
      const int query = first_query + row + thread_row() + 8 * half;
      const i64 at = i64(batch * sizes.heads + head) * sizes.queries + query;
      const bool writes = channels.first == 0 && thread_column() == 0 && query < sizes.queries;
      if (writes && params.lse != nullptr) params.lse[at] = result.lse;
      if (writes && params.lse_residual != nullptr) params.lse_residual[at] = result.lse_residual;
      normaliser[half] = result.normaliser * Mask<Config>::kept_factor(params.scoring);
    }
    output.scale_rows(normaliser);
    store_fragment<Config::element, Config::aligned>(output, params.output,
                                                     {batch, head, {first_query + row, sizes.queries}, channels});
  }
};

}  // namespace anyattn::kernels
