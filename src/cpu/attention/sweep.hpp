// The loop over pairs of tiles, which the forward and the backward share.
#pragma once

#include <array>

#include "cpu/attention/visibility.hpp"

namespace anyattn::cpu {

/// The tiles first, first + step, and so on.
struct TileRange {
  int64_t first, step, count;

  /// Every `parts`-th of `tiles`.
  static TileRange part(int64_t index, int64_t parts, int64_t tiles) {
    return {index, parts, ceil_div(tiles - index, parts)};
  }
  int64_t operator[](int64_t position) const { return first + position * step; }
};

/// Meets each of a KV group's `queries` with each of its `keys` that it sees. Up to `slots` query tiles are in progress
/// at once, so that they share the packing of each key tile. `Steps` does the work:
///   query_inputs()                                   the tensors that `begin` reads; some may be null
///   query_result()                                   the tensor that `end` writes, or null
///   begin(slot, queries)                             packs a query tile and clears its sums
///   pack(keys)
///   add(slot, queries, keys, visibility, lookahead)  computes a pair; `keys` are those last packed
///   end(slot, queries)                               stores a query tile's result
///   open(keys), close(keys)                          come before a key tile's first pair and after its last
template <class Steps>
void sweep(const CpuTiling& tiling, int64_t kv_group, TileRange queries, TileRange keys, int slots,
           const Steps& steps) {
  // With one key tile, as in cross-attention to a prompt, each query tile ends before the next begins. One slot, which
  // stays in the cache, then serves them all.
  const bool streaming = keys.count <= 1;
  const int64_t chunks = streaming ? 1 : std::max<int64_t>(1, ceil_div(queries.count, slots));
  const int64_t passes = std::max<int64_t>(keys.count, 1);
  std::array<Tile, CpuTiling::kMaxSlots> tiles{};
  Lookahead lookahead{};
  const auto expect = [&](const Tensor& tensor, const Tile& tile) {
    if (tensor.strides[3] != 1 || tensor.empty() || lookahead.count == Lookahead::kCapacity) return;
    const int64_t bytes = size_of(tensor.dtype);
    lookahead.spans[lookahead.count++] = {tensor.row(tile.batch, tile.head, tile.first), tensor.strides[2] * bytes,
                                          tile.count, int(tensor.shape[3] * bytes)};
  };

  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t first = chunk * queries.count / chunks;
    const int64_t last = (chunk + 1) * queries.count / chunks - 1;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const Tile key_tile = pass < keys.count ? tiling.key_tile(kv_group, keys[pass]) : Tile{};
      if (key_tile.count > 0 && chunk == 0) steps.open(key_tile);
      bool packed = false;
      for (int64_t position = first; position <= last; ++position) {
        const int slot = streaming ? 0 : int(position - first);
        Tile& query_tile = tiles[slot];
        if (pass == 0) {
          query_tile = tiling.query_tile(kv_group, queries[position]);
          steps.begin(slot, query_tile);
        }
        const TileVisibility visibility = find_visibility(tiling, query_tile, key_tile);
        if (visibility.keys > 0) {
          // Under block lists the last query tile seldom sees these keys, so the first that does fetches the next.
          const bool fetches_keys = tiling.block_map != nullptr ? !packed : position == last;
          if (!packed) steps.pack(key_tile);
          packed = true;
          lookahead.count = 0;
          if (fetches_keys && pass + 1 < keys.count) {
            const Tile next = tiling.key_tile(kv_group, keys[pass + 1]);
            expect(tiling.problem.value, next);
            expect(tiling.problem.key, next);
          } else if (position + 1 < queries.count && (pass == 0 || position == last)) {
            const Tile next = tiling.query_tile(kv_group, queries[position + 1]);
            for (const Tensor* tensor : steps.query_inputs()) {
              if (tensor != nullptr) expect(*tensor, next);
            }
          }
          if (pass + 1 == passes && steps.query_result() != nullptr) expect(*steps.query_result(), query_tile);
          steps.add(slot, query_tile, key_tile, visibility, lookahead);
        }
        if (pass + 1 == passes) steps.end(slot, query_tile);
      }
      if (key_tile.count > 0 && chunk + 1 == chunks) steps.close(key_tile);
    }
  }
}

}  // namespace anyattn::cpu
