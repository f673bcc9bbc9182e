// The matrix product in AMX's tile registers.
#pragma once

#include "cpu/attention/kernels/multiply.hpp"
#include "cpu/runtime/simd/amx.hpp"

namespace anyattn::cpu {

/// One or two tiles down and across. Registers 0-3 hold the sums, 4-5 the left operand and 6-7 the right one.
template <class Tiles, bool Tall, bool Wide>
void multiply_tile_block(Matrix result, Matrix left, Matrix right, int words, bool accumulate) {
  constexpr int kSide = Tiles::kSide;
  const auto each_sum = [&](const auto& action) {
    action.template operator()<0>(at(result, 0, 0));
    if constexpr (Wide) action.template operator()<1>(at(result, 0, kSide));
    if constexpr (Tall) action.template operator()<2>(at(result, kSide, 0));
    if constexpr (Tall && Wide) action.template operator()<3>(at(result, kSide, kSide));
  };
  each_sum([&]<int Tile>(const float* from) {
    return accumulate ? Tiles::template load<Tile>(from, result.stride) : Tiles::template zero<Tile>();
  });
  // Tile registers are not renamed, so each is loaded as late as possible, while other products run.
  for (int word = 0; word < words; word += kSide) {
    Tiles::template load<4>(at(left, 0, word), left.stride);
    Tiles::template load<6>(at(right, word, 0), right.stride);
    Tiles::template multiply_add<0, 4, 6>();
    if constexpr (Wide) {
      Tiles::template load<7>(at(right, word, kSide), right.stride);
      Tiles::template multiply_add<1, 4, 7>();
    }
    if constexpr (Tall) {
      Tiles::template load<5>(at(left, kSide, word), left.stride);
      Tiles::template multiply_add<2, 5, 6>();
    }
    if constexpr (Tall && Wide) Tiles::template multiply_add<3, 5, 7>();
  }
  each_sum([&]<int Tile>(float* to) { Tiles::template store<Tile>(to, result.stride); });
}

template <class V>
ANYATTN_INLINE void copy_rows(Matrix from, int rows, int words, Matrix to) {
  for (int row = 0; row < rows; ++row) {
    for (int word = 0; word < words; word += V::kLanes) V::load(at(from, row, word)).store(at(to, row, word));
  }
}

template <class Format, class Tiles>
void multiply_tiles(Matrix result, Matrix left, Matrix right, int rows, int columns, int depth, bool accumulate,
                    Lookahead& lookahead) {
  using V = typename Format::V;
  constexpr int kSide = Tiles::kSide;
  static_assert(Format::kDepthStep == kSide && kPadding == kSide);
  constexpr decltype(&multiply_tile_block<Tiles, true, true>) kBlocks[2][2] = {
      {multiply_tile_block<Tiles, false, false>, multiply_tile_block<Tiles, false, true>},
      {multiply_tile_block<Tiles, true, false>, multiply_tile_block<Tiles, true, true>}};
  // The rows that fill the last tile may hold the sums of hidden keys, so they are put back.
  alignas(64) float kept_words[kSide * 2 * kSide];
  const Matrix kept{kept_words, int64_t{2} * kSide};
  for (int row = 0; row < rows; row += 2 * kSide) {
    const int kept_rows = accumulate && rows - row < 2 * kSide ? steps(rows, kSide) * kSide - rows : 0;
    for (int column = 0; column < columns; column += 2 * kSide) {
      const int width = lesser(columns - column, 2 * kSide);
      const Matrix beyond{at(result, rows, column), result.stride};
      advance(lookahead, V::kLanes);
      copy_rows<V>(beyond, kept_rows, width, kept);
      kBlocks[rows - row > kSide][width > kSide]({at(result, row, column), result.stride},
                                                 {at(left, row, 0), left.stride}, {at(right, 0, column), right.stride},
                                                 depth_words<Format>(depth), accumulate);
      copy_rows<V>(kept, kept_rows, width, beyond);
    }
  }
}

}  // namespace anyattn::cpu
