// Types and constants for all device code, which has no standard library under NVRTC.
#pragma once

#include "ptx/types.hpp"

#define DEVICE __device__ __forceinline__

namespace anyattn::kernels {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

/// Tiles and views of the last two count pairs of elements, so that they load and lie just as 16-bit ones do.
enum class DType { float32, float16, bfloat16, boolean, int8, float8 };

/// The architecture planned for. Under emulation it is not the one compiled for, so nothing reads __CUDA_ARCH__.
constexpr int kArchitecture = ANYATTN_ARCHITECTURE;

constexpr u32 kAllLanes = 0xffffffff;
constexpr float kLog2e = 1.4426950408889634f;

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
DEVICE constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }

DEVICE constexpr int size_of(DType dtype) { return dtype == DType::float32 ? 4 : dtype == DType::boolean ? 1 : 2; }

template <bool Condition, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool Condition, class A, class B>
using Either = typename Choice<Condition, A, B>::Type;

struct Nothing {};

/// How an element lies in memory.
template <DType Element>
using Bits = Either<Element == DType::float32, float, Either<Element == DType::boolean, unsigned char, u16>>;

DEVICE int lane() { return int(threadIdx.x % 32); }
DEVICE int warp_in_group() { return int(threadIdx.x / 32 % 4); }

/// Tells the compiler that every lane holds this value, so that it can live in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

/// Reductions over the four lanes that share a row of a fragment.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

DEVICE float warp_max(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

DEVICE u32 warp_or(u32 x) {
  if constexpr (kArchitecture >= 80) {
    asm volatile("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(x));
  } else {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) x |= __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

/// The block's dynamic shared memory. Passing its address through a shuffle makes the compiler keep it in a uniform
/// register, where it would otherwise derive it from a slow special register again in every loop.
template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *static_cast<T*>(__cvta_shared_to_generic(u32(uniform(int(shared_address(bytes))))));
}

}  // namespace anyattn::kernels
