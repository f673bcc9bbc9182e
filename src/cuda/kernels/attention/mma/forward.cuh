// The forward by mma.sync. One block for each work tile and split; each warp owns some rows of 16 queries.
//
// A block makes one split of the output's channels. It still needs the whole Q K^T, so with several splits it streams
// the keys split by split, and the queries too unless they all fit.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/mma/tile.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
struct Forward {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kCount = Config::tile_queries / 16 / Config::warps;
  static constexpr int kHeadSplits = Config::head_splits;
  static constexpr bool kSplitHead = kHeadSplits > 1;
  static constexpr bool kStreamsQueries = kSplitHead && !Config::whole_queries;
  static constexpr bool kPlainScores =
      ScoreTransform<Config>::kPlain && !kSplitHead;  // it needs the operands for a second try

  using Work = ForwardWork<Config>;
  using Scores = Fragment<Config::tile_keys>;
  using Output = Fragment<split_width(Config::value_size, kHeadSplits)>;
  /// Tensor cores round sums towards zero, and those of sm_75 do so twice as often. Over a long row float16 would show
  /// it.
  static constexpr int kFlushTokens = Config::element == DType::float32 ? kFloatFlushTokens
                                      : Config::long_rows || (Config::element == DType::float16 && kArchitecture < 80)
                                          ? kHalfFlushTokens
                                          : 0;
  using SecondLevel = LocalAccumulators<kFlushTokens, kCount, 2 * Output::size>;
  using SumsLevel = LocalAccumulators<Work::kSumsRounded ? kFlushTokens : 0, kCount, 8>;
  using Types = Operands<Config>;
  using QueryTile = Tile<Types::of_scores, Config::tile_queries, split_width(Types::key_columns, kHeadSplits)>;
  using KeyTile = Tile<Types::of_scores, Config::tile_keys, QueryTile::columns>;
  using ValueTile = Either<Config::float8, Tile<DType::float8, 2 * Output::size, Config::tile_keys / 2>,
                           Tile<Config::element, Config::tile_keys, 2 * Output::size>>;
  static_assert(!Config::int8 || !kSplitHead);

  struct Scales {
    alignas(16) float key_scales[Config::stages][Config::tile_keys];
  };
  struct Shared : Either<Config::int8, Scales, Nothing>, BiasStages<Config> {
    QueryTile query[kStreamsQueries ? Config::stages : kHeadSplits];
    KeyTile key[Config::stages];
    ValueTile value[kSplitHead ? 1 : Config::stages];  // comes with a tile's last split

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
    const Work work(blockIdx.x / kHeadSplits, params);
    const Span channels = split_channels<Config::value_size, kHeadSplits>(int(blockIdx.x % kHeadSplits));
    const int key_head = work.key_head(params);
    const int first_row = int(threadIdx.x / 32) * 16 * kCount;
    ptx::follow_previous_kernel();

    const auto walk = work.walk(params);
    const Span common{work.mask(params).common_keys(work.first_query + first_row + 16 * (kCount - 1)).first,
                      work.mask(params).common_keys(work.first_query + first_row).end};
    const auto load_queries = [&](int stage, const Span& summed) {
      shared.query[stage].template load<kThreads>(params.query,
                                                  {work.batch, work.head, {work.first_query, sizes.queries}, summed});
    };
    for (int split = 0; !kStreamsQueries && walk.first < walk.end && split < kHeadSplits; ++split)
      load_queries(split, split_channels<Types::key_columns, kHeadSplits>(split));
    const auto load = [&](u32 item, int stage, bool wanted) {
      const auto [tile, partial] = walk[walk.first + int(item / kHeadSplits)];
      const Span keys{tile * Config::tile_keys, wanted ? sizes.keys : 0};
      const Span summed = split_channels<Types::key_columns, kHeadSplits>(int(item % kHeadSplits));
      if constexpr (kStreamsQueries) load_queries(stage, summed);
      shared.key[stage].template load<kThreads>(params.key, {work.batch, key_head, keys, summed});
      if constexpr (Config::int8) start_copying<kThreads>(shared.key_scales[stage], work.key_scales(tile, params));
      const Place values =
          Config::float8
              ? Place{work.key_matrix(params), tile, {0, wanted ? ValueTile::rows : 0}, {0, ValueTile::columns}}
              : Place{work.batch, key_head, keys, channels};
      if (item % kHeadSplits == kHeadSplits - 1)
        shared.value[kSplitHead ? 0 : stage].template load<kThreads>(params.value, values);
      shared.template load_biases<kThreads>(stage, wanted && partial, params.scoring, work.batch, work.head,
                                            work.first_query, keys.first);
    };
    Pipeline<Config::stages, !kSplitHead && kArchitecture >= 80 && (kCount == 1 || kCount * Output::size <= 96),
             decltype(load)>
        pipeline((walk.end - walk.first) * kHeadSplits, load);

