// The vector type of AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/runtime/simd/tails.hpp"

namespace anyattn::cpu {

template <class Target>
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr int kWidest = 3;
  using V = Avx2;

  __m256 raw;

  static ANYATTN_INLINE V all(float value) { return {_mm256_set1_ps(value)}; }
  static ANYATTN_INLINE V load(const float* from) { return {_mm256_loadu_ps(from)}; }
  ANYATTN_INLINE void store(float* to) const { _mm256_storeu_ps(to, raw); }

  friend ANYATTN_INLINE V operator+(V a, V b) { return {_mm256_add_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator-(V a, V b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator*(V a, V b) { return {_mm256_mul_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator/(V a, V b) { return {_mm256_div_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V fma(V a, V b, V c) { return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)}; }
  friend ANYATTN_INLINE V max(V a, V b) { return {_mm256_max_ps(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V if_less(V a, V b, V yes, V no) {
    return {_mm256_blendv_ps(no.raw, yes.raw, _mm256_cmp_ps(a.raw, b.raw, _CMP_LT_OQ))};
  }
  friend ANYATTN_INLINE V if_equal(V a, V b, V yes, V no) {
    return {_mm256_blendv_ps(no.raw, yes.raw, _mm256_cmp_ps(a.raw, b.raw, _CMP_EQ_OQ))};
  }
  friend ANYATTN_INLINE V shifted_to_exponent(V a) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.raw), 23))};
  }

  static ANYATTN_INLINE void transpose(V (&rows)[kLanes]) {
    // Transpose each 4 x 4 quarter, then exchange the two quarters off the diagonal.
    __m256 quarters[kLanes];
    ANYATTN_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      const __m256 low01 = _mm256_unpacklo_ps(rows[i].raw, rows[i + 1].raw);
      const __m256 high01 = _mm256_unpackhi_ps(rows[i].raw, rows[i + 1].raw);
      const __m256 low23 = _mm256_unpacklo_ps(rows[i + 2].raw, rows[i + 3].raw);
      const __m256 high23 = _mm256_unpackhi_ps(rows[i + 2].raw, rows[i + 3].raw);
      quarters[i] = _mm256_shuffle_ps(low01, low23, 0x44);
      quarters[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
      quarters[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
      quarters[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    ANYATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows[i].raw = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
      rows[i + 4].raw = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
    }
  }

  template <class T>
  static ANYATTN_INLINE V read(const T* from, int count) {
    return count == kLanes ? load(from) : read_tail<V, kLanes>(from, count);
  }
  template <class T>
  ANYATTN_INLINE void write(T* to, int count) const {
    return count == kLanes ? store(to) : write_tail(*this, to, count);
  }

 private:
  static ANYATTN_INLINE __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static ANYATTN_INLINE V load(const Float16* from) { return {_mm256_cvtph_ps(load_halves(from))}; }
  static ANYATTN_INLINE V load(const BFloat16* from) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from)), 16))};
  }
  static ANYATTN_INLINE V load(const uint8_t* from) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))))};
  }

  ANYATTN_INLINE void store(Float16* to) const {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  ANYATTN_INLINE void store(BFloat16* to) const {
    // Round to the nearest even number. A NaN could carry into the sign, so it is replaced first.
    const V quiet_nan{_mm256_castsi256_ps(_mm256_set1_epi32(0x7fc00000))};
    const __m256i bits = _mm256_castps_si256(if_equal(*this, *this, *this, quiet_nan).raw);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i halves =
        _mm256_srli_epi32(_mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff))), 16);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
};

}  // namespace anyattn::cpu
