// The tensor memory accelerator (TMA), and vector reductions into global memory.
#pragma once

#include "ptx/sync.cuh"

namespace anyattn::kernels::ptx {

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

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
DEVICE void load_bulk(T& destination, const T* source, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(&destination)),
               "l"(source), "n"(int(sizeof(T))), "r"(shared_address(&barrier))
               : "memory");
}

/// Starts adding floats from shared memory to global memory.
DEVICE void add_bulk(void* destination, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(destination),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

/// Waits until this thread's add_bulk calls have read their source.
DEVICE void wait_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void add_global(float4* destination, const float4& x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(x.x), "f"(x.y), "f"(x.z),
               "f"(x.w)
               : "memory");
}

}  // namespace anyattn::kernels::ptx
