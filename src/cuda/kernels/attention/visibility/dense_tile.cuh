// A warp's part of one tile of a dense mask, in each of the forms that the main kernels read. It has 16 rows, which are
// queries, or keys in the backward.
//
// `for_each<From, To>(f)` calls f(i, entry) for those elements of a fragment; both are multiples of 8. An entry is a
// MaskBit, or a float to add to the score. Only a `partial` tile may be read.
#pragma once

#include "attention/visibility/params.hpp"
#include "common/fragment.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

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

/// A score is visible if this bit of the word is set.
struct MaskBit {
  u32 word, bit;
};

/// A hidden score is replaced and not added to, so that a NaN in a hidden key goes nowhere.
DEVICE float masked_score(float product, float scale, MaskBit entry) {
  return ptx::select_by_bits(entry.word, entry.bit, __fmul_rn(product, scale), -infinity());
}
DEVICE float masked_score(float product, float scale, float bias) {
  return ptx::select(bias == -infinity(), -infinity(), __fmaf_rn(product, scale, bias));
}

/// masked_score * log2(e) + offset, in fewer instructions. A bias cannot tell a hidden NaN from a visible one: it
/// hides both if `HidesNan`, and else neither.
template <bool HidesNan>
DEVICE float masked_exponent(float product, float scale, float offset, MaskBit entry) {
  return ptx::select_by_bits(entry.word, entry.bit, fmaf(product, scale * kLog2e, offset), -infinity());
}
template <bool HidesNan>
DEVICE float masked_exponent(float product, float scale, float offset, float bias) {
  const float score = __fmaf_rn(product, scale, bias);
  return fmaf(HidesNan ? fmaxf(score, -infinity()) : score, kLog2e, offset);
}

struct NoDenseTile {
  static constexpr bool kQuick = true;  // whether reading it is cheap enough for the skip-rescale step
  static constexpr bool partial = false;

  template <int From, int To, class Visitor>
  DEVICE void for_each(const Visitor& /*f*/) const {}
};

/// Its loads start when it is made, so that a product can hide them.
template <int Columns>
struct BitTile {
  static constexpr bool kQuick = true;
  static constexpr int kWords = bit_words(Columns);
  bool partial;
  u32 words[kWords];

  /// `strip` counts the 16 rows of all bit tiles.
  DEVICE BitTile(bool is_partial, const u32* bit_tiles, i64 strip) : partial(is_partial) {
    const u32* own = bit_tiles + strip * (32 * kWords) + lane();
#pragma unroll
    for (int j = 0; j < kWords; ++j) words[j] = ptx::load_word_if(partial, own + 32 * j);
  }

  template <int From, int To, class Visitor>
  DEVICE void for_each(const Visitor& f) const {
#pragma unroll
    for (int i = From; i < To; ++i) f(i, MaskBit{words[i / 32], 1U << i % 32});
  }
};

/// `Tile` holds queries x keys in shared memory. Its `locate(row, byte, more_rows, more_bytes)` gives an address; the
/// last two are constants, multiples of 8 and of 32, and share no bit with the first two.
template <DType Element, bool Transposed, class Tile>
struct StagedBiases {
  static constexpr bool kQuick = true;
  bool partial;
  const Tile& tile;
  int first_row;

  template <int From, int To, class Visitor>
  DEVICE void for_each(const Visitor& f) const {
    static_assert(From % 8 == 0 && To % 8 == 0);
#pragma unroll
    for (int first = From; first < To; first += 8) {
      float biases[8];
      read(biases, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) f(first + i, biases[i]);
    }
  }

 private:
  DEVICE void read(float (&biases)[8], int first) const {
    if constexpr (Element == DType::float32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = first_row + thread_row();
        const int column = thread_column() + i % 2;
        const int down = 8 * half_of(i);
        const int across = (first + i) / 4 * 8;
        const u32 address = Transposed ? tile.locate(column, 4 * row, across, 4 * down)
                                       : tile.locate(row, 4 * column, down, 4 * across);
        biases[i] = *static_cast<const float*>(__cvta_shared_to_generic(address));
      }
    } else {
      u32 pairs[4];
      ptx::load_matrices<4, Transposed>(
          pairs, Transposed
                     ? tile.locate(lane() % 8 + lane() / 16 * 8, 2 * first_row + lane() / 8 % 2 * 16, 2 * first, 0)
                     : tile.locate(first_row + lane() % 16, lane() / 16 * 16, 0, 4 * first));
#pragma unroll
      for (int i = 0; i < 8; ++i) biases[i] = ptx::widen<Element>(pairs[i / 2], i % 2);
    }
  }
};

template <DType Element, bool Transposed, class Tile>
DEVICE StagedBiases<Element, Transposed, Tile> staged_biases(bool partial, const Tile& tile, int first_row) {
  return {partial, tile, first_row};
}

/// Reads the caller's mask an element at a time. That serves a mask whose other forms would be larger than it is, and
/// kernels with no shared memory to spare.
template <DType Element, bool Transposed>
struct MaskInPlace {
  static constexpr bool kQuick = false;
  bool partial;
  const Scoring& scoring;
  int batch, head, first_query, first_key;

  template <int From, int To, class Visitor>
  DEVICE void for_each(const Visitor& f) const {
    const View& mask = scoring.mask;
    const int query = first_query + (Transposed ? thread_column() : thread_row());
    const int key = first_key + (Transposed ? thread_row() : thread_column());
    const int queries_left = ptx::opaque(scoring.sizes.queries - query);
    const int keys_left = ptx::opaque(scoring.sizes.keys - key);
    const auto* start = row_of<Bits<Element>>(mask, batch, head, query) + key * mask.channel_stride;
#pragma unroll
    for (int first = From; first < To; first += 8) {
      Bits<Element> entries[8];
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        const int down = Transposed ? column_of(i) : 8 * half_of(i);
        const int across = Transposed ? 8 * half_of(i) : column_of(i);
        entries[i - first] = ptx::load_or(down < queries_left && across < keys_left,
                                          start + down * mask.token_stride + across * mask.channel_stride,
                                          Bits<Element>(Element == DType::boolean));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) f(first + i, bias_of<Element>(entries[i]));
    }
  }
};

}  // namespace anyattn::kernels
