// A hint to load a cache line.
#pragma once

#include "cpu/runtime/simd/common.hpp"

#if defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace anyattn::cpu {

/// Into the cache of level 1 or 2. The second leaves the first to the running product. Any address is allowed.
template <int Level>
static ANYATTN_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, Level == 1 ? 3 : 2);
#elif defined(_M_X64)
  _mm_prefetch(static_cast<const char*>(address), Level == 1 ? _MM_HINT_T0 : _MM_HINT_T1);
#endif
}

}  // namespace anyattn::cpu
