// The product of bytes on Arm's dot-product extension, which multiplies signed bytes.
#pragma once

#include "cpu/runtime/simd/byte_quads.hpp"
#include "cpu/runtime/simd/neon.hpp"

namespace anyattn::cpu {

template <class Target>
struct NeonQuads : ByteQuads<Neon<Target>, int32x4_t, 0> {
  using V = Neon<Target>;

  static ANYATTN_INLINE V dot(V left, V right, V sum) {
    return {vreinterpretq_f32_s32(
        vdotq_s32(vreinterpretq_s32_f32(sum.raw), vreinterpretq_s8_f32(right.raw), vreinterpretq_s8_f32(left.raw)))};
  }
  /// With the intrinsic, GCC copies every sum at every step.
  static ANYATTN_INLINE V dot(float word, V right, V sum) {
    auto raw = sum.raw;
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(raw) : "w"(right.raw), "w"(word));
    return {raw};
  }
};

}  // namespace anyattn::cpu
