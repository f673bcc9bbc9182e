// What a 64-bit Arm processor and its operating system allow beyond NEON, which all have.
#pragma once

#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

namespace anyattn::cpu {

struct Features {
  bool apple = false, dot_product = false, bf16 = false;
};

// Older system headers lack the names of these numbers.
inline Features detect_features() {
#if defined(__linux__)
  constexpr int kDotProduct = 20, kBf16 = 14;
  return {.dot_product = (getauxval(AT_HWCAP) >> kDotProduct & 1) != 0,
          .bf16 = (getauxval(AT_HWCAP2) >> kBf16 & 1) != 0};
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {.apple = true, .dot_product = has("hw.optional.arm.FEAT_DotProd"), .bf16 = has("hw.optional.arm.FEAT_BF16")};
#elif defined(_WIN32)
  constexpr DWORD kDotProduct = 43, kBf16 = 68;
  return {.dot_product = IsProcessorFeaturePresent(kDotProduct) != 0, .bf16 = IsProcessorFeaturePresent(kBf16) != 0};
#else
  return {};
#endif
}

}  // namespace anyattn::cpu
