// The mask hook: which tiles a kernel visits, and what happens to one score. Kernels know masks, the band, packed
// sequences, softcap and dropout only through it. Config gives what `specialise` in plan.cpp defines.
#pragma once

#include "common/fragment.cuh"

namespace anyattn::kernels {

template <DType Element>
DEVICE float value_of(Bits<Element> element) {
  if constexpr (Element == DType::float32) {
    return element;
  } else {
    return ptx::widen<Element>(element, 0);
  }
}

/// What a mask's element adds to a score.
template <DType Element>
DEVICE float bias_of(Bits<Element> element) {
  if constexpr (Element == DType::boolean) {
    return element != 0 ? 0.f : -infinity();
  } else {
    return value_of<Element>(element);
  }
}

/// Reads the caller's mask.
template <DType Element>
DEVICE float bias_in(const View& mask, int batch, int head, int query, int key) {
  return bias_of<Element>(row_of<Bits<Element>>(mask, batch, head, query)[key * mask.channel_stride]);
}

/// A tile to visit, and whether the mask's elements hide or bias any of its scores.
struct Visit {
  int tile;
  bool partial;
};

/// The tiles that a job visits along one axis: those at the positions from `first` up to `end`.
template <class Config, bool Mapped>
struct Walk {
  int first, end;
  const int* entries;  // null for a dense mask that has no map

  DEVICE Visit operator[](int position) const {
    if (!Mapped || (Config::dense_mask && entries == nullptr)) return {position, Mapped};
    const int entry = entries[position];
    return {entry >> 1, (entry & 1) != 0};
  }
};

/// The mask of one batch and head.
template <class Config>
class Mask {
  static constexpr bool kMasked = Config::key_mask || Config::dense_mask;
  static constexpr bool kBounded = Config::banded || Config::packed;

 public:
  /// Whether the scores of a tile that nothing hides are just its scaled products, and its weights their exponentials.
  /// float32 keeps to the other path for its slightly smaller error.
  static constexpr bool kQuick = !Config::softcap && !Config::dropout && Config::element != DType::float32;

  DEVICE Mask(const Scoring& scoring, int batch, int head) : scoring_(scoring), batch_(batch), head_(head) {}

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

  /// The query tiles that see a tile of keys, as far as a key mask is not concerned.
  DEVICE Walk<Config, Config::dense_mask> query_walk(int first_key) const {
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

  /// What a key mask adds to each key's scores; -inf if the key is hidden.
  DEVICE const float* key_bias() const {
    return scoring_.key_bias + i64(line(0)) * scoring_.map.tiles * Config::tile_keys;
  }

  DEVICE float bias_at(int query, int key) const {
    return bias_in<Config::mask_element>(scoring_.mask, batch_, head_, query, key);
  }

  /// The first half of the softcap. `apply` and `scale` do the rest.
  template <int Columns>
  DEVICE void squash(Fragment<Columns>& x) const {
    if constexpr (Config::softcap) {
      const float factor = scoring_.scale / scoring_.softcap;
#pragma unroll
      for (int i = 0; i < Fragment<Columns>::size; ++i) x[i] = tanhf(x[i] * factor);
    }
  }

  /// Turns a warp's products into masked scores. Its rows are queries and its columns keys, or the reverse if
  /// `Transposed`. A hidden score is replaced and not added to, so that a NaN in a hidden key goes nowhere.
  template <bool Transposed, int Columns>
  DEVICE void apply(Fragment<Columns>& x, int first_query, int first_key) const {
    using Element = Bits<Config::mask_element>;
    const int query = first_query + (Transposed ? thread_column() : thread_row());
    const int key = first_key + (Transposed ? thread_row() : thread_column());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = (Transposed ? key : query) + 8 * half;
      const int column = Transposed ? query : key;
      const Span seen = Transposed ? queries_of(row) : keys_of(row);
      const bool outside =
          Transposed ? row >= scoring_.sizes.keys : Config::dense_mask && row >= scoring_.sizes.queries;
      // Each element compares these with constants, which takes no registers.
      const int first = ptx::opaque(seen.first - column);
      const int end = ptx::opaque(outside ? 0 : seen.end - column);
      const View& dense = scoring_.mask;
      const i64 step = Transposed ? dense.token_stride : dense.channel_stride;
      const Element* elements = row_of<Element>(dense, batch_, head_, Transposed ? query : row) +
                                (Transposed ? row : key) * dense.channel_stride;
#pragma unroll
      for (int j = 0; j < Columns / 4; ++j) {
        const int i = j / 2 * 4 + 2 * half + j % 2;
        bool hidden = kBounded && column_of(i) < first;
        // Where the end is only that of the tensor, a key mask has it too, and a query past it has no weight anyway.
        if (kBounded || Config::dense_mask || !(Transposed || Config::key_mask)) hidden |= column_of(i) >= end;
        if (Transposed && !kBounded && !kMasked) hidden |= outside;
        float bias = 0;
        if constexpr (Config::key_mask) bias = (key_bias() + key)[Transposed ? 8 * half : column_of(i)];
        if (Config::dense_mask && !hidden) bias = bias_of<Config::mask_element>(elements[column_of(i) * step]);
        x[i] =
            ptx::select(hidden || (kMasked && bias == -infinity()), -infinity(), __fmaf_rn(x[i], multiplier(), bias));
      }
    }
  }

