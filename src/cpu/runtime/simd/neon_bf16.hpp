// Operands of two bf16 values a word, on Arm's BF16 extension. kernels/floats.hpp describes what a format provides.
// It uses assembly because Clang 14 crashes on the intrinsics, and GCC spends an instruction on spreading a word.
#pragma once

#include "cpu/runtime/simd/neon.hpp"

namespace anyattn::cpu {

template <class Target>
struct NeonPairs {
  using V = Neon<Target>;
  static constexpr int kPerWord = 2;
  static constexpr int kDepthStep = 1;

  static ANYATTN_INLINE V dot(V a, V b, V sum) {
    auto raw = sum.raw;
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(raw) : "w"(b.raw), "w"(a.raw));
    return {raw};
  }
  static ANYATTN_INLINE V dot(float word, V b, V sum) {
    auto raw = sum.raw;
    asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(raw) : "w"(b.raw), "w"(word));
    return {raw};
  }

  static ANYATTN_INLINE V read(const BFloat16* from, int count) {
    constexpr int kWhole = kPerWord * V::kLanes;
    if (count != kWhole) return read_tail<NeonPairs, kWhole>(from, count);
    V words;
    std::memcpy(&words.raw, from, sizeof words.raw);
    return words;
  }

  static ANYATTN_INLINE V join_along(const V (&values)[2]) {
    uint16x8_t halves = rounded(values[0]);
    asm("bfcvtn2 %0.8h, %1.4s" : "+w"(halves) : "w"(values[1].raw));
    return {vreinterpretq_f32_u16(halves)};
  }

  static ANYATTN_INLINE V join_across(const V (&values)[2]) {
    return {vreinterpretq_f32_u16(vzip1q_u16(rounded(values[0]), rounded(values[1])))};
  }

 private:
  /// In the lower half.
  static ANYATTN_INLINE uint16x8_t rounded(V values) {
    uint16x8_t halves;
    asm("bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(values.raw));
    return halves;
  }
};

}  // namespace anyattn::cpu
