// Operands of four bytes a word, on AVX-512 VNNI or AVX-VNNI. The vector's lanes hold the integers' bits.
#pragma once

#include "cpu/simd/common.hpp"

namespace anyattn::cpu {

/// `Integers` is the compiler's vector of int32_t that is as wide as `Vector`.
template <class Vector, class Integers>
struct ByteQuads {
  using V = Vector;

  /// Adds the products of each lane's bytes to `sum`. With the intrinsic, GCC copies every sum at every step.
  static ANYATTN_INLINE V dot(V signed_bytes, V unsigned_bytes, V sum) {
    auto raw = sum.raw;
    if constexpr (V::kLanes == 16) {
      asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
    } else {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(unsigned_bytes.raw), "x"(signed_bytes.raw));
    }
    return {raw};
  }

  /// Words from the lowest bytes of four vectors.
  static ANYATTN_INLINE V join(const V (&values)[4]) {
    const auto byte = [&](int i) { return (Integers(values[i].raw) & 0xff) << 8 * i; };
    return from_bits(byte(0) | byte(1) | byte(2) | byte(3));
  }

  static ANYATTN_INLINE V unsigned_byte(V words, int i) { return from_bits(Integers(words.raw) >> 8 * i & 0xff); }

  static ANYATTN_INLINE V all(int32_t word) { return from_bits(Integers{} + word); }
  static ANYATTN_INLINE V negated(V integers) { return from_bits(-Integers(integers.raw)); }
  static ANYATTN_INLINE V to_floats(V integers) {
    return {__builtin_convertvector(Integers(integers.raw), decltype(V::raw))};
  }

 private:
  static ANYATTN_INLINE V from_bits(Integers bits) { return {decltype(V::raw)(bits)}; }
};

}  // namespace anyattn::cpu
