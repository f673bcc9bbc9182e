// Asynchronous copies, the tensor memory accelerator (TMA), and vector reductions into global memory.
#pragma once

#include "ptx/sync.cuh"

namespace anyattn::kernels::ptx {

/// Starts copying 16 bytes, or writing zeros if the source is not `valid`. Needs sm_80.
DEVICE void copy_async(void* destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}
DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Zeros unless `condition` holds.
DEVICE uint4 load_global_if(bool condition, const void* source) {
  uint4 x{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5];}"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "r"(int(condition)), "l"(source));
  return x;
}
/// The same for what is read once, and so is the first to leave the caches. Unlike that load, it cannot move ahead of
/// `await_previous_kernel`.
DEVICE uint4 stream_global_if(bool condition, const void* source) {
  uint4 x{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cs.L2::128B.v4.b32 {%0, %1, %2, %3}, [%5];}"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "r"(int(condition)), "l"(source));
  return x;
}
DEVICE u32 load_word_if(bool condition, const u32* source) {
  u32 x = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2];}"
               : "+r"(x)
               : "r"(int(condition)), "l"(source));
  return x;
}
/// `condition ? *source : otherwise`. The compiler would branch, and each load would wait for the one before.
template <class T>
DEVICE T load_or(bool condition, const T* source, T otherwise) {
  if constexpr (sizeof(T) == 4) {
    asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.f32 %0, [%2];}"
        : "+f"(otherwise)
        : "r"(int(condition)), "l"(source));
    return otherwise;
  } else {
    u32 x = otherwise;
    if constexpr (sizeof(T) == 2) {
      asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2];}"
          : "+r"(x)
          : "r"(int(condition)), "l"(source));
    } else {
      asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2];}"
          : "+r"(x)
          : "r"(int(condition)), "l"(source));
    }
    return T(x);
  }
}
DEVICE void store_shared_if(bool condition, void* destination, const uint4& x) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(int(condition)),
      "r"(shared_address(destination)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
      : "memory");
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

/// Brings the map's box into L2.
DEVICE void prefetch_box(const TensorMap& map, int channel, int token, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(token), "r"(head), "r"(batch));
}

/// Loads the map's box. What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
DEVICE void load_box(u32 destination, const TensorMap& map, Barrier& barrier, int channel, int token, int head,
                     int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(&map), "r"(shared_address(&barrier)), "r"(channel), "r"(token), "r"(head), "r"(batch)
      : "memory");
}

template <class T>
DEVICE void load_bulk(T& destination, const void* source, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(&destination)),
               "l"(source), "n"(int(sizeof(T))), "r"(shared_address(&barrier))
               : "memory");
}

/// Starts adding floats from shared memory to global memory.
DEVICE void add_bulk(void* destination, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

/// Makes a group of the add_bulk calls since the last one.
DEVICE void commit_bulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's groups have read their source.
DEVICE void wait_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Waits until all but the last `Pending` have also changed their destination.
template <int Pending>
DEVICE void wait_bulk() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Orders TMA's completed accesses to global memory before later ordinary ones.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void add_global(float4* destination, const float4& x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(x.x), "f"(x.y), "f"(x.z),
               "f"(x.w)
               : "memory");
}

}  // namespace anyattn::kernels::ptx
