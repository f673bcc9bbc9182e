// The 8-bit forward by mma.sync. One block for each work tile; each warp owns some rows of 16 queries.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/mma/bounded_softmax.cuh"
#include "attention/mma/tile.cuh"
#include "attention/quantise/quantise_queries.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class Int8Forward {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kCount = Config::tile_queries / 16 / Config::warps;
  static constexpr int kPairs = quantised_pairs(Config::head_size);
  static constexpr int kChannels = round_up(Config::value_size, 8);
  static constexpr bool kScaledValues = Config::float8 || Config::half_sums;
  static constexpr DType kOfValues = Config::float8      ? DType::float8
                                     : Config::half_sums ? DType::float16
                                                         : Config::element;
  static_assert(kRunKeys % Config::tile_keys == 0, "a tile has one scale, and its sum fits float16");

  using Work = ForwardWork<Config>;
  using Scores = Fragment<Config::tile_keys>;
  using RowSoftmax = BoundedSoftmax<kOfValues, kScaledValues, Config::packed, kCount>;
  using ValueTile = Either<Config::float8, OperandTile<DType::float8, kChannels, Config::tile_keys / 2>,
                           OperandTile<kOfValues, Config::tile_keys, kChannels>>;
  using Weights = LeftOperand<typename ValueTile::Engine, kCount, Config::tile_keys / (Config::float8 ? 2 : 1)>;

  /// Of a thread's rows, for which it has no registers to spare.
  struct alignas(8 * kCount) QueryScales {
    float of[kCount][2];
  };
  struct Shared {
    OperandTile<DType::int8, Config::tile_queries, kPairs> query;
    OperandTile<DType::int8, Config::tile_keys, kPairs> key[Config::stages];
    ValueTile value[Config::stages];
    alignas(16) float key_scales[Config::stages][Config::tile_keys];
    QueryScales query_scales[kThreads];
  };
  static_assert(sizeof(Shared) == Config::shared_bytes);

 public:
  DEVICE static void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Sizes& sizes = params.scoring.sizes;
    const Work work(blockIdx.x, params);
    const int key_head = uniform(work.key_head(params));
    const int first_row = int(threadIdx.x / 32) * 16 * kCount;
    const QuantisedRows& keys = params.quantised.key;
    const int key_matrix = uniform(work.key_matrix(params));
    const float* key_scales = ptx::indivisible(keys.scales + i64(key_matrix) * keys.pitch);
    const float* run_scales =
        ptx::indivisible(params.quantised.run_scales + i64(key_matrix) * (u32(keys.pitch) / kRunKeys));
    ptx::follow_previous_kernel();

    const auto mask = work.mask(params);
    const auto walk = work.walk(params);
    const Span common{mask.common_keys(work.first_query + first_row + 16 * (kCount - 1)).first,
                      mask.common_keys(work.first_query + first_row).end};
    const auto load = [&](u32 item, int stage, bool wanted) {
      const int tile = walk[walk.first + int(item)].tile;
      const Span tokens{tile * Config::tile_keys, wanted ? sizes.keys : 0};
      shared.key[stage].template load<kThreads>(matrix_of<kPairs>(keys, key_matrix, sizes.keys),
                                                {0, 0, tokens, {0, kPairs}});
      const Place values = Config::float8
                               ? Place{key_matrix, tile, {0, wanted ? kChannels : 0}, {0, ValueTile::columns}}
                               : Place{work.batch, key_head, tokens, {0, kChannels}};
      shared.value[stage].template load<kThreads>(params.value, values);
      start_copying<kThreads>(shared.key_scales[stage], key_scales + u32(tokens.first));
    };
    Pipeline<Config::stages, (kArchitecture >= 80), decltype(load)> pipeline(walk.end - walk.first, load);

    auto& query_scales = shared.query_scales[threadIdx.x].of;
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      const QuantisedQueries<Config> queries(params, work.batch, work.head, work.first_query + first_row + 16 * m);
      shared.query.store(first_row + 16 * m, as_operand(queries));
      query_scales[m][0] = queries.scales[0];
      query_scales[m][1] = queries.scales[1];
    }

    Fragment<kChannels> output[kCount] = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const int first_key = visit.tile * Config::tile_keys;
      const float run_scale = __ldg(run_scales + u32(first_key) / kRunKeys);
      const auto dense = for_each_fragment<kCount>(
          [&](int m) { return mask.dense_tile(work.first_query, visit, first_row + 16 * m, Nothing{}); });
      Scores scores[kCount];
#pragma unroll
      for (Scores& x : scores) clear<DType::int8>(x);
      pipeline.begin();
      add_row_products<kCount>(scores, shared.query, first_row, shared.key[pipeline.stage()]);
      pipeline.load_next();

      const bool masked = TileWalk<Config>::needs_mask(visit, common);
      bool plain = !masked && !dense.of[0].partial && !dense.of[kCount - 1].partial && run_scale != 0;
      Exponents exponents[kCount];
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        const float scale = run_scale * params.scoring.scale;
        exponents[m] = softmax.of_integers(m, {scale * query_scales[m][0], scale * query_scales[m][1]});
        plain &= RowSoftmax::suit(exponents[m], scores[m]);
      }
      if (any_lane(!plain)) {
        const float* own_scales = shared.key_scales[pipeline.stage()];
        const ScoreTransform<Config> transform(params.scoring, work.batch, work.head);
#pragma unroll
        for (int m = 0; m < kCount; ++m) {
#pragma unroll
          for (int i = 0; i < Scores::size; ++i)
            scores[m][i] = dequantise<true>(scores[m][i], of_column(own_scales, i));
          scores[m].scale_rows(query_scales[m]);
          mask.template apply<false>(scores[m], transform, dense.of[m], any_lane(masked),
                                     work.first_query + first_row + 16 * m, first_key);
          exponents[m] = softmax.of_scores(m, scores[m], output[m]);
        }
      }

      Weights weights;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        softmax.to_weights(m, scores[m], exponents[m]);
        weights.set(m, scores[m]);
      }
      add_values(output, weights, shared.value[pipeline.stage()]);
      softmax.add_rounded(weights);
      pipeline.end();
    }

#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      work.template store<Config::half_sums>(output[m], softmax.finished(m), /*rounded_sum=*/0, params,
                                             first_row + 16 * m, {0, Config::value_size});
    }
  }

 private:
  DEVICE static auto as_operand(const QuantisedQueries<Config>& queries) {
    LeftOperand<HalfEngine<DType::int8>, 1, kPairs> operand;
#pragma unroll
    for (int i = 0; i < 4 * QuantisedQueries<Config>::kSteps; ++i) operand.step[i / 4][0].x[i % 4] = queries.bytes[i];
    return operand;
  }

  DEVICE static void add_values(Fragment<kChannels> (&output)[kCount], const Weights& weights,
                                const ValueTile& values) {
    if constexpr (Config::half_sums && (!Config::float8 || ptx::kHasHalfSumsOfFloat8)) {
      add_half_products(output, weights, values);
    } else if constexpr (Config::float8) {
      add_float8_products(output, weights, values);
    } else {
      add_products(output, weights, values);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * Config::warps, Config::blocks)
    anyattn_mma_int8_forward(const __grid_constant__ ForwardParams params) {
  Int8Forward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
