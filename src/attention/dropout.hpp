// Which weights dropout keeps. All fused back ends share this definition; NVRTC reads it too, so it includes nothing.
//
// One Philox4x32-7 draw decides eight weights, with 16 bits each: those of queries q and q + 8 with keys k, k + 1, k +
// 8 and k + 9, where bit 3 of q and bits 0 and 3 of k are clear. A thread of a tensor core product holds all eight.
// With packed sequences, q and k are positions in the packed tensors.
//
// Seven rounds are the fewest that pass BigCrush (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
#pragma once

namespace anyattn {

struct Dropout {
  unsigned threshold;  // a weight is kept if its 16 bits are at least this
  float factor;        // for the weights that are kept

  /// The share that is dropped is the multiple of 2^-16 below 1 that is nearest to p.
  static Dropout with_probability(double p) {
    const unsigned nearest = (unsigned(p * 131072) + 1) / 2;
    return p < 1 ? Dropout{nearest < 65535 ? nearest : 65535, float(1 / (1 - p))} : Dropout{0, 0.f};
  }

  /// word[i + 2 * j] belongs to query q + 8 i: its low half to key k + 8 j, and its high half to the key after that.
  struct Draw {
    unsigned word[4];
  };

  struct WideProduct {
    unsigned long long operator()(unsigned a, unsigned b) const { return 1ULL * a * b; }
  };

  /// `matrix` is batch * heads + head. It takes the words that the first round multiplies, so a loop does that once.
  template <class Product = WideProduct>
  static Draw draw(unsigned long long seed, unsigned long long matrix, unsigned query, unsigned key) {
    Draw x{{unsigned(matrix), key, unsigned(matrix >> 32), query}};
    auto low_key = unsigned(seed);
    auto high_key = unsigned(seed >> 32);
    for (int round = 0; round < 7; ++round, low_key += 0x9E3779B9U, high_key += 0xBB67AE85U) {
      const unsigned long long first = Product()(0xD2511F53U, x.word[0]);
      const unsigned long long second = Product()(0xCD9E8D57U, x.word[2]);
      x = {{unsigned(second >> 32) ^ x.word[1] ^ low_key, unsigned(second),
            unsigned(first >> 32) ^ x.word[3] ^ high_key, unsigned(first)}};
    }
    return x;
  }
};

}  // namespace anyattn
