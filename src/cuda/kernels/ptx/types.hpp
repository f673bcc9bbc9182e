// Types that the host shares with device code. NVRTC reads every .hpp file under kernels/, so none includes a standard
// header.
#pragma once

namespace anyattn::kernels {

using i64 = long long;

/// A CUtensorMap.
struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

}  // namespace anyattn::kernels
