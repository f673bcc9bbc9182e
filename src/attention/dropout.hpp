// Which weights dropout keeps. All fused back ends share this definition; NVRTC reads it too, so it includes nothing.
//
// One Philox4x32-10 draw decides four weights: those of queries q and q + 8 with keys k and k + 8, where bit 3 of q and
// k is clear. A thread of a tensor core product holds all four, whether its rows are queries or keys. With packed
// sequences, q and k are positions in the packed tensors.
#pragma once

namespace anyattn {

struct Dropout {
  unsigned threshold;  // a weight is kept if its random word is at least this
  float factor;        // for the weights that are kept

  static Dropout with_probability(double p) {
    return p < 1 ? Dropout{unsigned(p * 4294967296.0), float(1 / (1 - p))} : Dropout{0, 0.f};
  }

  /// word[2 * i + j] belongs to query q + 8 i and key k + 8 j.
  struct Draw {
    unsigned word[4];
  };

  /// `matrix` is batch * heads + head.
  static Draw draw(unsigned long long seed, unsigned long long matrix, unsigned query, unsigned key) {
    Draw x{{key, query, unsigned(matrix), unsigned(matrix >> 32)}};
    auto low_key = unsigned(seed);
    auto high_key = unsigned(seed >> 32);
    for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9U, high_key += 0xBB67AE85U) {
      const unsigned long long first = 0xD2511F53ULL * x.word[0];
      const unsigned long long second = 0xCD9E8D57ULL * x.word[2];
      x = {{unsigned(second >> 32) ^ x.word[1] ^ low_key, unsigned(second),
            unsigned(first >> 32) ^ x.word[3] ^ high_key, unsigned(first)}};
    }
    return x;
  }
};

}  // namespace anyattn
