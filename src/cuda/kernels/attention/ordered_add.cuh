// Deterministic mode where a head has many key tiles: they add to each tile of the queries' sums in order.
//
// Each work tile keeps a counter that says down to which query it and all earlier work tiles have added, and waits on
// that of the work tile before. Work tiles are drawn in order, so the one waited for is always running. Going from the
// last query to the first, a work tile under a band or among packed sequences starts with queries that no earlier work
// tile has, and need not wait there.
#pragma once

#include "attention/backward_work.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// For one thread. A work tile has `Config::order_counters` of these, for parts of its sums that are added
/// independently.
template <class Config>
class OrderedAdd {
 public:
  static constexpr bool kActive = Config::ordered;

  DEVICE OrderedAdd(const BackwardWork<Config>& work, int part, const BackwardParams& params) {
    if constexpr (kActive) {
      const ElementMask<Config> mask = work.mask(params);
      const int tile = work.first_key / Config::tile_keys;
      const int before = mask.key_tile_before(work.first_key);
      const i64 work_tile = i64(work.matrix(params)) * params.schedule.key_tiles + tile;
      counter_ = params.buffers.counters + 1 + work_tile * Config::order_counters + part;
      if constexpr (TileWalk<Config>::kSkipsKeyTiles) tiles_back_ = tile - before;
      const bool waits = before >= 0 && !mask.key_tile(work.first_key).hidden;
      free_from_ = waits ? mask.queries_of((before + 1) * Config::tile_keys - 1).end : 0;
    }
  }

  /// Starts the read that `wait` would need, so that other work can hide its latency. It needs no fence, as only
  /// additions depend on it, and no cache holds those.
  DEVICE void look_ahead(int query) {
    if (kActive && query < free_from_)
      free_from_ = kAll - ptx::load_relaxed(counter_ - tiles_back_ * Config::order_counters);
  }

  /// Before adding to the tile that starts at `query`.
  DEVICE void wait(int query) {
    while (kActive && query < free_from_) look_ahead(query);
  }

  /// Once those additions are complete.
  DEVICE void pass(int query) const {
    if constexpr (kActive) ptx::raise_release(counter_, kAll - query);
  }

  /// The same as a message, for another thread to `deliver`. It is never 0.
  DEVICE u64 message(int query, const BackwardParams& params) const {
    return u64(counter_ - params.buffers.counters) << 32 | u32(kAll - query);
  }
  DEVICE static void deliver(u64 message, const BackwardParams& params) {
    ptx::raise_release(params.buffers.counters + (message >> 32), int(message));
  }

  /// Once all of the work tile's additions are complete.
  DEVICE void finish() {
    wait(0);
    pass(0);
  }

 private:
  static constexpr int kAll = 1 << 30;  // counters start at 0, which stands for a query past the last
  int* counter_ = nullptr;
  int tiles_back_ = 1;  // to the work tile before, past those that a key mask hides
  int free_from_ = 0;   // earlier work tiles have no more to add to the queries from here on
};

}  // namespace anyattn::kernels
