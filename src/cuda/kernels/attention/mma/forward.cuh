// The forward by mma.sync. One block for each job and slice; each warp owns some rows of 16 queries.
//
// A block makes one slice of the output's channels. It still needs the whole Q K^T, so with several slices it streams
// the keys slice by slice, and the queries too unless they all fit. Config holds an mma::Tuning and what plan.cpp adds.
#pragma once

#include "attention/forward_job.cuh"
#include "attention/mma/tile.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
struct Forward {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kCount = Config::tile_queries / 16 / Config::warps;
  static constexpr int kSlices = Config::slices;
  static constexpr bool kSliced = kSlices > 1;
  static constexpr bool kStreamsQueries = kSliced && !Config::whole_queries;
  static constexpr bool kQuick = Mask<Config>::kQuick && !kSliced;  // it needs the operands for a second try

  using Job = ForwardJob<Config>;
  using Scores = Fragment<Config::tile_keys>;
  using Output = Fragment<slice_width(Config::value_size, kSlices)>;
  /// Tensor cores round sums towards zero, and those of sm_75 do so twice as often. Over a long row float16 would show
  /// it.
  static constexpr int kDepositTokens = Config::element == DType::float32                         ? kFloatDepositTokens
                                        : Config::element == DType::float16 && kArchitecture < 80 ? 8192
                                                                                                  : 0;
  using Deposits = LocalDeposits<kDepositTokens, kCount, 2 * Output::size>;
  using Types = Operands<Config>;
  using QueryTile = Tile<Types::of_scores, Config::tile_queries, slice_width(Types::key_columns, kSlices)>;
  using KeyTile = Tile<Types::of_scores, Config::tile_keys, QueryTile::columns>;
  using ValueTile = Either<Config::float8, Tile<DType::float8, 2 * Output::size, Config::tile_keys / 2>,
                           Tile<Config::element, Config::tile_keys, 2 * Output::size>>;
  static_assert(!Config::int8 || !kSliced);

  struct Scales {
    alignas(16) float key_scales[Config::stages][Config::tile_keys];
  };
  struct Shared : Either<Config::int8, Scales, Nothing> {
    QueryTile query[kStreamsQueries ? Config::stages : kSlices];
    KeyTile key[Config::stages];
    ValueTile value[kSliced ? 1 : Config::stages];  // comes with a tile's last slice

    DEVICE const float* scales_of(int stage) const {
      if constexpr (Config::int8)
        return this->key_scales[stage];
      else
        return nullptr;
    }
  };
  static_assert(sizeof(Shared) == Config::shared_bytes);

  DEVICE static void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Sizes& sizes = params.scoring.sizes;
    const Job job(blockIdx.x / kSlices, params);
    const Span channels = slice_channels<Config::value_size, kSlices>(int(blockIdx.x % kSlices));
    const int key_head = job.key_head(params);
    const int first_row = int(threadIdx.x / 32) * 16 * kCount;
    ptx::follow_previous_kernel();

    const auto walk = job.mask(params).key_walk(job.first_query);
    const Span common{job.mask(params).common_keys(job.first_query + first_row + 16 * (kCount - 1)).first,
                      job.mask(params).common_keys(job.first_query + first_row).end};
    const auto load_queries = [&](int stage, const Span& summed) {
      shared.query[stage].template load<kThreads>(params.query,
                                                  {job.batch, job.head, {job.first_query, sizes.queries}, summed});
    };
    for (int slice = 0; !kStreamsQueries && walk.first < walk.end && slice < kSlices; ++slice)
      load_queries(slice, slice_channels<Types::key_columns, kSlices>(slice));
    const auto load = [&](u32 item, int stage, bool wanted) {
      const int tile = walk[walk.first + int(item / kSlices)].tile;
      const Span keys{tile * Config::tile_keys, wanted ? sizes.keys : 0};
      const Span summed = slice_channels<Types::key_columns, kSlices>(int(item % kSlices));
      if constexpr (kStreamsQueries) load_queries(stage, summed);
      shared.key[stage].template load<kThreads>(params.key, {job.batch, key_head, keys, summed});
      if constexpr (Config::int8) start_copying<kThreads>(shared.key_scales[stage], job.key_scales(tile, params));
      const Place values =
          Config::float8
              ? Place{job.key_matrix(params), tile, {0, wanted ? ValueTile::rows : 0}, {0, ValueTile::columns}}
              : Place{job.batch, key_head, keys, channels};
      if (item % kSlices == kSlices - 1)
        shared.value[kSliced ? 0 : stage].template load<kThreads>(params.value, values);
    };
    Pipeline<Config::stages, !kSliced && kArchitecture >= 80 && kCount * Output::size <= 96, decltype(load)> pipeline(
        (walk.end - walk.first) * kSlices, load);

    Output output[kCount] = {};
    typename Deposits::Memory memory;
    Deposits deposits(memory);
    typename Job::RowSoftmax softmax[kCount];
    ProductScales<Config, true> scales[kCount];
#pragma unroll
    for (int m = 0; m < kCount; ++m) scales[m] = {job, first_row + 16 * m, params};
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const bool masked = any_lane(Job::needs_mask(visit, common));
      Scores scores[kCount];
#pragma unroll
      for (Scores& x : scores) clear<Types::of_scores>(x);
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice > 0) pipeline.end();
        pipeline.begin();
        add_row_products<kCount>(scores, shared.query[kStreamsQueries ? pipeline.stage() : slice], first_row,
                                 shared.key[pipeline.stage()]);
        pipeline.load_next();
      }

      const float* key_scales = shared.scales_of(pipeline.stage());
      LeftOperand<typename ValueTile::Engine, kCount, Config::tile_keys / (Config::float8 ? 2 : 1)> weights;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        if (kQuick && !masked && softmax[m].settled()) {
          float sum[2];
          scales[m].template quick_part<0, Scores::size>(softmax[m], scores[m], key_scales, params.scoring.scale, sum);
          weights.set(m, scores[m]);
          if (softmax[m].accept(scores[m], sum)) continue;
          clear<Types::of_scores>(scores[m]);
          add_row_products<1>(scores + m, shared.query[0], first_row + 16 * m, shared.key[pipeline.stage()]);
        }
        float shrink[2];
        scales[m].apply(scores[m], key_scales);
        job.weigh(scores[m], softmax[m], shrink, params, first_row + 16 * m, visit.tile, masked);
        output[m].scale_rows(shrink);
        deposits.scale_rows(m, shrink);
        weights.set(m, scores[m]);
      }

      if constexpr (Config::float8) {
        add_float8_products(output, weights, shared.value[pipeline.stage()]);
      } else {
        add_products(output, weights, shared.value[kSliced ? 0 : pipeline.stage()]);
      }
      pipeline.end();
      deposits.template take_if_due<Config::tile_keys>(position, output);
    }
    deposits.withdraw(output);

#pragma unroll
    for (int m = 0; m < kCount; ++m) job.store(output[m], softmax[m], params, first_row + 16 * m, channels);
  }
};

extern "C" __global__ void __launch_bounds__(Forward<Config>::kThreads, Config::blocks)
    anyattn_mma_forward(const __grid_constant__ ForwardParams params) {
  Forward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
