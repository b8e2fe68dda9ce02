// How the blocks of a cluster wait for each other, and write to each other's shared memory.
#pragma once

#include "common/cuda/async_copy.cuh"

namespace paddle_ops {

#if PADDLE_OPS_HOPPER_CODE

// The halves of a barrier across the cluster. It orders no memory but what publish_barriers()
// names.
__device__ __forceinline__ void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// A whole barrier, which orders all memory.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The address of the same variable in block `rank` of the cluster.
__device__ __forceinline__ uint32_t address_in_block(const void* variable, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(variable)), "r"(rank));
  return address;
}

// Sets floats in block `rank`, and counts their bytes on that block's barrier. This is cheaper than
// a store and sync_cluster(), which also waits for the thread's stores to global memory.
template <int N>
__device__ __forceinline__ void store_in_block(const void* variable, const Floats<N>& values,
                                               const Barrier& barrier, int rank) {
  const uint32_t to = address_in_block(variable, rank), signal = address_in_block(&barrier, rank);
  if constexpr (N == 1) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
                 :
                 : "r"(to), "r"(signal), "f"(values[0])
                 : "memory");
  } else if constexpr (N == 2) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
        :
        : "r"(to), "r"(signal), "f"(values[0]), "f"(values[1])
        : "memory");
  } else {
    static_assert(N == 4);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%2, %3, %4, %5}, [%1];"
        :
        : "r"(to), "r"(signal), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
        : "memory");
  }
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
