// Which tiles a kernel visits under the band, packed sequences and a mask's TileMap, and which of them need masking.
#pragma once

#include "attention/visibility/params.hpp"
#include "ptx/base.cuh"

namespace anyattn::kernels {

/// A tile to visit, and whether the mask's elements hide or bias any of its scores.
struct Visit {
  int tile;
  bool partial;
};

/// The tiles that a work tile visits along one axis: those at the positions from `first` up to `end`.
template <class Config, bool Mapped>
struct Walk {
  int first, end;
  const int* entries;  // null for a dense mask that has no map

  DEVICE Visit operator[](int position) const {
    if (!Mapped || (Config::dense_mask && !Config::block_mask && entries == nullptr)) return {position, Mapped};
    const int entry = entries[position];
    return {entry >> 1, (entry & 1) != 0};
  }
};

/// A warp writes one line of a TileMap. `entry_of(tile)` gives a tile's entry or kHiddenTile, and may read the place of
/// that tile's count.
template <class EntryOf>
DEVICE void write_line(int* counts, int tiles, const EntryOf& entry_of) {
  int before = 0;
  for (int tile = lane(); tile - lane() <= tiles; tile += 32) {
    const int entry = tile < tiles ? entry_of(tile) : kHiddenTile;
    const u32 visible = __ballot_sync(kAllLanes, entry != kHiddenTile);
    const int count = before + __popc(visible & ((1U << lane()) - 1));
    if (tile <= tiles) counts[tile] = count;
    if (entry != kHiddenTile) counts[tiles + 1 + count] = entry;
    before += __popc(visible);
  }
}

/// For one batch and head.
template <class Config>
class TileWalk {
 protected:
  static constexpr bool kMasked = Config::key_mask || Config::dense_mask;
  static constexpr bool kBounded = Config::banded || Config::packed;

 public:
  DEVICE TileWalk(const Scoring& scoring, int batch, int head) : scoring_(scoring), batch_(batch), head_(head) {}

  /// What position alone lets a token see. Neither end ever falls from one token to the next.
  DEVICE Span keys_of(int query) const {
    const Sizes& sizes = scoring_.sizes;
    if constexpr (Config::packed) return scoring_.keys_of_query[min(query, sizes.queries - 1)];
    if constexpr (Config::banded) return {max(query - scoring_.left, 0), min(query + scoring_.right + 1, sizes.keys)};
    return {0, sizes.keys};
  }
  DEVICE Span queries_of(int key) const {
    const Sizes& sizes = scoring_.sizes;
    if constexpr (Config::packed) return scoring_.queries_of_key[min(key, sizes.keys - 1)];
    if constexpr (Config::banded) return {max(key - scoring_.right, 0), min(key + scoring_.left + 1, sizes.queries)};
    return {0, sizes.queries};
  }

  /// The key tiles that a tile of queries sees.
  DEVICE Walk<Config, kMasked> key_walk(int first_query) const {
    const int last_query = min(first_query + Config::tile_queries, scoring_.sizes.queries) - 1;
    const Span keys{keys_of(first_query).first, keys_of(last_query).end};
    return walk<kMasked, Config::tile_keys>(keys, Config::dense_mask ? first_query / Config::tile_queries : 0);
  }

  using QueryWalk = Walk<Config, Config::dense_mask>;

  /// The query tiles that see a tile of keys, as far as a key mask is not concerned.
  DEVICE QueryWalk query_walk(int first_key) const {
    const int last_key = min(first_key + Config::tile_keys, scoring_.sizes.keys) - 1;
    const Span queries{queries_of(first_key).first, queries_of(last_key).end};
    return walk<Config::dense_mask, Config::tile_queries>(queries, first_key / Config::tile_keys);
  }

  struct KeyTile {
    bool hidden, partial;
  };

  /// What a key mask and the end of the keys do to a tile.
  DEVICE KeyTile key_tile(int first_key) const {
    if constexpr (Config::key_mask) {
      const auto tiles = walk<true, Config::tile_keys>({first_key, first_key + 1}, 0);
      const bool hidden = tiles.first == tiles.end;
      return {hidden, hidden || tiles[tiles.first].partial};
    }
    return {false, first_key + Config::tile_keys > scoring_.sizes.keys};
  }

  static constexpr bool kSkipsKeyTiles = Config::key_mask;

  /// The last tile before this one that a key mask leaves visible; -1 if there is none.
  DEVICE int key_tile_before(int first_key) const {
    const auto tiles = walk<Config::key_mask, Config::tile_keys>({0, first_key}, 0);
    return tiles.first == tiles.end ? -1 : tiles[tiles.end - 1].tile;
  }

  /// The keys that position lets all of 16 queries see.
  DEVICE Span common_keys(int first_query) const { return {keys_of(first_query + 15).first, keys_of(first_query).end}; }

  /// Whether position hides a key of a tile from a query of another.
  DEVICE bool cuts(int first_query, int first_key) const {
    if constexpr (!kBounded) return false;
    return first_query < queries_of(first_key + Config::tile_keys - 1).first ||
           first_query + Config::tile_queries > queries_of(first_key).end;
  }

  /// Whether a tile of keys needs masking for queries that all see `common`, its part of a dense mask aside.
  DEVICE static bool needs_mask(const Visit& visit, const Span& common) {
    if constexpr (Config::key_mask && !kBounded) return visit.partial;
    if constexpr (Config::bit_tiles && !kBounded) return false;  // its bits hide what lies past the last key
    const int first_key = visit.tile * Config::tile_keys;
    return (Config::key_mask && visit.partial) || first_key < common.first ||
           first_key + Config::tile_keys > common.end;
  }

 protected:
  DEVICE int line(int index) const {
    return batch_ * scoring_.map.batch_stride + head_ * scoring_.map.head_stride + index;
  }

  template <bool Mapped, int TileSize>
  DEVICE Walk<Config, Mapped> walk(const Span& tokens, int line_index) const {
    const bool none = kBounded && tokens.first >= tokens.end;
    const int first = none ? 0 : int(u32(tokens.first) / TileSize);
    const int end = none ? 0 : int(u32(tokens.end + TileSize - 1) / TileSize);
    const TileMap& map = scoring_.map;
    if (!Mapped || (Config::dense_mask && !Config::block_mask && map.lines == nullptr)) return {first, end, nullptr};
    const int* counts = map.lines + i64(line(line_index)) * (2 * map.tiles + 1);
    return {counts[first], counts[end], counts + map.tiles + 1};
  }

  const Scoring& scoring_;
  int batch_, head_;
};

}  // namespace anyattn::kernels
