// Asynchronous matrix products of a warpgroup: d (64 x N) = a (64 x 16) b (16 x N), plus d if `add` is set.
#pragma once

#include "ptx/base.cuh"
#include "wgmma_operands.cuh"  // generated: ANYATTN_FOR_EACH_WGMMA_WIDTH

namespace anyattn::kernels::ptx {

/// Says where an operand lies in shared memory.
struct Descriptor {
  u32 low, high;

  /// `group_stride`: bytes between groups of 8 rows. `chunk_stride`: bytes between chunks of one swizzle width, read
  /// only for a transposed operand. Outside a cluster, `address` has no bits above the 18 that a descriptor holds.
  DEVICE static Descriptor make(u32 address, u32 swizzle_bytes, u32 group_stride, u32 chunk_stride) {
    const u32 mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
    return {(address >> 4) + (chunk_stride >> 4 << 16), group_stride >> 4 | mode << 30};
  }
  DEVICE Descriptor operator+(u32 bytes) const { return {low + (bytes >> 4), high}; }
  DEVICE u64 bits() const { return u64(high) << 32 | low; }
};

/// Comes before the first product that reads or writes registers which other instructions have touched.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Waits until all but the last `Pending` committed groups are done.
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Emits nothing, but stops the compiler from moving work on a register across a fence or a wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

/// An operand in shared memory has the summed axis along its rows' elements, or, if transposed, across its rows.
/// 8-bit ones cannot be transposed. With int8, `d` holds the bits of integers, and N is a multiple of 16.
template <int N>
struct Wgmma;

// clang-format off
#define ANYATTN_FLOAT_SUM(i) "+f"(d[i])
#define ANYATTN_INTEGER_SUM(i) "+r"(reinterpret_cast<int*>(d)[i])

#define ANYATTN_WGMMA(n, types, add, operands) \
  "{.reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n types operands ";}"

#define ANYATTN_WGMMA_SHARED(n, types, sums, i0, i1, i2, options, ...)                  \
  asm volatile(ANYATTN_WGMMA(n, types, i2, " {" sums "}, " i0 ", " i1 ", add" options)  \
               : __VA_ARGS__ : "l"(a.bits()), "l"(b.bits()), "r"(int(add)), "n"(TransposeA), "n"(TransposeB))

#define ANYATTN_WGMMA_REGISTERS(n, types, sums, i0, i1, i2, i3, i4, i5, options, ...)                            \
  asm volatile(ANYATTN_WGMMA(n, types, i5, " {" sums "}, {" i0 ", " i1 ", " i2 ", " i3 "}, " i4 ", add" options) \
              : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int(add)), "n"(TransposeB))

#define ANYATTN_DEFINE_WGMMA(n, sums, i0, i1, i2, i3, i4, i5, i6, EACH)                                                \
  template <>                                                                                                          \
  struct Wgmma<n> {                                                                                                    \
    template <DType Element, int TransposeA, int TransposeB>                                                           \
    DEVICE static void from_shared(float* d, Descriptor a, Descriptor b, bool add) {                                   \
      if constexpr (Element == DType::int8)                                                                            \
        ANYATTN_WGMMA_SHARED(n, "k32.s32.s8.s8", sums, i0, i1, i2, "", EACH(ANYATTN_INTEGER_SUM));                     \
      else if constexpr (Element == DType::bfloat16)                                                                   \
        ANYATTN_WGMMA_SHARED(n, "k16.f32.bf16.bf16", sums, i0, i1, i2, ", 1, 1, " i3 ", " i4, EACH(ANYATTN_FLOAT_SUM));\
      else                                                                                                             \
        ANYATTN_WGMMA_SHARED(n, "k16.f32.f16.f16", sums, i0, i1, i2, ", 1, 1, " i3 ", " i4, EACH(ANYATTN_FLOAT_SUM));  \
    }                                                                                                                  \
    template <int TransposeA = 0, int TransposeB = 0>                                                                  \
    DEVICE static void set_to_e5m2_product(float* d, Descriptor a, Descriptor b) {                                     \
      constexpr bool add = false;                                                                                      \
      ANYATTN_WGMMA_SHARED(n, "k32.f32.e5m2.e5m2", sums, i0, i1, i2, ", 1, 1", EACH(ANYATTN_INTEGER_SUM));             \
    }                                                                                                                  \
    template <DType Element, int TransposeB>                                                                           \
    DEVICE static void from_registers(float* d, const u32* a, Descriptor b, bool add) {                                \
      if constexpr (Element == DType::int8)                                                                            \
        ANYATTN_WGMMA_REGISTERS(n, "k32.s32.s8.s8", sums, i0, i1, i2, i3, i4, i5, "", EACH(ANYATTN_INTEGER_SUM));      \
      else if constexpr (Element == DType::float8)                                                                     \
        ANYATTN_WGMMA_REGISTERS(n, "k32.f32.e4m3.e4m3", sums, i0, i1, i2, i3, i4, i5, ", 1, 1",                        \
                                EACH(ANYATTN_FLOAT_SUM));                                                              \
      else if constexpr (Element == DType::bfloat16)                                                                   \
        ANYATTN_WGMMA_REGISTERS(n, "k16.f32.bf16.bf16", sums, i0, i1, i2, i3, i4, i5, ", 1, 1, " i6,                   \
                                EACH(ANYATTN_FLOAT_SUM));                                                              \
      else                                                                                                             \
        ANYATTN_WGMMA_REGISTERS(n, "k16.f32.f16.f16", sums, i0, i1, i2, i3, i4, i5, ", 1, 1, " i6,                     \
                                EACH(ANYATTN_FLOAT_SUM));                                                              \
    }                                                                                                                  \
  };
// clang-format on

ANYATTN_FOR_EACH_WGMMA_WIDTH(ANYATTN_DEFINE_WGMMA)

#undef ANYATTN_DEFINE_WGMMA
#undef ANYATTN_WGMMA_REGISTERS
#undef ANYATTN_WGMMA_SHARED
#undef ANYATTN_WGMMA
#undef ANYATTN_INTEGER_SUM
#undef ANYATTN_FLOAT_SUM

}  // namespace anyattn::kernels::ptx
