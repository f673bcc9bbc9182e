// The thread's floating-point mode.
#pragma once

#include <cstdint>

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#elif defined(_M_ARM64)
#include <intrin.h>
#endif

namespace anyattn::cpu {

/// While it lives, the thread rounds to nearest, traps nothing, and treats subnormal floats as zero. A peaked softmax
/// has many probabilities near 1e-38, and some processors take a hundred cycles over each subnormal product.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kFlushToZero); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__) || defined(_M_X64)
  static constexpr uint64_t kFlushToZero = 0x9fc0;  // FTZ, every exception masked, DAZ
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(_M_ARM64)
  static constexpr uint64_t kFlushToZero = 1 << 24;
  static constexpr int kFpcr = 0x5a20;
  static uint64_t get() { return _ReadStatusReg(kFpcr); }
  static void set(uint64_t mode) { _WriteStatusReg(kFpcr, int64_t(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushToZero = 1 << 24;  // FZ, for inputs and results alike
  static uint64_t get() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlushToZero = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t /*mode*/) {}
#endif

  uint64_t saved_;
};

}  // namespace anyattn::cpu
