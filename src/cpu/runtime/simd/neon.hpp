// The vector type of NEON on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "cpu/runtime/simd/tails.hpp"

namespace anyattn::cpu {

template <class Target>
struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  static constexpr int kWidest = 4;  // a cache line of each row
  using V = Neon;

  float32x4_t raw;

  static ANYATTN_INLINE V all(float value) { return {vdupq_n_f32(value)}; }
  static ANYATTN_INLINE V load(const float* from) { return {vld1q_f32(from)}; }
  ANYATTN_INLINE void store(float* to) const { vst1q_f32(to, raw); }

  friend ANYATTN_INLINE V operator+(V a, V b) { return {vaddq_f32(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator-(V a, V b) { return {vsubq_f32(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator*(V a, V b) { return {vmulq_f32(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V operator/(V a, V b) { return {vdivq_f32(a.raw, b.raw)}; }
  friend ANYATTN_INLINE V fma(V a, V b, V c) { return {vfmaq_f32(c.raw, a.raw, b.raw)}; }
  // Of NEON's own two, one always keeps a NaN and the other always drops it.
  friend ANYATTN_INLINE V max(V a, V b) { return if_less(b, a, a, b); }
  friend ANYATTN_INLINE V if_less(V a, V b, V yes, V no) {
    return {vbslq_f32(vcltq_f32(a.raw, b.raw), yes.raw, no.raw)};
  }
  friend ANYATTN_INLINE V if_equal(V a, V b, V yes, V no) {
    return {vbslq_f32(vceqq_f32(a.raw, b.raw), yes.raw, no.raw)};
  }
  friend ANYATTN_INLINE V shifted_to_exponent(V a) {
    return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.raw), 23))};
  }

  static ANYATTN_INLINE void transpose(V (&rows)[kLanes]) {
    // Two rounds of interleaving rows that lie two apart.
    const float32x4_t low02 = vzip1q_f32(rows[0].raw, rows[2].raw);
    const float32x4_t high02 = vzip2q_f32(rows[0].raw, rows[2].raw);
    const float32x4_t low13 = vzip1q_f32(rows[1].raw, rows[3].raw);
    const float32x4_t high13 = vzip2q_f32(rows[1].raw, rows[3].raw);
    rows[0].raw = vzip1q_f32(low02, low13);
    rows[1].raw = vzip2q_f32(low02, low13);
    rows[2].raw = vzip1q_f32(high02, high13);
    rows[3].raw = vzip2q_f32(high02, high13);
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
  static ANYATTN_INLINE uint16x4_t load_halves(const void* from) {
    uint16x4_t halves;
    std::memcpy(&halves, from, sizeof halves);
    return halves;
  }
  static ANYATTN_INLINE void store_halves(void* to, uint16x4_t halves) { std::memcpy(to, &halves, sizeof halves); }

  static ANYATTN_INLINE V load(const Float16* from) { return {vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)))}; }
  static ANYATTN_INLINE V load(const BFloat16* from) {
    return {vreinterpretq_f32_u32(vshll_n_u16(load_halves(from), 16))};
  }
  static ANYATTN_INLINE V load(const uint8_t* from) {
    uint32_t bytes = 0;
    std::memcpy(&bytes, from, sizeof bytes);
    return {vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(bytes))))))};
  }

  ANYATTN_INLINE void store(Float16* to) const { store_halves(to, vreinterpret_u16_f16(vcvt_f16_f32(raw))); }
  ANYATTN_INLINE void store(BFloat16* to) const {
    // Round to the nearest even number. A NaN could carry into the sign, so it is replaced first.
    const uint32x4_t bits = vbslq_u32(vceqq_f32(raw, raw), vreinterpretq_u32_f32(raw), vdupq_n_u32(0x7fc00000));
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    store_halves(to, vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff))));
  }
};

}  // namespace anyattn::cpu
