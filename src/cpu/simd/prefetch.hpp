// Hints to load a cache line.
#pragma once

#include "cpu/simd/common.hpp"

#if defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace anyattn::cpu {

/// Into the second-level cache, which leaves the first to the running product. Any address is allowed.
static ANYATTN_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 2);
#elif defined(_M_X64)
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
#endif
}

/// Into the first-level cache.
static ANYATTN_INLINE void prefetch_for_writing([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 1, 3);
#elif defined(_M_X64)
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
#endif
}

}  // namespace anyattn::cpu
