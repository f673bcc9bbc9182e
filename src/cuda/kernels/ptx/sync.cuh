// Barriers, fences, register limits and the order between kernels.
#pragma once

#include "ptx/base.cuh"

namespace anyattn::kernels::ptx {

/// A barrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// Returns once the phase of this parity has ended. A new barrier counts as having ended a phase of parity 1.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

/// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Ends a basic block, with a branch that is never taken. The assembler moves arithmetic across a wgmma wait without
/// knowing the warpgroup's register limit; it moves none across this.
DEVICE void scheduling_fence() {
  asm volatile(
      "{.reg .pred never; .reg .u32 depth; mov.u32 depth, %%nctaid.z; setp.eq.u32 never, depth, %0; @never trap;}" ::
          "n"(2)
      : "memory");
}

/// The same, and all that `needed` is made of stays before it.
DEVICE void scheduling_fence(u32 needed) {
  asm volatile(
      "{.reg .pred never; .reg .u32 depth; mov.u32 depth, %%nctaid.z; and.b32 depth, depth, %0; setp.eq.u32 never, "
      "depth, 2; @never trap;}" ::"r"(needed)
      : "memory");
}

/// Moves a warpgroup from `From` registers a thread to `To`.
template <int From, int To>
DEVICE void set_registers() {
  if constexpr (To > From) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
  if constexpr (To < From) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
}

/// Kernels of one call overlap their start with the end of the one before. Each must await that one before it touches
/// what the call's earlier kernels write, and in any case before it ends.
DEVICE void await_previous_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void let_next_kernel_start() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
DEVICE void follow_previous_kernel() {
  let_next_kernel_start();
  await_previous_kernel();
}

DEVICE int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
DEVICE void increment_release(int* address) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(address) : "memory");
}

DEVICE int load_relaxed(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
DEVICE void raise_release(int* address, int value) {
  asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

/// Swaps a word of shared memory, in order with this thread's other accesses.
DEVICE u64 exchange(u64& word, u64 value) {
  u64 old;
  asm volatile("atom.acq_rel.cta.shared.exch.b64 %0, [%1], %2;"
               : "=l"(old)
               : "r"(shared_address(&word)), "l"(value)
               : "memory");
  return old;
}

DEVICE void sleep(u32 nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

}  // namespace anyattn::kernels::ptx
