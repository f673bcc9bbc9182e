#include "cpu/attention/schedule.hpp"

namespace anyattn::cpu {
namespace {

// Beyond this, the backward trades copies of gradients for rounds.
constexpr int64_t kCopyBytes = int64_t{16} << 20;

/// The share of the threads' time that equal items fill.
double occupancy(int64_t items, int threads) {
  return items == 0 ? 1 : double(items) / double(round_up(items, threads));
}

/// The fewest parts to cut each of `items` into so that they keep the threads busy, or the best up to `limit`.
int64_t parts_to_fill(int64_t items, int threads, int64_t limit) {
  constexpr double kBusy = 0.9;
  int64_t best = 1;
  for (int64_t parts = 2; parts <= limit && occupancy(items * best, threads) < kBusy; ++parts) {
    if (occupancy(items * parts, threads) > occupancy(items * best, threads)) best = parts;
  }
  return best;
}

/// How many query tiles share a packed key tile: enough `queries` to hide the packing, more for the faster products of
/// pairs, and few enough to stay near a second-level cache. Each query keeps `channels` values.
int slots_for(const CpuTiling& tiling, int queries, int channels) {
  constexpr int kCacheWords = 1 << 18;
  constexpr int kFewestQueries = 128;
  if (tiling.key_tiles <= 1) return 1;
  // Under block lists, only a few of the slots meet each key tile.
  if (tiling.problem.visibility.blocks) return int(std::clamp<int64_t>(tiling.query_tiles, 1, CpuTiling::kMaxSlots));
  queries = std::clamp(kCacheWords / std::max(channels, 1), kFewestQueries, queries);
  const int64_t tiles = ceil_div(queries * tiling.kernels.values_per_word, tiling.tile_queries);
  return int(std::clamp<int64_t>(std::min(tiles, tiling.query_tiles), 1, CpuTiling::kDenseSlots));
}

}  // namespace

ForwardSchedule schedule_forward(const CpuTiling& tiling) {
  const int threads = tiling.threads;
  // Several items for each thread even out masks, and threads that the system interrupts.
  constexpr int kItemsPerThread = 4;
  const int slots = slots_for(tiling, 768, tiling.head_size + tiling.value_size);
  int64_t chunk = tiling.key_tiles > 1 ? slots : 4 * CpuTiling::kDenseSlots;
  if (threads > 1) {
    chunk = std::clamp<int64_t>(tiling.kv_groups * tiling.query_tiles / kItemsPerThread / threads, 1, chunk);
  }
  const int64_t chunks = ceil_div(tiling.query_tiles, chunk);
  const int64_t items = tiling.kv_groups * chunks;
  const bool few = items < int64_t{kItemsPerThread} * threads;
  return {slots, chunks, few ? parts_to_fill(items, threads, tiling.key_tiles / 2) : 1};
}

BackwardSchedule schedule_backward(const CpuTiling& tiling) {
  const int threads = tiling.threads;
  BackwardSchedule schedule{
      slots_for(tiling, 256, 3 * tiling.head_size + 2 * tiling.value_size), {.kv_groups = tiling.kv_groups}, {}};
  BackwardSplit rest;
  rest.kv_groups = tiling.kv_groups % threads;
  rest.first_kv_group = tiling.kv_groups - rest.kv_groups;
  rest.by_queries = tiling.query_tiles >= tiling.key_tiles;
  rest.items = parts_to_fill(rest.kv_groups, threads, std::max(tiling.query_tiles, tiling.key_tiles));
  if (rest.items == 1 || occupancy(tiling.kv_groups, threads) > 0.95) return schedule;

  const int64_t shorter_tiles = std::min(tiling.query_tiles, tiling.key_tiles);
  const int64_t tile_words = rest.by_queries ? tiling.tile_keys * (tiling.head_size + tiling.value_size)
                                             : tiling.tile_queries * tiling.head_size;
  const int64_t copy_bytes = std::max<int64_t>(1, rest.kv_groups * shorter_tiles * tile_words * int64_t{sizeof(float)});
  const int64_t rounds = ceil_div(rest.items, std::max<int64_t>(1, kCopyBytes / copy_bytes));
  rest.rounds = std::max<int64_t>(1, std::min(rounds, shorter_tiles));
  schedule.whole.kv_groups = rest.first_kv_group;
  schedule.rest = rest;
  return schedule;
}

}  // namespace anyattn::cpu
