// Which scores of a visited tile are hidden or biased.
#pragma once

#include "attention/visibility/score_transform.cuh"
#include "attention/visibility/tile_walk.cuh"

namespace anyattn::kernels {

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
  using Tiles::batch_, Tiles::head_, Tiles::kBounded, Tiles::kMasked, Tiles::line, Tiles::scoring_;

 public:
  using Tiles::Tiles, Tiles::keys_of, Tiles::queries_of;

  /// A hidden key's weight is 0, but 0 times a NaN or an overflow in its row of K or V would still spoil dQ. So the
  /// backward reads zeros for a key that `hides_key` from all queries.
  static constexpr bool kHidesKeys = Config::key_mask;
  DEVICE bool hides_key(int key) const { return kHidesKeys && key_bias()[key] == -infinity(); }

  /// Whether a key may be hidden from only some queries. Those that see a NaN have it in their lse, so the backward
  /// reads all keys `made_finite`.
  static constexpr bool kCleansKeys = Config::dense_mask || Config::packed;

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

  /// Turns a warp's products into masked scores. Its rows are queries and its columns keys, or the reverse if
  /// `Transposed`. A hidden score is replaced and not added to, so that a NaN in a hidden key goes nowhere.
  template <bool Transposed, int Columns>
  DEVICE void apply(Fragment<Columns>& x, const ScoreTransform<Config>& transform, int first_query,
                    int first_key) const {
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
        x[i] = ptx::select(hidden || (kMasked && bias == -infinity()), -infinity(),
                           __fmaf_rn(x[i], transform.multiplier(), bias));
      }
    }
  }
};

}  // namespace anyattn::kernels
