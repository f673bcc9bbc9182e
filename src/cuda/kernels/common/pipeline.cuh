// How a block's producer and consumer warpgroups hand work to each other, from sm_90 on.
#pragma once

#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// One thread's position in a ring.
template <int Stages>
struct Cursor {
  u32 count = 0;  // overflows only after hours in one kernel

  DEVICE u32 stage() const { return count % Stages; }
  DEVICE u32 parity() const { return count / Stages % 2; }
  DEVICE Cursor previous() const { return {count - 1}; }
  DEVICE void advance() { ++count; }

  /// Across nested loops the assembler loses track of the count being uniform, and then moves every descriptor from
  /// ordinary registers to uniform ones. Calling this before the inner loop prevents that.
  DEVICE void keep_uniform() { count = u32(uniform(int(count))); }
};

/// The barriers of a ring of buffers that producers fill and consumers drain in order. Every reading thread arrives,
/// which costs no more than one for each warp and lets racecheck follow the order.
template <int Stages>
struct Ring {
  using Position = Cursor<Stages>;
  ptx::Barrier full[Stages], empty[Stages];

  DEVICE void init(int writers, int reading_warps) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(32 * reading_warps);
    }
  }

  DEVICE void wait_empty(const Position& at) { empty[at.stage()].wait(at.parity() ^ 1); }
  DEVICE void wait_full(const Position& at) { full[at.stage()].wait(at.parity()); }

  /// For one thread that fills a stage by TMA: the barrier that its loads must signal.
  DEVICE ptx::Barrier& expect(const Position& at, int bytes) {
    full[at.stage()].arrive_expecting(bytes);
    return full[at.stage()];
  }

  /// For a warp that has filled its part of a stage by stores, for wgmma to read.
  DEVICE void publish(const Position& at) {
    ptx::fence_async();
    __syncwarp();
    if (lane() == 0) full[at.stage()].arrive();
  }

  DEVICE void release(const Position& at) { empty[at.stage()].arrive(); }
};

/// Makes warpgroups start their products in turn, so that one's exponentials run beside another's products.
template <int Warpgroups, bool Enabled>
class PingPong {
 public:
  DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == Warpgroups - 1) pass();
  }
  DEVICE void wait() const {
    if constexpr (Enabled) ptx::named_sync(kFirstBarrier + warpgroup_, 256);
  }
  DEVICE void pass() const {
    if constexpr (Enabled) ptx::named_arrive(kFirstBarrier + (warpgroup_ + 1) % Warpgroups, 256);
  }

 private:
  static constexpr int kFirstBarrier = 2;  // 0 is __syncthreads; 1 is free for the kernel
  int warpgroup_;
};

/// The registers that each thread of a block starts with, and that its warpgroups then share out.
DEVICE constexpr int launch_registers(int warpgroups) { return smaller(512 / warpgroups / 8 * 8, 248); }

}  // namespace anyattn::kernels
