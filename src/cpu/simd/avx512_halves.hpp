// Operands for fp16 inputs where only bf16 products are fast. kernels/floats.hpp describes what a format provides.
#pragma once

#include "cpu/simd/avx512.hpp"

namespace anyattn::cpu {

/// A word is one number, as two bf16 values that add up to its leading 16 bits or more. That holds any fp16 number
/// exactly.
template <class Target>
struct Bf16Halves {
  using V = Avx512<Target>;
  static constexpr int kPerWord = 1;

  template <class T>
  static ANYATTN_INLINE V read(const T* from, int count) {
    return split(V::read(from, count));
  }
  static ANYATTN_INLINE V join_along(const V (&values)[1]) { return split(values[0]); }
  static ANYATTN_INLINE V join_across(const V (&values)[1]) { return split(values[0]); }

  /// A product of pairs has two of the four terms in (a + b) (c + d). With one factor swapped it has the others.
  static ANYATTN_INLINE V swapped(V words) {
    return {_mm512_castsi512_ps(_mm512_rol_epi32(_mm512_castps_si512(words.raw), 16))};
  }

 private:
  static ANYATTN_INLINE V split(V values) {
    const __m512i bits = _mm512_castps_si512(values.raw);
    const V high{_mm512_castsi512_ps(_mm512_and_si512(bits, _mm512_set1_epi32(-0x10000)))};
    // A low half of 0 would turn the other factor's infinity into NaN. One that is too small to count keeps it.
    const V low = if_equal(values, high, high * V::all(0x1p-40F), values - high);
    const __m512i upper_bytes = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return {_mm512_castsi512_ps(
        _mm512_mask_shuffle_epi8(bits, 0x3333333333333333, _mm512_castps_si512(low.raw), upper_bytes))};
  }
};

}  // namespace anyattn::cpu
