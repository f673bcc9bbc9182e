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
  using QueryTile = OperandTile<Config::element, Config::tile_queries, split_width(Config::head_size, kHeadSplits)>;
  using KeyTile = OperandTile<Config::element, Config::tile_keys, QueryTile::columns>;
  using ValueTile = OperandTile<Config::element, Config::tile_keys, 2 * Output::size>;
  static constexpr bool kOverlapsLoads = !kSplitHead && kArchitecture >= 80;
  static constexpr bool kStaggered = kOverlapsLoads && Config::stages == 1;
  static constexpr bool kMixesLoads = kOverlapsLoads && (kCount == 1 || kCount * Output::size <= 96);

  struct Shared : BiasStages<Config> {
    QueryTile query[kStreamsQueries ? Config::stages : kHeadSplits];
    KeyTile key[Config::stages];
    ValueTile value[kSplitHead ? 1 : Config::stages];  // comes with a tile's last split
  };
  static_assert(sizeof(Shared) == Config::shared_bytes);

  DEVICE static void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Sizes& sizes = params.scoring.sizes;
    const Work work(blockIdx.x / kHeadSplits, params);
    const Span channels = split_channels<Config::value_size, kHeadSplits>(int(blockIdx.x % kHeadSplits));
    const int key_head = uniform(work.key_head(params));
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
      load_queries(split, split_channels<Config::head_size, kHeadSplits>(split));
    const auto load_keys = [&](u32 item, int stage, bool wanted) {
      const auto [tile, partial] = walk[walk.first + int(item / kHeadSplits)];
      const Span keys{tile * Config::tile_keys, wanted ? sizes.keys : 0};
      const Span summed = split_channels<Config::head_size, kHeadSplits>(int(item % kHeadSplits));
      if constexpr (kStreamsQueries) load_queries(stage, summed);
      shared.key[stage].template load<kThreads>(params.key, {work.batch, key_head, keys, summed});
      shared.template load_biases<kThreads>(stage, wanted && partial, params.scoring, work.batch, work.head,
                                            work.first_query, keys.first);
    };
    const auto load_values = [&](u32 item, int stage, bool wanted) {
      const Span keys{walk[walk.first + int(item / kHeadSplits)].tile * Config::tile_keys, wanted ? sizes.keys : 0};
      shared.value[kSplitHead ? 0 : stage].template load<kThreads>(params.value,
                                                                   {work.batch, key_head, keys, channels});
    };
    const auto load = [&](u32 item, int stage, bool wanted) {
      load_keys(item, stage, wanted);
      if (item % kHeadSplits == kHeadSplits - 1) load_values(item, stage, wanted);
    };
    auto pipeline = [&](int items) {
      if constexpr (kStaggered) {
        return StaggeredPipeline(items, load_keys, load_values);
      } else {
        return Pipeline<Config::stages, kMixesLoads, decltype(load)>(items, load);
      }
    }((walk.end - walk.first) * kHeadSplits);

    Output output[kCount] = {};
    Fragment<8> rounded_sums[kCount] = {};
    typename SecondLevel::Memory memory;
    typename SumsLevel::Memory sums_memory;
    SecondLevel second_level(memory);
    SumsLevel sums_level(sums_memory);
    typename Work::RowSoftmax softmax[kCount];
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const bool masked = any_lane(TileWalk<Config>::needs_mask(visit, common));
      const auto dense_tiles = for_each_fragment<kCount>([&](int m) {
        return work.mask(params).dense_tile(work.first_query, visit, first_row + 16 * m,
                                            shared.staged(pipeline.stage()));
      });
      Scores scores[kCount] = {};
#pragma unroll 1
      for (int split = 0; split < kHeadSplits; ++split) {
        if (split > 0) pipeline.end();
        pipeline.begin();
        add_row_products<kCount>(scores, shared.query[kStreamsQueries ? pipeline.stage() : split], first_row,
                                 shared.key[pipeline.stage()]);
        pipeline.load_next();
      }

      LeftOperand<typename ValueTile::Engine, kCount, Config::tile_keys> weights;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        const auto& dense = dense_tiles.of[m];
        if (kPlainScores && Work::is_quick(dense) && !masked && softmax[m].may_skip_rescale()) {
          float sum[2];
          softmax[m].template skip_rescale_part<0, Scores::size>(scores[m], params.scoring.scale, dense, sum);
          work.template drop<0, Scores::size>(scores[m], params, first_row + 16 * m, visit.tile);
          weights.set(m, scores[m]);
          if (softmax[m].template accept<(Config::bias_stages > 0)>(sum)) continue;
          scores[m] = {};
          add_row_products<1>(scores + m, shared.query[0], first_row + 16 * m, shared.key[pipeline.stage()]);
        }
        float rescale[2];
        work.to_weights(scores[m], softmax[m], rescale, params, first_row + 16 * m, visit.tile, dense, masked);
        output[m].scale_rows(rescale);
        rounded_sums[m].scale_rows(rescale);
        second_level.scale_rows(m, rescale);
        sums_level.scale_rows(m, rescale);
        weights.set(m, scores[m]);
      }

      if constexpr (kStaggered) pipeline.turn_to_values();
      if constexpr (Work::kSumsRounded) weights.add_row_sums(rounded_sums);
      add_products(output, weights, shared.value[kSplitHead ? 0 : pipeline.stage()]);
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