    Output output[kCount] = {};
    Fragment<8> rounded_sums[kCount] = {};
    typename SecondLevel::Memory memory;
    typename SumsLevel::Memory sums_memory;
    SecondLevel second_level(memory);
    SumsLevel sums_level(sums_memory);
    typename Work::RowSoftmax softmax[kCount];
    ProductScales<Config, true> scales[kCount];
#pragma unroll
    for (int m = 0; m < kCount; ++m) scales[m] = {work, first_row + 16 * m, params};
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const bool masked = any_lane(TileWalk<Config>::needs_mask(visit, common));
      const auto dense_tiles = for_each_fragment<kCount>([&](int m) {
        return work.mask(params).dense_tile(work.first_query, visit, first_row + 16 * m,
                                            shared.staged(pipeline.stage()));
      });
      Scores scores[kCount];
#pragma unroll
      for (Scores& x : scores) clear<Types::of_scores>(x);
#pragma unroll 1
      for (int split = 0; split < kHeadSplits; ++split) {
        if (split > 0) pipeline.end();
        pipeline.begin();
        add_row_products<kCount>(scores, shared.query[kStreamsQueries ? pipeline.stage() : split], first_row,
                                 shared.key[pipeline.stage()]);
        pipeline.load_next();
      }

      const float* key_scales = shared.scales_of(pipeline.stage());
      LeftOperand<typename ValueTile::Engine, kCount, Config::tile_keys / (Config::float8 ? 2 : 1)> weights;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        const auto& dense = dense_tiles.of[m];
        if (kPlainScores && Work::is_quick(dense) && !masked && softmax[m].may_skip_rescale()) {
          float sum[2];
          scales[m].template skip_rescale_part<0, Scores::size>(softmax[m], scores[m], key_scales, params.scoring.scale,
                                                                dense, sum);
          work.template drop<0, Scores::size>(scores[m], params, first_row + 16 * m, visit.tile);
          weights.set(m, scores[m]);
          if (softmax[m].template accept<(Config::bias_stages > 0)>(scores[m], sum)) continue;
          clear<Types::of_scores>(scores[m]);
          add_row_products<1>(scores + m, shared.query[0], first_row + 16 * m, shared.key[pipeline.stage()]);
        }
        float rescale[2];
        scales[m].apply(scores[m], key_scales);
        work.to_weights(scores[m], softmax[m], rescale, params, first_row + 16 * m, visit.tile, dense, masked);
        output[m].scale_rows(rescale);
        rounded_sums[m].scale_rows(rescale);
        second_level.scale_rows(m, rescale);
        sums_level.scale_rows(m, rescale);
        weights.set(m, scores[m]);
      }

      if constexpr (Work::kSumsRounded) weights.add_row_sums(rounded_sums);
      if constexpr (Config::float8) {
        add_float8_products(output, weights, shared.value[pipeline.stage()]);
      } else {
        add_products(output, weights, shared.value[kSplitHead ? 0 : pipeline.stage()]);
      }
      pipeline.end();
      second_level.template flush_if_due<Config::tile_keys>(position, output);
      sums_level.template flush_if_due<Config::tile_keys>(position, rounded_sums);
    }
    second_level.add_flushed(output);
    sums_level.add_flushed(rounded_sums);

#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      work.store(output[m], softmax[m], own_row(quad_sum(rounded_sums[m][0]), quad_sum(rounded_sums[m][2])), params,
                 first_row + 16 * m, channels);
    }
  }
};

extern "C" __global__ void __launch_bounds__(Forward<Config>::kThreads, Config::blocks)
    anyattn_mma_forward(const __grid_constant__ ForwardParams params) {
  Forward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
