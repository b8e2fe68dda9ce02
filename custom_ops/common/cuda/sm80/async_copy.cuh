// cp.async: copies from global to shared memory that bypass registers.
#pragma once

#include "common/cuda/vector.cuh"

namespace paddle_ops {

// One thread copies 16 aligned bytes, or writes zeros if not `valid`.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid = true) {
  copy_async(shared_address(to), from, valid);
}

// The same for four aligned bytes.
__device__ __forceinline__ void copy_word_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 4 : 0)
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

}  // namespace paddle_ops
