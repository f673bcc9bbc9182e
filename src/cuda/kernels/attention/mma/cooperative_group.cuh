// Blocks that make different splits of one work tile's gradients all need the same P and dS. A group of them takes the
// work tile's steps in rounds: each member makes one step's, and hands it to the others through global memory.
//
// Members wait for each other, so all must be running. Blocks draw their indices in the order in which they start, and
// the planner keeps a group far smaller than the card.
#pragma once

#include "attention/params.hpp"
#include "ptx/sync.cuh"

namespace anyattn::kernels::mma {

/// `Share` is what one thread hands over in a round. Every thread of the block calls each function.
template <int Size, int Threads, class Share>
class CooperativeGroup {
  static constexpr int kVectors = sizeof(Share) / sizeof(uint4);

 public:
  /// There is memory for only some groups, so this one waits for the group that had its part before.
  DEVICE CooperativeGroup(u32 block, const GroupBuffers& buffers)
      : counters_(buffers.counters + block / Size * kGroupCounters),
        memory_(static_cast<uint4*>(buffers.memory) +
                i64(block / Size % buffers.places) * (2 * Size * kVectors * Threads) + threadIdx.x) {
    if (block / Size >= buffers.places) await(counters_ - buffers.places * kGroupCounters + kDepartures, Size);
  }

  DEVICE void write(int round, int member, const Share& share) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) at(round, member)[i * Threads] = reinterpret_cast<const uint4*>(&share)[i];
  }

  /// Between a round's writes and its reads. Rounds use two buffers in turn, so none is needed after the reads.
  DEVICE void meet(int round) const {
    signal(counters_ + kArrivals);
    await(counters_ + kArrivals, (round + 1) * Size);
  }

  DEVICE void read(int round, int member, Share& share) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(&share)[i] = at(round, member)[i * Threads];
  }

  DEVICE void leave() const { signal(counters_ + kDepartures); }

 private:
  static constexpr int kArrivals = 0, kDepartures = 1;

  DEVICE uint4* at(int round, int member) const { return memory_ + (round % 2 * Size + member) * kVectors * Threads; }

  DEVICE static void signal(int* counter) {
    __syncthreads();
    if (threadIdx.x == 0) ptx::increment_release(counter);
  }

  DEVICE static void await(const int* counter, int count) {
    while (threadIdx.x == 0 && ptx::load_acquire(counter) < count) {
    }
    __syncthreads();
  }

  int* counters_;
  uint4* memory_;
};

}  // namespace anyattn::kernels::mma
