// The matrix product in AMX's tile registers.
#pragma once

#include "cpu/kernels/multiply.hpp"
#include "cpu/simd/amx.hpp"

namespace anyattn::cpu {

/// Whether a product takes a second pass, with the halves of the left operand's words swapped.
template <class Format>
constexpr bool kSwaps = requires(typename Format::V words) {
  Format::swapped(words);
};

/// The most words of an operand's row that are copied to the stack at once.
constexpr int kTileStretch = 128;

/// One or two tiles down and across. Registers 0-3 hold the sums, 4-5 the left operand and 6-7 the right one.
template <class Format, class Tiles, bool Tall, bool Wide>
void multiply_tile_block(Matrix result, Matrix left, Matrix swapped, Matrix right, int words, bool accumulate) {
  constexpr int kSide = Tiles::kSide;
  const auto each_sum = [&](const auto& action) {
    action.template operator()<0>(at(result, 0, 0));
    if constexpr (Wide) action.template operator()<1>(at(result, 0, kSide));
    if constexpr (Tall) action.template operator()<2>(at(result, kSide, 0));
    if constexpr (Tall && Wide) action.template operator()<3>(at(result, kSide, kSide));
  };
  // Tile registers are not renamed, so each is loaded as late as possible, while other products run.
  const auto add = [&]<bool LoadsRight>(Matrix factor, int word) {
    Tiles::template load<4>(at(factor, 0, word), factor.stride);
    if constexpr (LoadsRight) Tiles::template load<6>(at(right, word, 0), right.stride);
    Tiles::template multiply_add<0, 4, 6>();
    if constexpr (Wide && LoadsRight) Tiles::template load<7>(at(right, word, kSide), right.stride);
    if constexpr (Wide) Tiles::template multiply_add<1, 4, 7>();
    if constexpr (Tall) {
      Tiles::template load<5>(at(factor, kSide, word), factor.stride);
      Tiles::template multiply_add<2, 5, 6>();
    }
    if constexpr (Tall && Wide) Tiles::template multiply_add<3, 5, 7>();
  };
  each_sum([&]<int Tile>(const float* from) {
    return accumulate ? Tiles::template load<Tile>(from, result.stride) : Tiles::template zero<Tile>();
  });
  for (int word = 0; word < words; word += kSide) {
    add.template operator()<true>(left, word);
    if constexpr (kSwaps<Format>) add.template operator()<false>(swapped, word);
  }
  each_sum([&]<int Tile>(float* to) { Tiles::template store<Tile>(to, result.stride); });
}

template <class V, class Change>
ANYATTN_INLINE void copy_rows(Matrix from, int rows, int words, Matrix to, const Change& change) {
  for (int row = 0; row < rows; ++row) {
    for (int word = 0; word < words; word += V::kLanes) change(V::load(at(from, row, word))).store(at(to, row, word));
  }
}

/// Up to two tiles down.
template <class Format, class Tiles>
void multiply_tile_strip(Matrix result, Matrix left, Matrix right, int rows, int columns, int words, bool accumulate,
                         Lookahead& lookahead) {
  using V = typename Format::V;
  constexpr int kSide = Tiles::kSide;
  constexpr decltype(&multiply_tile_block<Format, Tiles, true, true>) kBlocks[2][2] = {
      {multiply_tile_block<Format, Tiles, false, false>, multiply_tile_block<Format, Tiles, false, true>},
      {multiply_tile_block<Format, Tiles, true, false>, multiply_tile_block<Format, Tiles, true, true>}};
  const int whole_rows = steps(rows, kSide) * kSide;
  alignas(64) float swapped_words[kSwaps<Format> ? 2 * kSide * (kTileStretch | kSide) : 1];
  const Matrix swapped{swapped_words, words | kSide};
  if constexpr (kSwaps<Format>) copy_rows<V>(left, whole_rows, words, swapped, [](V x) { return Format::swapped(x); });

  // The rows that fill the last tile may hold the sums of hidden keys, so they are put back.
  alignas(64) float kept_words[kSide * 2 * kSide];
  const Matrix kept{kept_words, 2 * kSide};
  const int kept_rows = accumulate ? whole_rows - rows : 0;
  const auto same = [](V x) { return x; };
  for (int column = 0; column < columns; column += 2 * kSide) {
    const int width = lesser(columns - column, 2 * kSide);
    const Matrix beyond{at(result, rows, column), result.stride};
    advance(lookahead, V::kLanes);
    copy_rows<V>(beyond, kept_rows, width, kept, same);
    kBlocks[rows > kSide][width > kSide]({at(result, 0, column), result.stride}, left, swapped,
                                         {at(right, 0, column), right.stride}, words, accumulate);
    copy_rows<V>(kept, kept_rows, width, beyond, same);
  }
}

template <class Format, class Tiles>
void multiply_tiles(Matrix result, Matrix left, Matrix right, int rows, int columns, int depth, bool accumulate,
                    Lookahead& lookahead) {
  constexpr int kSide = Tiles::kSide;
  static_assert(Format::kDepthStep == kSide && kPadding == kSide);
  constexpr int kStretch = kSwaps<Format> ? kTileStretch : kMaxHeadSize;
  const int words = depth_words<Format>(depth);
  for (int word = 0; word == 0 || word < words; word += kStretch) {
    for (int row = 0; row < rows; row += 2 * kSide) {
      multiply_tile_strip<Format, Tiles>({at(result, row, 0), result.stride}, {at(left, row, word), left.stride},
                                         {at(right, word, 0), right.stride}, lesser(rows - row, 2 * kSide), columns,
                                         lesser(kStretch, words - word), accumulate || word > 0, lookahead);
    }
  }
}

/// Takes the diagonal of a product, as nothing else sums in the tiles' order.
template <class Format, class Tiles>
void column_dots_in_tiles(float* result, Matrix a, Matrix b, int columns, int depth) {
  using V = typename Format::V;
  constexpr int kSide = Tiles::kSide;
  static_assert(V::kLanes == kSide);
  alignas(64) float left[kSide * kTileStretch];
  alignas(64) float sums[kSide][kSide];
  Lookahead none{};
  const int words = depth_words<Format>(depth);
  for (int column = 0; column < columns; column += kSide) {
    for (int first = 0; first == 0 || first < words; first += kTileStretch) {
      const int count = lesser(kTileStretch, words - first);
      for (int word = 0; word < count; word += kSide) {
        V square[kSide];
        for (int i = 0; i < kSide; ++i) square[i] = V::load(at(a, first + word + i, column));
        V::transpose(square);
        for (int i = 0; i < kSide; ++i) square[i].store(at({left, count}, i, word));
      }
      multiply_tiles<Format, Tiles>({sums[0], kSide}, {left, count}, {at(b, first, column), b.stride}, kSide, kSide,
                                    count * Format::kPerWord, first > 0, none);
    }
    for (int i = 0; i < kSide; ++i) result[column + i] = sums[i][i];
  }
}

}  // namespace anyattn::cpu
