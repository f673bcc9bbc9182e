// A vector type for any processor. GCC and Clang turn its arithmetic into its baseline vector instructions.
#pragma once

#include <cstring>

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

#if defined(__GNUC__)
using FourFloats = float __attribute__((vector_size(16)));
#else
using FourFloats = float[4];
#endif

template <class Target>
struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 12;  // of 16: a product without FMA needs temporaries
  static constexpr int kWidest = 2;
  using V = Portable;

  FourFloats lane;

  static ANYATTN_INLINE V all(float value) {
    return each([&](int) { return value; });
  }
  static ANYATTN_INLINE V load(const float* from) {
    V vector;
    std::memcpy(&vector.lane, from, sizeof vector.lane);
    return vector;
  }
  ANYATTN_INLINE void store(float* to) const { std::memcpy(to, &lane, sizeof lane); }

  friend ANYATTN_INLINE V operator+(V a, V b) {
    return lanewise([](auto x, auto y) { return x + y; }, a, b);
  }
  friend ANYATTN_INLINE V operator-(V a, V b) {
    return lanewise([](auto x, auto y) { return x - y; }, a, b);
  }
  friend ANYATTN_INLINE V operator*(V a, V b) {
    return lanewise([](auto x, auto y) { return x * y; }, a, b);
  }
  friend ANYATTN_INLINE V operator/(V a, V b) {
    return lanewise([](auto x, auto y) { return x / y; }, a, b);
  }
  friend ANYATTN_INLINE V fma(V a, V b, V c) { return a * b + c; }
  friend ANYATTN_INLINE V max(V a, V b) { return if_less(b, a, a, b); }
  friend ANYATTN_INLINE V if_less(V a, V b, V yes, V no) {
    return lanewise([](auto x, auto y, auto u, auto v) { return x < y ? u : v; }, a, b, yes, no);
  }
  friend ANYATTN_INLINE V if_equal(V a, V b, V yes, V no) {
    return lanewise([](auto x, auto y, auto u, auto v) { return x == y ? u : v; }, a, b, yes, no);
  }
  friend ANYATTN_INLINE V shifted_to_exponent(V a) {
    return each([&](int i) { return from_bits(bits_of(a.lane[i]) << 23); });
  }

  static ANYATTN_INLINE void transpose(V (&rows)[kLanes]) {
    const V copy[kLanes] = {rows[0], rows[1], rows[2], rows[3]};
    for (int row = 0; row < kLanes; ++row) rows[row] = each([&](int i) { return copy[i].lane[row]; });
  }

  template <class T>
  static V read(const T* from, int count) {
    return each([&](int i) { return i < count ? widen(from[i]) : 0.0F; });
  }
  template <class T>
  void write(T* to, int count) const {
    for (int i = 0; i < count; ++i) narrow(lane[i], to[i]);
  }

 private:
  template <class Function>
  static ANYATTN_INLINE V each(const Function& function) {
    return V{{function(0), function(1), function(2), function(3)}};
  }
  template <class Function, class... Vectors>
  static ANYATTN_INLINE V lanewise(const Function& function, Vectors... vectors) {
#if defined(__GNUC__)
    return {function(vectors.lane...)};
#else
    return each([&](int i) { return function(vectors.lane[i]...); });
#endif
  }

  static uint32_t bits_of(float value) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
  }
  static float from_bits(uint32_t bits) {
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
  /// bits / 2^shift, rounded to the nearest even number.
  static uint32_t shift_rounding(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
  }

  static constexpr uint32_t kHalfRebias = (127 - 15) << 23;
  static constexpr uint32_t kInfinityBits = 0x7f800000;

  static float widen(float value) { return value; }
  static float widen(uint8_t value) { return value; }
  static float widen(BFloat16 value) { return from_bits(uint32_t(value) << 16); }
  static float widen(Float16 value) {
    const uint32_t magnitude = uint32_t(value) & 0x7fff;
    uint32_t bits = (magnitude << 13) + kHalfRebias;
    if (magnitude >= 0x7c00) bits |= kInfinityBits;
    if (magnitude < 0x0400) bits = bits_of(float(magnitude) * 0x1p-24F);
    return from_bits(bits | (uint32_t(value) & 0x8000) << 16);
  }

  static void narrow(float value, float& to) { to = value; }
  static void narrow(float value, BFloat16& to) {
    const uint32_t bits = bits_of(value);
    to = BFloat16((bits & 0x7fffffff) > kInfinityBits ? 0x7fc0 : shift_rounding(bits, 16));
  }
  static void narrow(float value, Float16& to) {
    const uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t bits = shift_rounding(magnitude - kHalfRebias, 13);
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are.
    if (magnitude < bits_of(0x1p-14F)) bits = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
    if (magnitude >= bits_of(0x1p16F)) bits = magnitude > kInfinityBits ? 0x7e00 : 0x7c00;
    to = Float16(bits | (bits_of(value) >> 16 & 0x8000));
  }
};

}  // namespace anyattn::cpu
