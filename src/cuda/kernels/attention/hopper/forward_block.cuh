// A block of the forwards on Hopper: its memory and its producer. A work tile is 64 queries for each consumer
// warpgroup. Blocks are persistent, and one thread of a producer warpgroup loads tiles ahead, across the ends of work
// tiles.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/hopper/bias_ring.cuh"
#include "common/accumulator.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct ForwardBlock {
  static constexpr int kWarpgroups = Config::tile_queries / 64;

  static constexpr int kKeys = Config::tile_keys;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);

  static constexpr int kBlocks = Config::paired ? 2 : 1;
  static constexpr int kSharedBytes = Config::paired ? kPairedSharedBytes : kHopperSharedBytes;

  static constexpr int kLaunchRegisters = launch_registers(kBlocks * (kWarpgroups + 1));
  static constexpr int kConsumerRegisters =
      smaller(((kWarpgroups + 1) * kLaunchRegisters - (Config::paired ? 40 : 24)) / kWarpgroups / 8 * 8, 240);
  static constexpr int kProducerRegisters =
      smaller((kWarpgroups + 1) * kLaunchRegisters - kWarpgroups * kConsumerRegisters, 40);

  using Work = ForwardWork<Config>;
  using QueryTile = Tile<Config::tile_queries, Operands<Config>::key_columns, Config::swizzle>;
  using KeyTile = Tile<kKeys, Operands<Config>::key_columns, Config::swizzle>;
  static constexpr int kQueryStages = Config::int8 ? 1 : Config::query_stages;  // 8-bit consumers fill their own rows
  using Biases = BiasRing<Config>;

  // The rounded weights are summed by 8 columns of ones after the values. Where registers or shared memory have no room
  // for those, mma.sync sums them.
  static constexpr int kColumns = round_up(Config::value_size, 8);
  static constexpr int kOtherRegisters = 26;  // that a consumer needs beside its fragments
  static constexpr int kScoreRegisters = Config::overlapped_eighths > 0 ? kKeys * 3 / 4 : kKeys / 2;
  static constexpr bool kOnesInValues =
      Work::kSumsRounded && (kColumns + 8) / 2 + kScoreRegisters + kOtherRegisters <= kConsumerRegisters &&
      kQueryStages * sizeof(QueryTile) + 2 * (sizeof(KeyTile) + sizeof(Tile<kKeys, kColumns + 8, Config::swizzle>)) <=
          kSharedBytes - (Config::int8 ? 4096 : 3072) - Biases::kBytes;
  static constexpr bool kSumsApart = Work::kSumsRounded && !kOnesInValues;

  using Output = Fragment<kColumns + (kOnesInValues ? 8 : 0)>;
  using ValueTile = Either<Config::float8, Tile<kColumns, kKeys / 2, widest_swizzle(kKeys)>,
                           Tile<kKeys, 2 * Output::size, Config::swizzle, kColumns>>;

  /// Where FP8 flushes its sums. Three warpgroups have no registers for the accumulators' own state.
  using Accumulator = TwoLevelAccumulator<2 * Output::size, 128 * kWarpgroups>;
  static constexpr bool kSharedAccumulators = kWarpgroups > 2;
  struct SecondLevel {
    float4 sums[Output::size / 4][128 * kWarpgroups];
    Accumulator of_thread[kSharedAccumulators ? 128 * kWarpgroups : 1];
  };

  struct Scales {
    alignas(16) float keys[4][kKeys], runs[4][ceil_div(kKeys, kRunKeys)];  // for each stage
    float2 queries[Config::tile_queries / 2];                              // of a thread's two rows
  };

  static constexpr int kSmallBytes = 1024 + (Config::int8 ? int(sizeof(Scales)) : 0);  // with the barriers

  // Keys and values take the memory that the queries leave. Keys get the odd stage, as they are held through the
  // softmax.
  static constexpr int kRoom = kSharedBytes - kSmallBytes - Biases::kBytes - kQueryStages * int(sizeof(QueryTile)) -
                               (Config::float8 ? int(sizeof(SecondLevel)) : 0);
  static constexpr int kValueStages = smaller(kRoom / int(sizeof(KeyTile) + sizeof(ValueTile)), 4);
  static constexpr int kKeyStages = smaller((kRoom - kValueStages * int(sizeof(ValueTile))) / int(sizeof(KeyTile)), 4);
  static_assert(kValueStages >= 2, "the tiles do not fit in shared memory");

  /// Under a block mask, the producer draws each work tile after the block's first, and hands it to the consumers.
  struct Drawn {
    Ring<1> ring;
    u32 index;

    DEVICE u32 draw(const Cursor<1>& at, int* counter) {
      const u32 next = gridDim.x + atomicAdd(counter, 1);
      ring.wait_empty(at);
      index = next;
      ring.full[0].arrive();
      return next;
    }
    DEVICE u32 take(const Cursor<1>& at) {
      ring.wait_full(at);
      const u32 next = uniform(int(index));
      ring.release(at);
      return next;
    }
  };

  struct Shared : Biases::Tiles {
    QueryTile query[kQueryStages];
    KeyTile key[kKeyStages];
    ValueTile value[kValueStages];
    Either<Config::int8, IntegerZero, Nothing> integer_zero;
    Ring<kQueryStages> query_ring;
    Ring<kKeyStages> key_ring;
    Ring<kValueStages> value_ring;
    Either<Config::int8, Scales, Nothing> scales;
    Either<Config::float8, SecondLevel, Nothing> second_level;
    typename Biases::Barriers bias_ring;
    Drawn drawn;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  DEVICE static void produce(const TmaForwardParams& params, Shared& shared) {
    Cursor<kQueryStages> query_at;
    Cursor<kKeyStages> key_at;
    Cursor<kValueStages> value_at;
    const auto fill = [](auto& tiles, auto& ring, auto& at, const RowMaps& maps, int batch, int head, int token) {
      ring.wait_empty(at);
      tiles[at.stage()].load(maps, ring.expect(at, tiles[0].loaded_bytes), batch, head, token);
      at.advance();
    };
    for (u32 index = blockIdx.x, turn = 0; index < params.scheduler.count;
         index = Config::block_mask ? shared.drawn.draw({turn++}, params.scoring.blocks.drawn) : index + gridDim.x) {
      const Work work(params.scheduler.work(index), params);
      const auto walk = work.walk(params);
      const int key_head = work.key_head(params);
      const auto fill_keys = [&](int position) {
        const int tile = walk[position].tile;
        if constexpr (Config::int8) {
          const u32 stage = key_at.stage();
          float runs[kKeys / kRunKeys];
          for (int run = 0; run < kKeys / kRunKeys; ++run) runs[run] = work.run_scales(tile, params)[run];
          shared.key_ring.wait_empty(key_at);
          for (int run = 0; run < kKeys / kRunKeys; ++run) shared.scales.runs[stage][run] = runs[run];
          ptx::Barrier& full = shared.key_ring.expect(key_at, KeyTile::loaded_bytes + sizeof(shared.scales.keys[0]));
          shared.key[stage].load(params.key_maps, full, work.batch, key_head, tile * kKeys);
          ptx::load_bulk(shared.scales.keys[stage], work.key_scales(tile, params), full);
          key_at.advance();
        } else {
          fill(shared.key, shared.key_ring, key_at, params.key_maps, work.batch, key_head, tile * kKeys);
        }
      };
      if (walk.first == walk.end) continue;

      // In the order of use: each tile's values come after the next tile's keys.
      if constexpr (Config::int8) {
        for (int column = 0; column < Config::head_size; column += QueryTile::chunk_columns)
          ptx::prefetch_box(params.query_maps.first, column, work.first_query, work.head, work.batch);
      } else {
        fill(shared.query, shared.query_ring, query_at, params.query_maps, work.batch, work.head, work.first_query);
      }
      fill_keys(walk.first);
#pragma unroll 1
      for (int position = walk.first; position < walk.end; ++position) {
        if (position + 1 < walk.end) fill_keys(position + 1);
        const int tile = walk[position].tile;
        if constexpr (Config::float8) {
          fill(shared.value, shared.value_ring, value_at, params.value_maps, work.key_matrix(params), tile, 0);
        } else {
          fill(shared.value, shared.value_ring, value_at, params.value_maps, work.batch, key_head, tile * kKeys);
        }
      }
    }
  }

  /// A thread of its own loads the biases, which come from further away than the keys, and so must not wait for them.
  DEVICE static void produce_biases(const TmaForwardParams& params, Shared& shared) {
    u32 count = 0;
    for (u32 index = blockIdx.x; index < params.scheduler.count; index += gridDim.x) {
      const Work work(params.scheduler.work(index), params);
      const auto walk = work.walk(params);
#pragma unroll 1
      for (int position = walk.first; position < walk.end; ++position) {
        const Visit visit = walk[position];
        Biases::fill(shared, count++, visit.partial, params.bias_map, params.scoring.biases, work.batch, work.head,
                     work.first_query, visit.tile * kKeys);
      }
    }
  }

  template <class Consumer>
  DEVICE static void run(const TmaForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      if constexpr (Config::int8) {
        ptx::prefetch(params.query_maps.first);
      } else {
        QueryTile::prefetch(params.query_maps);
      }
      KeyTile::prefetch(params.key_maps);
      ValueTile::prefetch(params.value_maps);
      shared.query_ring.init(1, 4 * kWarpgroups);
      shared.key_ring.init(1, 4 * kWarpgroups);
      shared.value_ring.init(1, 4 * kWarpgroups);
      if constexpr (Config::block_mask) shared.drawn.ring.init(1, 4 * kWarpgroups);
      Biases::init(shared, params.bias_map, 4 * kWarpgroups);
      ptx::fence_async();
    }
    QueryTile::template complete_steps<kThreads>(shared.query);
    KeyTile::template complete_steps<kThreads>(shared.key);
    if constexpr (kOnesInValues) ValueTile::template pad<kThreads>(shared.value, ptx::pack<Config::element>(1, 1));
    if constexpr (Config::int8) shared.integer_zero.fill();
    __syncthreads();
    ptx::follow_previous_kernel();

    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<kLaunchRegisters, kProducerRegisters>();
      if (threadIdx.x == 0) produce(params, shared);
      if (Biases::kActive && threadIdx.x == 32) produce_biases(params, shared);
    } else {
      ptx::set_registers<kLaunchRegisters, kConsumerRegisters>();
      Consumer(params, shared, warpgroup - 1).run();
    }
  }
};

}  // namespace anyattn::kernels::hopper
