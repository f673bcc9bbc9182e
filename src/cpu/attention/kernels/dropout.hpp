// The factors that dropout gives a tile's weights. attention/dropout.hpp defines them, and a target's file may not call
// it.
#pragma once

#include <cstring>

#include "cpu/attention/kernels/floats.hpp"

namespace anyattn::cpu {

/// Philox4x32-7 for the first eight of each sixteen queries. The compiler vectorises the outer loop.
static ANYATTN_INLINE void draw_words(const Draws& draws, uint32_t key, int count, uint32_t (&words)[4][kMaxTile]) {
  constexpr int kRounds = 7;
  for (int i = 0; i < count; ++i) {
    auto a = uint32_t(draws.matrix);
    uint32_t b = key;
    auto c = uint32_t(draws.matrix >> 32);
    uint32_t d = draws.first_query + uint32_t(i + (i & ~7));
    ANYATTN_UNROLL
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * a;
      const uint64_t second = uint64_t{0xCD9E8D57} * c;
      a = uint32_t(second >> 32) ^ b ^ (uint32_t(draws.seed) + round * 0x9E3779B9U);
      b = uint32_t(second);
      c = uint32_t(first >> 32) ^ d ^ (uint32_t(draws.seed >> 32) + round * 0xBB67AE85U);
      d = uint32_t(first);
    }
    words[0][i] = a;
    words[1][i] = b;
    words[2][i] = c;
    words[3][i] = d;
  }
}

template <class V>
void draw_dropout(const Draws draws, int keys, int lanes, Matrix factors) {
  constexpr int kHalf = kDrawSide / 2;
  const int squares = steps(lanes, kDrawSide);
  uint32_t words[4][kMaxTile];
  for (int key = 0; key < keys; key += 2) {
    if ((key & kHalf) != 0) continue;
    draw_words(draws, draws.first_key + key, squares * kHalf, words);
    for (int part = 0; part < 8; ++part) {
      const int word = part / 2;
      float kept[kMaxTile];
      for (int i = 0; i < squares * kHalf; ++i)
        kept[i] = (words[word][i] >> part % 2 * 16 & 0xffff) >= draws.threshold ? draws.factor : 0.0F;
      float* row = at(factors, key + part % 2 + word / 2 * kHalf, word % 2 * kHalf);
      for (int i = 0; i < squares; ++i) std::memcpy(row + i * kDrawSide, kept + i * kHalf, kHalf * sizeof(float));
    }
  }
}

}  // namespace anyattn::cpu
