// The vector type of AVX-512 (F, BW, DQ and VL).
#pragma once

#include <immintrin.h>

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

template <class Target>
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr int kWidest = 5;  // head sizes 72, 80 and 160 take one or two such blocks
  using V = Avx512;

  __m512 raw;

  static ANYATTN_INLINE V all(float value) { return {_mm512_set1_ps(value)}; }
  static ANYATTN_INLINE V load(const float* from) { return {_mm512_loadu_ps(from)}; }
  ANYATTN_INLINE void store(float* to) const { _mm512_storeu_ps(to, raw); }

  friend ANYATTN_INLINE V operator+(V a, V b) { return {_mm512_add_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator-(V a, V b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator*(V a, V b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator/(V a, V b) { return {_mm512_div_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V fma(V a, V b, V c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
  friend ANYATTN_INLINE V max(V a, V b) { return {_mm512_max_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V if_less(V a, V b, V yes, V no) {
    return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_LT_OQ), no.raw, yes.raw)};
  }
  friend ANYATTN_INLINE V if_equal(V a, V b, V yes, V no) {
    return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_EQ_OQ), no.raw, yes.raw)};
  }
  friend ANYATTN_INLINE V shifted_to_exponent(V a) {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.raw), 23))};
  }

  static ANYATTN_INLINE void transpose(V (&rows)[kLanes]) {
    // Transpose each 4 x 4 square, then the 4 x 4 arrangement of the squares.
    __m512 squares[kLanes];
    ANYATTN_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      const __m512 low01 = _mm512_unpacklo_ps(rows[i].raw, rows[i + 1].raw);
      const __m512 high01 = _mm512_unpackhi_ps(rows[i].raw, rows[i + 1].raw);
      const __m512 low23 = _mm512_unpacklo_ps(rows[i + 2].raw, rows[i + 3].raw);
      const __m512 high23 = _mm512_unpackhi_ps(rows[i + 2].raw, rows[i + 3].raw);
      squares[i] = _mm512_shuffle_ps(low01, low23, 0x44);
      squares[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
      squares[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
      squares[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
    }
    ANYATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const __m512 even01 = _mm512_shuffle_f32x4(squares[i], squares[i + 4], 0x88);
      const __m512 odd01 = _mm512_shuffle_f32x4(squares[i], squares[i + 4], 0xdd);
      const __m512 even23 = _mm512_shuffle_f32x4(squares[i + 8], squares[i + 12], 0x88);
      const __m512 odd23 = _mm512_shuffle_f32x4(squares[i + 8], squares[i + 12], 0xdd);
      rows[i].raw = _mm512_shuffle_f32x4(even01, even23, 0x88);
      rows[i + 4].raw = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
      rows[i + 8].raw = _mm512_shuffle_f32x4(even01, even23, 0xdd);
      rows[i + 12].raw = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
    }
  }

  static ANYATTN_INLINE V read(const float* from, int count) { return {_mm512_maskz_loadu_ps(first(count), from)}; }
  static ANYATTN_INLINE V read(const Float16* from, int count) {
    return {_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first(count), from))};
  }
  static ANYATTN_INLINE V read(const BFloat16* from, int count) {
    const __m512i widened = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from));
    return {_mm512_castsi512_ps(_mm512_slli_epi32(widened, 16))};
  }
  static ANYATTN_INLINE V read(const uint8_t* from, int count) {
    return {_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first(count), from)))};
  }

  ANYATTN_INLINE void write(float* to, int count) const { _mm512_mask_storeu_ps(to, first(count), raw); }
  ANYATTN_INLINE void write(Float16* to, int count) const {
    _mm256_mask_storeu_epi16(to, first(count), _mm512_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  ANYATTN_INLINE void write(BFloat16* to, int count) const {
    // Round to the nearest even number. A NaN could carry into the sign, so it is replaced first.
    const V quiet_nan{_mm512_castsi512_ps(_mm512_set1_epi32(0x7fc00000))};
    const __m512i bits = _mm512_castps_si512(if_equal(*this, *this, *this, quiet_nan).raw);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    _mm256_mask_storeu_epi16(to, first(count), _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16)));
  }

 private:
  static ANYATTN_INLINE __mmask16 first(int count) { return __mmask16((1U << count) - 1); }
};

}  // namespace anyattn::cpu
