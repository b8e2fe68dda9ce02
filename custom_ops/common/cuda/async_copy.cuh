// Copies from global to shared memory that bypass registers, and the barriers that they complete.
#pragma once

#include "common/cuda/launch.cuh"

namespace paddle_ops {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Every supported card: one thread copies 16 aligned bytes, or writes zeros if not `valid`.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  uint64_t state;

  // By one thread, followed by a block barrier. For a cluster or the copy engine, call
  // publish_barriers() between them.
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

#if PADDLE_OPS_HOPPER_CODE
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
#endif

  // Waits for the end of the phase with this parity; the first has parity 0.
  __device__ __forceinline__ void wait(uint32_t parity) {
    for (uint32_t done = 0, tries = 0; !done; ++tries) {
      asm volatile(
#if PADDLE_OPS_HOPPER_CODE
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
#endif
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
#ifdef PADDLE_OPS_BOUNDED_WAITS  // for developing a kernel: a mistake traps instead of hanging
      if (tries == 1 << 20) __trap();
#endif
    }
  }
};

#if PADDLE_OPS_HOPPER_CODE

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's shared-memory accesses before later ones by the copy engine or by wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
