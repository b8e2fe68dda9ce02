// Sums across threads, in a fixed order. Every thread gets the result.
#pragma once

#include "common/cuda/vector.cuh"

namespace paddle_ops {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// A value that all lanes share. Through a shuffle, ptxas knows that they do, and keeps it instead
// of working it out anew.
__device__ __forceinline__ int same_in_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Over each aligned run of `lanes` lanes, a power of two. The whole warp must call it.
__device__ __forceinline__ float warp_sum(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (step < lanes) value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

template <int N>
__device__ __forceinline__ Floats<N> warp_sum(const Floats<N>& values, int lanes = kWarpSize) {
  return Floats<N>::from([&](int i) { return warp_sum(values[i], lanes); });
}

// Shared memory for one block_sum. Two sums with no barrier between them need one each.
template <int N>
struct SumSlots {
  float of_warp[N][kWarpSize];
};

// Over threadIdx.x, for each threadIdx.y apart. blockDim.x is a multiple of 32, or a power of two
// under that. The whole block must call it: there is one barrier if blockDim.x > 32.
template <int N>
__device__ __forceinline__ Floats<N> block_sum(const Floats<N>& values, SumSlots<N>& slots) {
  if (blockDim.x <= kWarpSize) return warp_sum(values, blockDim.x);
  const Floats<N> own = warp_sum(values);
  const int warps = blockDim.x / kWarpSize, first = threadIdx.y * warps;
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) slots.of_warp[i][first + threadIdx.x / kWarpSize] = own[i];
  }
  __syncthreads();
  return warp_sum(
      Floats<N>::from([&](int i) { return lane < warps ? slots.of_warp[i][first + lane] : 0.f; }));
}

}  // namespace paddle_ops
