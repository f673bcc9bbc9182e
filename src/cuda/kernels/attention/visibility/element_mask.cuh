// Which scores of a visited tile are hidden or biased.
#pragma once

#include "attention/visibility/block_tile.cuh"
#include "attention/visibility/score_transform.cuh"
#include "attention/visibility/tile_walk.cuh"

namespace anyattn::kernels {

/// A factor for every result: NaN if the offsets of packed sequences are bad, else 1.
template <bool MayBePacked = true>
DEVICE float offsets_factor(const Scoring& scoring) {
  const int* bad = scoring.packing.bad_offsets;
  return MayBePacked && bad != nullptr && *bad != 0 ? not_a_number() : 1.f;
}

/// For one batch and head.
template <class Config>
class ElementMask : public TileWalk<Config> {
  using Tiles = TileWalk<Config>;
  using Tiles::batch_, Tiles::head_, Tiles::kBounded, Tiles::line, Tiles::scoring_;

 public:
  using Tiles::Tiles, Tiles::keys_of, Tiles::queries_of;

  /// A hidden key's weight is 0, but 0 times a NaN or an overflow in its row of K or V would still spoil dQ. So the
  /// backward reads zeros for a key that `hides_key` from all queries.
  static constexpr bool kHidesKeys = Config::key_mask;
  DEVICE bool hides_key(int key) const { return kHidesKeys && key_bias()[key] == -infinity(); }

  /// Whether a key may be hidden from only some queries. Those that see a NaN have it in their lse, so the backward
  /// reads all keys `made_finite`.
  static constexpr bool kCleansKeys = (Config::dense_mask && !Config::whole_blocks) || Config::packed;

  /// Whether a hidden pair's P and dS must be 0 even if its query or its value holds a NaN.
  static constexpr bool kIsolates = Config::packed;

  /// Whether a query's sequence has a value that copy_finite.cuh replaced.
  DEVICE bool meets_bad_value(int query) const {
    if constexpr (!Config::packed) return false;
    const Sizes& sizes = scoring_.sizes;
    const i64 sequence = scoring_.sequence_of[min(query, sizes.queries - 1)];
    return scoring_.packing.bad_values[(sequence * sizes.heads + head_) / sizes.gqa_group] != 0;
  }

  /// What a key mask adds to each key's scores; -inf if the key is hidden.
  DEVICE const float* key_bias() const {
    return scoring_.key_bias + i64(line(0)) * scoring_.map.tiles * Config::tile_keys;
  }

  DEVICE float bias_at(int query, int key) const {
    return bias_in<Config::mask_element>(scoring_.mask, batch_, head_, query, key);
  }

  /// A warp's part of a dense mask, from the row `row` on of a tile that the work tile at `first_token` visits.
  /// `staged` points to the tile's biases in shared memory, or is Nothing. The whole warp must call it.
  template <class Staged>
  DEVICE auto dense_tile(int first_token, const Visit& visit, int row, const Staged& staged) const {
    constexpr bool kTransposed = Config::backward;
    constexpr int kRows = kTransposed ? Config::tile_keys : Config::tile_queries;
    constexpr int kColumns = kTransposed ? Config::tile_queries : Config::tile_keys;
    if constexpr (!Config::dense_mask || Config::whole_blocks) {
      return NoDenseTile{};
    } else if constexpr (Config::block_mask) {
      const int own = first_token + row;
      const int other = visit.tile * kColumns;
      return BlockTile<kColumns, kTransposed>(any_lane(visit.partial), scoring_, batch_, head_,
                                              kTransposed ? other : own, kTransposed ? own : other);
    } else if constexpr (Config::bit_tiles) {
      const u32 tile = u32(line(int(u32(first_token) / kRows))) * scoring_.map.tiles + visit.tile;
      return BitTile<kColumns>(any_lane(visit.partial), scoring_.bit_tiles, i64(tile) * (kRows / 16) + u32(row) / 16);
    } else if constexpr (Config::bias_stages > 0) {
      return staged_biases<Config::mask_element, kTransposed>(any_lane(visit.partial), *staged, row);
    } else {
      const int own = first_token + row;
      const int other = visit.tile * kColumns;
      return MaskInPlace<Config::mask_element, kTransposed>{
          any_lane(visit.partial), scoring_, batch_, head_, kTransposed ? other : own, kTransposed ? own : other};
    }
  }

  /// Turns a warp's products into masked scores. Its rows are queries and its columns keys, or the reverse if
  /// `Transposed`. Unless `masked`, only `dense` hides or biases any.
  template <bool Transposed, int Columns, class Dense>
  DEVICE void apply(Fragment<Columns>& x, const ScoreTransform<Config>& transform, const Dense& dense, bool masked,
                    int first_query, int first_key) const {
    if (dense.partial) {
      dense.template for_each<0, Fragment<Columns>::size>(
          [&](int i, auto entry) { x[i] = masked_score(x[i], transform.multiplier(), entry); });
    } else if (Config::dense_mask) {
      transform.scale(x);
    }
    if (masked) {
      hide<Transposed>(x, transform, first_query, first_key);
    } else if (!Config::dense_mask) {
      transform.scale(x);
    }
  }

 private:
  /// By position and by a key mask. Under a dense mask it takes scores, and else products.
  template <bool Transposed, int Columns>
  DEVICE void hide(Fragment<Columns>& x, const ScoreTransform<Config>& transform, int first_query,
                   int first_key) const {
    const int query = first_query + (Transposed ? thread_column() : thread_row());
    const int key = first_key + (Transposed ? thread_row() : thread_column());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = (Transposed ? key : query) + 8 * half;
      const int column = Transposed ? query : key;
      const Span seen = Transposed ? queries_of(row) : keys_of(row);
      const bool outside = Transposed && row >= scoring_.sizes.keys;
      // Each element compares these with constants, which takes no registers.
      const int first = ptx::opaque(seen.first - column);
      const int end = ptx::opaque(outside ? 0 : seen.end - column);
#pragma unroll
      for (int j = 0; j < Columns / 4; ++j) {
        const int i = j / 2 * 4 + 2 * half + j % 2;
        bool hidden = kBounded && column_of(i) < first;
        // Where the end is only that of the tensor, a key mask has it too, and a query past it has no weight anyway.
        if (kBounded || !(Transposed || Config::key_mask)) hidden |= column_of(i) >= end;
        if (Transposed && !kBounded && !Config::key_mask) hidden |= outside;
        float bias = 0;
        if constexpr (Config::key_mask) bias = (key_bias() + key)[Transposed ? 8 * half : column_of(i)];
        x[i] = ptx::select(hidden || (Config::key_mask && bias == -infinity()), -infinity(),
                           Config::dense_mask ? x[i] : __fmaf_rn(x[i], transform.multiplier(), bias));
      }
    }
  }
};

}  // namespace anyattn::kernels
