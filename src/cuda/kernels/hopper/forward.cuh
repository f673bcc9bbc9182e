// The forward on Hopper. For each tile of keys:
//
//   P = exp(scale Q K^T + mask - reference)     sum += rowsum(P)     O += P V
//
// and at the end O /= sum. A job is 64 queries for each computing warpgroup, under one head. Blocks are persistent, and
// one thread of an extra warpgroup loads tiles ahead, across the ends of jobs. Config is a hopper::ForwardConfig.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/tile.cuh"
#include "mask.cuh"
#include "softmax.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct Forward {
  static constexpr DType kElement = Config::element;
  static constexpr int kWarpgroups = Config::warpgroups;
  static constexpr int kQueries = 64 * kWarpgroups;
  static constexpr int kKeys = Config::tile_keys;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);

  static constexpr int kLaunchRegisters = launch_registers(kWarpgroups + 1);
  static constexpr int kComputeRegisters =
      smaller(((kWarpgroups + 1) * kLaunchRegisters - 24) / kWarpgroups / 8 * 8, 240);
  static constexpr int kLoadRegisters =
      smaller((kWarpgroups + 1) * kLaunchRegisters - kWarpgroups * kComputeRegisters, 40);

  using QueryTile = Tile<kQueries, Config::head_size, Config::swizzle>;
  using KeyTileData = Tile<kKeys, Config::head_size, Config::swizzle>;
  using ValueTile = Tile<kKeys, Config::value_size, Config::swizzle>;

  // Keys and values take the memory that the queries leave. Keys get the odd stage, as they are held through the
  // softmax.
  static constexpr int kQueryStages = Config::query_stages;
  static constexpr int kRoom = kHopperSharedBytes - 1024 - kQueryStages * int(sizeof(QueryTile));
  static constexpr int kValueStages = smaller(kRoom / int(sizeof(KeyTileData) + sizeof(ValueTile)), 4);
  static constexpr int kKeyStages =
      smaller((kRoom - kValueStages * int(sizeof(ValueTile))) / int(sizeof(KeyTileData)), 4);
  static_assert(kValueStages >= 2, "the tiles do not fit in shared memory");

  struct Shared {
    QueryTile query[kQueryStages];
    KeyTileData key[kKeyStages];
    ValueTile value[kValueStages];
    Ring<kQueryStages> query_ring;
    Ring<kKeyStages> key_ring;
    Ring<kValueStages> value_ring;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  struct Job {
    int batch, head, first_query;
  };

  /// Jobs that run at the same time share a head, so that its keys and values stay in L2. Long causal ones go first.
  DEVICE static Job job_at(u32 index, const ForwardParams& params) {
    const u32 matrix = params.query_tiles.quotient(index);
    const u32 position = params.query_tiles.remainder(index);
    const u32 tile = Config::causal ? params.query_tiles.value - 1 - position : position;
    return {int(params.heads.quotient(matrix)), int(params.heads.remainder(matrix)), int(tile * kQueries)};
  }

  DEVICE static void load(const ForwardParams& params, Shared& shared) {
    Cursor<kQueryStages> query_at;
    Cursor<kKeyStages> key_at;
    Cursor<kValueStages> value_at;
    const auto fill = [](auto& tiles, auto& ring, auto& at, const TensorMap& map, int batch, int head, int token) {
      ring.wait_empty(at);
      tiles[at.stage()].load(map, ring.expect(at, tiles[0].bytes), batch, head, token);
      at.advance();
    };
    for (u32 index = blockIdx.x; index < params.jobs; index += gridDim.x) {
      const Job job = job_at(index, params);
      const Mask<Config> mask(params.mask, params.sizes, job.batch, job.head);
      const int key_end = mask.key_end(job.first_query + kQueries);
      const int key_head = job.head / params.sizes.group;
      int key = mask.next_key_tile(0).index * kKeys;
      if (key >= key_end) continue;

      // In the order of use: each tile's values come after the next tile's keys.
      fill(shared.query, shared.query_ring, query_at, params.query, job.batch, job.head, job.first_query);
      fill(shared.key, shared.key_ring, key_at, params.key, job.batch, key_head, key);
#pragma unroll 1
      while (key < key_end) {
        const int next = mask.next_key_tile(u32(key) / kKeys + 1).index * kKeys;
        if (next < key_end) fill(shared.key, shared.key_ring, key_at, params.key, job.batch, key_head, next);
        fill(shared.value, shared.value_ring, value_at, params.value, job.batch, key_head, key);
        key = next;
      }
    }
  }

  /// One computing warpgroup.
  class Worker {
   public:
    DEVICE Worker(const ForwardParams& params, Shared& shared, int warpgroup)
        : params_(params), shared_(shared), warpgroup_(warpgroup), turns_(warpgroup) {}

    DEVICE void run() {
      for (u32 index = blockIdx.x; index < params_.jobs; index += gridDim.x) {
        Output output{};
        RowSoftmax softmax;
        attend(job_at(index, params_), output, softmax);
        store(job_at(ptx::opaque(int(index)), params_), output, softmax);  // cheaper than holding the job
      }
    }

   private:
    using Output = Fragment<round_up(Config::value_size, 8)>;
    using RowSoftmax = Softmax<kElement>;
    using Scores = Fragment<kKeys>;
    using Weights = PackedFragment<kElement, kKeys>;
    static constexpr int kEarly = Scores::size * Config::early_eighths / 8;

    DEVICE int first_query_of_warp(const Job& job) const {
      return job.first_query + 64 * warpgroup_ + 16 * warp_in_group();
    }

    DEVICE static KeyTile next_tile(const Mask<Config>& mask, int index) {
      const KeyTile tile = mask.next_key_tile(index);
      return Config::key_mask ? KeyTile{uniform(tile.index), any_lane(tile.partial)} : tile;
    }

    DEVICE void attend(const Job& job, Output& output, RowSoftmax& softmax) {
      const Mask<Config> mask(params_.mask, params_.sizes, job.batch, job.head);
      const int key_end = mask.key_end(job.first_query + kQueries);
      KeyTile tile = next_tile(mask, 0);
      if (tile.index * kKeys >= key_end) return;

      shared_.query_ring.wait_full(query_at_);
      ResidentRows<kElement, QueryTile, Config::query_in_registers> query(shared_.query[query_at_.stage()],
                                                                          64 * warpgroup_);
      if constexpr (Config::query_in_registers) release(shared_.query_ring, query_at_);

      Scores scores;
      Weights weights;
      float shrink[2];
      const auto start_scores = [&] {
        ptx::wgmma_fence();
        query.start_product(scores, shared_.key[key_at_.stage()]);
        ptx::wgmma_commit();
      };
      const auto start_values = [&] {
        shared_.value_ring.wait_full(value_at_);
        pin(output, weights);
        ptx::wgmma_fence();
        start_adding(output, weights, shared_.value[value_at_.stage()]);
        ptx::wgmma_commit();
      };
      const auto finish_values = [&] {
        ptx::wgmma_wait<0>();
        pin(output, weights);
        release(shared_.value_ring, value_at_);
      };
      const auto needs_mask = [&] {
        return tile.partial || mask.cuts(job.first_query + 64 * warpgroup_, (tile.index + 1) * kKeys);
      };
      const auto careful_step = [&] {
        if (needs_mask()) {
          mask.template apply<false>(scores, params_.scale, first_query_of_warp(job), tile.index * kKeys);
        } else {
#pragma unroll
          for (float& score : scores.x) score = __fmul_rn(score, params_.scale);  // rounded, as the mask hook's are
        }
        softmax.careful_step(scores, shrink);
      };

      // The first tile sets the reference.
      shared_.key_ring.wait_full(key_at_);
      start_scores();
      KeyTile next = next_tile(mask, tile.index + 1);
      ptx::wgmma_wait<0>();
      pin(scores);
      release(shared_.key_ring, key_at_);
      careful_step();
      weights.round_from(scores);

      // Each later tile's softmax runs beside the product of the tile before with its values.
#pragma unroll 1
      while (next.index * kKeys < key_end) {
        tile = next;
        shared_.key_ring.wait_full(key_at_);
        turns_.wait();
        start_scores();
        start_values();
        turns_.pass();
        next = next_tile(mask, tile.index + 1);
        ptx::wgmma_wait<1>();
        pin(scores);

        bool careful = needs_mask() || !softmax.settled();
        float sum[2] = {};
        if (!careful) softmax.template quick_part<0, kEarly>(scores, params_.scale, sum);
        pin(scores);
        finish_values();
        if (!ptx::opaque(careful)) {
          softmax.template quick_part<kEarly, Scores::size>(scores, params_.scale, sum);
          weights.round_from(scores);
          careful = !softmax.accept(sum);
          if (careful) query.warp_product(scores, shared_.key[key_at_.stage()]);
        }
        release(shared_.key_ring, key_at_);
        if (careful) {
          careful_step();
          output.scale_rows(shrink);
          weights.round_from(scores);
        }
      }
      if constexpr (!Config::query_in_registers) release(shared_.query_ring, query_at_);
      start_values();
      finish_values();
    }

    DEVICE void store(const Job& job, Output& output, const RowSoftmax& softmax) const {
      const Sizes& sizes = params_.sizes;
      const int first_query = first_query_of_warp(job);
      float normaliser[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto row = softmax.finish(half);
        const int query = first_query + thread_row() + 8 * half;
        const i64 at = i64(job.batch * sizes.heads + job.head) * sizes.queries + query;
        const bool writes = thread_column() == 0 && query < sizes.queries;
        if (writes && params_.lse != nullptr) params_.lse[at] = row.lse;
        if (writes && params_.lse_residual != nullptr) params_.lse_residual[at] = row.lse_residual;
        normaliser[half] = row.normaliser;
      }
      output.scale_rows(normaliser);
      store_fragment<kElement, Config::value_size, Config::aligned_output>(
          output, params_.output, {job.batch, job.head, first_query, sizes.queries});
    }

    template <int Stages>
    DEVICE static void release(Ring<Stages>& ring, Cursor<Stages>& at) {
      ring.release(at);
      at.advance();
    }

    const ForwardParams& params_;
    Shared& shared_;
    int warpgroup_;
    Turns<kWarpgroups, Config::turns> turns_;
    Cursor<kQueryStages> query_at_;
    Cursor<kKeyStages> key_at_;
    Cursor<kValueStages> value_at_;
  };

  DEVICE static void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      ptx::prefetch(params.query);
      ptx::prefetch(params.key);
      ptx::prefetch(params.value);
      shared.query_ring.init(1, 4 * kWarpgroups);
      shared.key_ring.init(1, 4 * kWarpgroups);
      shared.value_ring.init(1, 4 * kWarpgroups);
      ptx::fence_async();
    }
    __syncthreads();
    ptx::follow_previous_kernel();

    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<kLaunchRegisters, kLoadRegisters>();
      if (threadIdx.x == 0) load(params, shared);
    } else {
      ptx::set_registers<kLaunchRegisters, kComputeRegisters>();
      Worker(params, shared, warpgroup - 1).run();
    }
  }
};

extern "C" __global__ void __launch_bounds__(Forward<Config>::kThreads, 1)
    anyattn_hopper_forward(const __grid_constant__ ForwardParams params) {
  Forward<Config>::run(params);
}

}  // namespace anyattn::kernels::hopper
