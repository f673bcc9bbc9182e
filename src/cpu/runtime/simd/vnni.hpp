// The product of bytes on AVX-512 VNNI or AVX-VNNI, which multiply signed bytes by unsigned ones.
#pragma once

#include "cpu/runtime/simd/byte_quads.hpp"

namespace anyattn::cpu {

template <class V, class Integers>
struct VnniQuads : ByteQuads<V, Integers, 128> {
  /// With the intrinsic, GCC copies every sum at every step.
  static ANYATTN_INLINE V dot(V left, V right, V sum) {
    auto raw = sum.raw;
    if constexpr (V::kLanes == 16) {
      asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(right.raw), "v"(left.raw));
    } else {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(right.raw), "x"(left.raw));
    }
    return {raw};
  }
};

}  // namespace anyattn::cpu
