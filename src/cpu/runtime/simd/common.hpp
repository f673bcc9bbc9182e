// What the vector types share.
//
// A vector type V holds V::kLanes floats and has: all, load, store, + - * /, fma, max (which returns its second
// argument if either is NaN), if_less and if_equal (lane-wise choices), shifted_to_exponent (bits << 23), transpose,
// and read and write, which convert the first `count` elements at an address and touch no others. V::kRegisters and
// V::kWidest (the most vectors across a register block) shape the matrix product.
#pragma once

#include <cstdint>

#if defined(__GNUC__)
#define ANYATTN_INLINE inline __attribute__((always_inline))
#define ANYATTN_NOINLINE __attribute__((noinline))
#define ANYATTN_FLATTEN __attribute__((flatten))
#define ANYATTN_UNROLL _Pragma("GCC unroll 16")
#else
#define ANYATTN_INLINE __forceinline
#define ANYATTN_NOINLINE __declspec(noinline)
#define ANYATTN_FLATTEN
#define ANYATTN_UNROLL
#endif

namespace anyattn::cpu {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

}  // namespace anyattn::cpu
