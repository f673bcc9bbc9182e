// The float32 forward for heads too wide for one warp's registers, on cards whose shared memory holds a tile of whole
// queries. Unlike head splits, it makes each score only once.
//
// Two warps share 16 queries. Each makes the scores of half of a tile's keys and hands them to the other; both take the
// softmax of all, and each sums half of the output's channels. Keys and values stream through in chunks of channels.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/mma/tile.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
struct WideForward {
  static constexpr int kThreads = 32 * kWideWarps;
  static constexpr int kChunk = wide_chunk(Config::head_size, Config::value_size);
  static constexpr int kKeyChunks = ceil_div(Config::head_size, kChunk);
  static constexpr int kValueChunks = ceil_div(Config::value_size, kChunk);
  static constexpr int kChunks = kKeyChunks + kValueChunks;

  using Work = ForwardWork<Config>;
  using Engine = Tf32Engine;
  using Scores = Fragment<kWideTile>;
  using OwnScores = Fragment<kWideTile / 2>;
  using Output = Fragment<kChunk / 2>;
  using SecondLevel = LocalAccumulators<kFloatFlushTokens, kValueChunks, kChunk / 2>;
  using RowTile = Tile<DType::float32, kWideTile, kChunk, wide_row_bytes(kChunk)>;
  using ValueTile = Tile<DType::float32, kWideTile, kChunk>;

  using SharedScores = float4[kWideTile / 8][32];

  struct Shared {
    RowTile query[kKeyChunks];
    union {
      RowTile key;
      ValueTile value;
    } stages[2];
    SharedScores scores[kWideWarps / 2];  // and then the weights
  };
  static_assert(sizeof(Shared) == wide_shared_bytes(Config::head_size, Config::value_size));

  DEVICE static Span channels(int chunk, int width) { return {chunk * kChunk, width}; }

  /// Sums the channels in the backward's order.
  DEVICE static void add_scores(OwnScores& x, const RowTile& queries, int row, const RowTile& keys, int key) {
#pragma unroll 4
    for (int column = 0; column < kChunk; column += Engine::depth) {
      const Engine::Left left[1] = {
          Engine::load_left<false, Engine::depth, RowTile::pitch>(queries.at(row, 0), column)};
      Engine::add<false, Engine::depth, RowTile::pitch>(&x, left, keys.at(key, 0), column);
    }
  }

  /// Weights held in registers would leave room for only one chain of dependent products at a time.
  DEVICE static void add_values(Output& x, const SharedScores& weights, const ValueTile& values, int channel) {
#pragma unroll 2
    for (int key = 0; key < kWideTile; key += Engine::depth) {
      const float4 four = weights[key / 8][lane()];
      const Engine::Left left[1] = {{{four.x, four.y, four.z, four.w}}};
      Engine::add<true, Engine::depth, ValueTile::pitch>(&x, left, values.at(0, channel), key * ValueTile::pitch);
    }
  }

  DEVICE static void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Sizes& sizes = params.scoring.sizes;
    const Work work(blockIdx.x, params);
    const int key_head = work.key_head(params);
    const int pair = int(threadIdx.x / 64);
    const int side = int(threadIdx.x / 32 % 2);
    const int row = 16 * pair;
    ptx::follow_previous_kernel();

    const auto walk = work.walk(params);
    const Span common = work.mask(params).common_keys(work.first_query + row);
    for (int chunk = 0; walk.first < walk.end && chunk < kKeyChunks; ++chunk) {
      shared.query[chunk].template load<kThreads>(
          params.query, {work.batch, work.head, {work.first_query, sizes.queries}, channels(chunk, Config::head_size)});
    }
    const auto load = [&](u32 item, int stage, bool /*wanted*/) {
      const Span keys{walk[walk.first + int(item / kChunks)].tile * kWideTile, sizes.keys};
      if (const int chunk = int(item % kChunks); chunk < kKeyChunks) {
        shared.stages[stage].key.template load<kThreads>(
            params.key, {work.batch, key_head, keys, channels(chunk, Config::head_size)});
      } else {
        shared.stages[stage].value.template load<kThreads>(
            params.value, {work.batch, key_head, keys, channels(chunk - kKeyChunks, Config::value_size)});
      }
    };
    Pipeline<2, false, decltype(load)> pipeline((walk.end - walk.first) * kChunks, load);

    Output output[kValueChunks] = {};
    typename SecondLevel::Memory memory;
    SecondLevel second_level(memory);
    typename Work::RowSoftmax softmax;
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const auto dense = work.mask(params).dense_tile(work.first_query, visit, row, Nothing{});
      OwnScores own{};
#pragma unroll 1
      for (int chunk = 0; chunk < kKeyChunks; ++chunk, pipeline.end()) {
        pipeline.begin();
        add_scores(own, shared.query[chunk], row, shared.stages[pipeline.stage()].key, side * kWideTile / 2);
      }
#pragma unroll
      for (int j = 0; j < kWideTile / 16; ++j) shared.scores[pair][side * kWideTile / 16 + j][lane()] = own.block(j);

      pipeline.begin();  // its barrier also hands the scores over
      Scores scores;
#pragma unroll
      for (int i = 0; i < Scores::size; i += 4) {
        const float4 four = shared.scores[pair][i / 4][lane()];
        scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
      }
      float rescale[2];
      work.to_weights(scores, softmax, rescale, params, row, visit.tile, dense,
                      any_lane(TileWalk<Config>::needs_mask(visit, common)));
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kWideTile / 8; ++j) {
        if (j / (kWideTile / 16) == side) shared.scores[pair][j][lane()] = scores.block(j);
      }
      __syncthreads();

#pragma unroll
      for (int chunk = 0; chunk < kValueChunks; ++chunk, pipeline.end()) {
        if (chunk > 0) pipeline.begin();
        output[chunk].scale_rows(rescale);
        second_level.scale_rows(chunk, rescale);
        add_values(output[chunk], shared.scores[pair], shared.stages[pipeline.stage()].value, side * kChunk / 2);
      }
      second_level.template flush_if_due<kWideTile>(position, output);
    }
    second_level.add_flushed(output);

#pragma unroll
    for (int chunk = 0; chunk < kValueChunks; ++chunk) {
      const int first = chunk * kChunk + side * kChunk / 2;
      work.store(output[chunk], softmax, 0, params, row, {first, min(first + kChunk / 2, Config::value_size)});
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWideWarps, 1)
    anyattn_mma_wide_forward(const __grid_constant__ ForwardParams params) {
  WideForward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
