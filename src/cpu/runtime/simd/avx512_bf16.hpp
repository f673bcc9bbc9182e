// Operands of two bf16 values a word, on AVX-512 BF16. kernels/floats.hpp describes what a format provides.
#pragma once

#include "cpu/runtime/simd/avx512.hpp"

namespace anyattn::cpu {

template <class Target>
struct Bf16Pairs {
  using V = Avx512<Target>;
  static constexpr int kPerWord = 2;
  static constexpr int kDepthStep = 1;

  static ANYATTN_INLINE V dot(V a, V b, V sum) { return {_mm512_dpbf16_ps(sum.raw, __m512bh(a.raw), __m512bh(b.raw))}; }

  static ANYATTN_INLINE V read(const BFloat16* from, int count) {
    return {_mm512_castsi512_ps(_mm512_maskz_loadu_epi16(__mmask32((uint64_t{1} << count) - 1), from))};
  }

  static ANYATTN_INLINE V join_along(const V (&values)[2]) {
    return {__m512(_mm512_cvtne2ps_pbh(values[1].raw, values[0].raw))};
  }

  static ANYATTN_INLINE V join_across(const V (&values)[2]) {
    alignas(64) static constexpr uint16_t kInterleave[32] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                             21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                             11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i halves = _mm512_castps_si512(join_along(values).raw);
    return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_loadu_si512(kInterleave), halves))};
  }
};

}  // namespace anyattn::cpu
