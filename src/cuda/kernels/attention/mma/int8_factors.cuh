// The two sides of a backward's product in int8, in shared memory: K and Q, or V and dO.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/mma/tile.cuh"

namespace anyattn::kernels::mma {

template <class Config, int Width>
struct Int8Factors {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kPairs = quantised_pairs(Width);

  OperandTile<DType::int8, Config::tile_keys, kPairs> keys;
  OperandTile<DType::int8, Config::tile_queries, kPairs> queries[Config::stages];
  alignas(16) float key_scales[held_key_scales(Config::tile_keys)];
  alignas(16) float query_scales[Config::stages][kStatisticsRows];

  /// A key that is hidden from all queries gets the scale 0, in place of what may be a NaN.
  DEVICE void load_keys(const Quantised& source, const BackwardWork<Config>& work, const BackwardParams& params) {
    const Sizes& sizes = params.scoring.sizes;
    keys.template load<kThreads>(source.key.bytes,
                                 {work.batch, work.key_head(params), {work.first_key, sizes.keys}, {0, kPairs}});
    static_assert(Config::tile_keys <= kThreads);
    const int key = work.first_key + int(threadIdx.x);
    const float* scales = source.key.scales + i64(u32(work.matrix(params)) / sizes.gqa_group) * source.key.pitch;
    if (threadIdx.x < Config::tile_keys) key_scales[threadIdx.x] = work.mask(params).hides_key(key) ? 0.f : scales[key];
  }

  /// With the scales of all queries that share their RowStatistics.
  DEVICE void load_queries(int stage, const Quantised& source, const Span& tokens, const BackwardWork<Config>& work,
                           const BackwardParams& params) {
    const u32 matrix = work.matrix(params);
    queries[stage].template load<kThreads>(matrix_of<kPairs>(source.query, matrix, params.scoring.sizes.queries),
                                           {0, 0, tokens, {0, kPairs}});
    const float* scales = source.query.scales + u64(matrix) * u32(params.quantised.query.pitch);  // the same for both
    start_copying<kThreads>(query_scales[stage], scales + u32(tokens.first) / kStatisticsRows * kStatisticsRows);
  }

  /// Turns the products of 16 keys, from the row `row` on, into floats.
  DEVICE void scale(Fragment<Config::tile_queries>& x, int row, int stage, int first_query) const {
    const float* of_queries =
        query_scales[stage] + (Config::tile_queries < kStatisticsRows ? first_query % kStatisticsRows : 0);
#pragma unroll
    for (int i = 0; i < Config::tile_queries / 2; ++i)
      x[i] = dequantise<true>(x[i], key_scales[row + thread_row() + 8 * half_of(i)]) * of_column(of_queries, i);
  }
};

}  // namespace anyattn::kernels::mma
