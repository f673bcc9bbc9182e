// What an x86-64 processor and its operating system allow.
#pragma once

#include <array>
#include <cstdint>

#if defined(_MSC_VER)
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace anyattn::cpu {

struct Features {
  bool intel = false, avx2 = false, avx512 = false, avx512_bf16 = false, amx = false;
  bool avx_vnni = false, avx512_vnni = false;
};

namespace x86 {

struct Registers {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

#if defined(_MSC_VER)
inline Registers cpuid(int leaf, int subleaf) {
  std::array<int, 4> words{};
  __cpuidex(words.data(), leaf, subleaf);
  return {uint32_t(words[0]), uint32_t(words[1]), uint32_t(words[2]), uint32_t(words[3])};
}
inline uint32_t saved_state() { return uint32_t(_xgetbv(0)); }
#else
inline Registers cpuid(int leaf, int subleaf) {
  Registers words;
  __cpuid_count(leaf, subleaf, words.eax, words.ebx, words.ecx, words.edx);
  return words;
}
inline uint32_t saved_state() {
  uint32_t low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

/// Linux lets a process use the tile registers only once it has asked.
inline bool request_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

template <int... Bits>
bool has(uint32_t word) {
  return (((word >> Bits & 1) != 0) && ...);
}

}  // namespace x86

inline Features detect_features() {
  using x86::has;
  constexpr uint32_t kGenu = 0x756e6547;  // of "GenuineIntel"
  constexpr int kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29;
  constexpr int kAvx2 = 5, kAvx512F = 16, kAvx512Dq = 17, kAvx512Bw = 30, kAvx512Vl = 31;
  constexpr int kAvx512Bf16 = 5, kAmxBf16 = 22, kAmxTile = 24;
  constexpr int kAvxVnni = 4, kAvx512Vnni = 11;

  Features features;
  const x86::Registers vendor = x86::cpuid(0, 0);
  if (vendor.eax < 7 || !has<kFma, kOsxsave, kAvx, kF16c>(x86::cpuid(1, 0).ecx)) return features;
  const x86::Registers extended = x86::cpuid(7, 0);
  const uint32_t state = x86::saved_state();  // a bit for each group of registers that the system saves
  features.intel = vendor.ebx == kGenu;
  features.avx2 = has<kAvx2>(extended.ebx) && has<1, 2>(state);
  features.avx512 =
      features.avx2 && has<kAvx512F, kAvx512Dq, kAvx512Bw, kAvx512Vl>(extended.ebx) && has<5, 6, 7>(state);
  const uint32_t further = extended.eax >= 1 ? x86::cpuid(7, 1).eax : 0;
  features.avx_vnni = features.avx2 && has<kAvxVnni>(further);
  features.avx512_vnni = features.avx512 && has<kAvx512Vnni>(extended.ecx);
  features.avx512_bf16 = features.avx512 && has<kAvx512Bf16>(further);
  features.amx =
      features.avx512_bf16 && has<kAmxBf16, kAmxTile>(extended.edx) && has<17, 18>(state) && x86::request_tiles();
  return features;
}

}  // namespace anyattn::cpu
