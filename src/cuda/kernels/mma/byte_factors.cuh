// The int8 operands, in shared memory, of one of the backward's products: K Q^T, or V dO^T. They are never sliced.
#pragma once

#include "backward_step.cuh"
#include "mma/tile.cuh"

namespace anyattn::kernels::mma {

template <class Config, int Width>
class ByteFactors {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kPairs = quantised_pairs(Width);
  using Job = BackwardJob<Config>;

 public:
  /// A key that is not `visible` gets a scale of 0, whatever its row held.
  template <class Visible>
  DEVICE void load_keys(const QuantisedRows& rows, const Job& job, const BackwardParams& params,
                        const Visible& visible) {
    const Span keys{job.first_key, params.scoring.sizes.keys};
    keys_.template load<kThreads>(rows.bytes, {job.batch, job.key_head(params), keys, {0, kPairs}});
    static_assert(Config::tile_keys <= kThreads);
    const int row = int(threadIdx.x);
    if (row < Config::tile_keys) key_scales_[row] = visible(keys.first + row) ? job.key_scales(rows, params)[row] : 0.f;
  }

  DEVICE void load_queries(int stage, const Span& queries, const QuantisedRows& rows, const Job& job,
                           const BackwardParams& params) {
    queries_[stage].template load<kThreads>(rows.bytes, {job.batch, job.head, queries, {0, kPairs}});
    start_copying<kThreads>(query_scales_[stage], job.query_scales(rows, queries.first, params));
  }

  template <int Count>
  DEVICE void multiply(Fragment<Config::tile_queries> (&products)[Count], int first_row, int stage) const {
#pragma unroll
    for (int m = 0; m < Count; ++m) clear<DType::int8>(products[m]);
    add_row_products<Count>(products, keys_, first_row, queries_[stage]);
  }

  DEVICE TileScales scales(int stage) const { return {query_scales_[stage], key_scales_}; }

 private:
  Tile<DType::int8, Config::tile_keys, kPairs> keys_;
  Tile<DType::int8, Config::tile_queries, kPairs> queries_[Config::stages];
  alignas(16) float key_scales_[Config::tile_keys];
  alignas(16) float query_scales_[Config::stages][kStatisticsRows];
};

}  // namespace anyattn::kernels::mma
