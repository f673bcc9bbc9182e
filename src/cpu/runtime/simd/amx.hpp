// AMX's eight tile registers, each set up as 16 rows of 16 words. These are asm statements because GCC's intrinsics
// take no template argument as a register's number, and do not tell the compiler which memory they touch.
#pragma once

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

template <class Target>
struct Amx {
  static constexpr int kSide = 16;

  static void configure() {
    struct alignas(64) Configuration {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Configuration kFullTiles{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(kFullTiles));
  }
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static ANYATTN_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "n"(Tile));
  }
  template <int Tile>
  static ANYATTN_INLINE void load(const float* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "n"(Tile) : "memory");
  }
  template <int Tile>
  static ANYATTN_INLINE void store(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter): asm writes
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "n"(Tile) : "memory");
  }
  /// Sum += Left * Right, where Sum holds floats and the others pairs of bf16.
  template <int Sum, int Left, int Right>
  static ANYATTN_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sum), "n"(Left), "n"(Right));
  }
};

}  // namespace anyattn::cpu