  /// The same, rounded in the same way, for a tile that nothing hides or biases.
  template <int Columns>
  DEVICE void scale(Fragment<Columns>& x) const {
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) x[i] = __fmul_rn(x[i], multiplier());
  }

  /// Calls `drop(i)` for each element of a warp's fragment that dropout removes. Both starts are multiples of 16.
  template <bool Transposed, int Columns, class Drop>
  DEVICE void for_dropped(int first_query, int first_key, const Drop& drop) const {
    if constexpr (Config::dropout) {
      const u64 seed = *scoring_.dropout_seed;
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) {
        const int i = j / 2 * 8 + j % 2;  // shares its draw with the elements 8 rows and 8 columns further on
        const int column = thread_column() + column_of(i);
        const auto draw = Dropout::draw(seed, batch_ * scoring_.sizes.heads + head_,
                                        first_query + (Transposed ? column : thread_row()),
                                        first_key + (Transposed ? thread_row() : column));
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int down = Transposed ? word % 2 : word / 2;
          const int across = Transposed ? word / 2 : word % 2;
          if (draw.word[word] < scoring_.dropout.threshold) drop(i + 2 * down + 4 * across);
        }
      }
    }
  }

  /// What the weights that dropout keeps are multiplied by.
  DEVICE static float kept_factor(const Scoring& scoring) { return Config::dropout ? scoring.dropout.factor : 1.f; }

 private:
  DEVICE float multiplier() const { return Config::softcap ? scoring_.softcap : scoring_.scale; }

  DEVICE int line(int index) const {
    return batch_ * scoring_.map.batch_stride + head_ * scoring_.map.head_stride + index;
  }

  template <bool Mapped, int TileSize>
  DEVICE Walk<Config, Mapped> walk(const Span& tokens, int line_index) const {
    const bool none = kBounded && tokens.first >= tokens.end;
    const int first = none ? 0 : int(u32(tokens.first) / TileSize);
    const int end = none ? 0 : int(u32(tokens.end + TileSize - 1) / TileSize);
    const TileMap& map = scoring_.map;
    if (!Mapped || (Config::dense_mask && map.lines == nullptr)) return {first, end, nullptr};
    const int* counts = map.lines + i64(line(line_index)) * (2 * map.tiles + 1);
    return {counts[first], counts[end], counts + map.tiles + 1};
  }

  const Scoring& scoring_;
  int batch_, head_;
};

}  // namespace anyattn::kernels
