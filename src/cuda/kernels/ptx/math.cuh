// Conversions and special functions.
#pragma once

#include "ptx/base.cuh"

namespace anyattn::kernels::ptx {

DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// In a chain of these, the compiler would lose track of the factors having only 32 bits.
struct WideProduct {
  DEVICE u64 operator()(u32 a, u32 b) const {
    u64 product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
  }
};

/// Emits nothing, but stops the compiler from folding a value into its uses or hoisting them out of a loop.
DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

/// Also emits nothing, and only stops the compiler from regrouping a sum. It may still share and hoist the result.
DEVICE u32 indivisible(u32 x) {
  asm("" : "+r"(x));
  return x;
}

template <class T>
DEVICE T* indivisible(T* address) {
  asm("" : "+l"(address));
  return address;
}

/// `condition ? a : b`, which the compiler cannot turn into predicated copies of the work that makes `b`.
DEVICE float select(bool condition, float a, float b) {
  float y;
  asm("{.reg .pred p; setp.ne.b32 p, %1, 0; selp.f32 %0, %2, %3, p;}" : "=f"(y) : "r"(int(condition)), "f"(a), "f"(b));
  return y;
}

/// `(word & bits) != 0 ? a : b`. Written so, the compiler would shift the word for each test.
DEVICE float select_by_bits(u32 word, u32 bits, float a, float b) {
  float y;
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.b32 p, t, 0; selp.f32 %0, %3, %4, p;}"
      : "=f"(y)
      : "r"(word), "r"(bits), "f"(a), "f"(b));
  return y;
}

/// The compiler would put a plain store behind a branch, and work out its address again there.
DEVICE void store_if(bool condition, void* address, const uint2& x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(int(condition)),
               "l"(address), "r"(x.x), "r"(x.y));
}

/// Rounds two floats to 16 bits each.
template <DType Element>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kArchitecture >= 80 && Element == DType::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kArchitecture >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (Element == DType::float16) {
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto nearest_even = [](float x) {
      const u32 bits = __float_as_uint(x);
      return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    pair = nearest_even(low) | nearest_even(high) << 16;
  }
  return pair;
}

/// a * b + c on pairs of 16 bits, rounded once. bfloat16 needs sm_80.
template <DType Element>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (Element == DType::bfloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

/// A pair with 0 in place of each negative number. NaN stays. Needs sm_80.
template <DType Element>
DEVICE u32 without_negatives(u32 pair) {
  if constexpr (Element == DType::bfloat16) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  } else {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  }
  return pair;
}

/// Saturates four integers to signed bytes.
DEVICE u32 pack_bytes(int first, int second, int third, int fourth) {
  u32 four;
  asm("{.reg .b32 h; cvt.pack.sat.s8.s32.b32 h, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, h;}"
      : "=r"(four)
      : "r"(first), "r"(second), "r"(third), "r"(fourth));
  return four;
}

/// Rounds four floats to E4M3, saturating. Needs sm_89.
DEVICE u32 pack_float8(float first, float second, float third, float fourth) {
  u32 four;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "mov.b32 %0, {l, h};}"
      : "=r"(four)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return four;
}

/// The low (0) or high (1) half of a pair.
template <DType Element>
DEVICE float widen(u32 pair, int half) {
  if constexpr (Element == DType::bfloat16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    float low, high;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(pair));
    return half == 0 ? low : high;
  }
}

}  // namespace anyattn::kernels::ptx
