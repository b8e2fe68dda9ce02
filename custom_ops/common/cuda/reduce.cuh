// Sums and maxima across the threads of a warp or a block, in a fixed order. The whole warp must
// call them. Across blocks, see ClusterExchange in sm90/cluster.cuh and sum_partials in
// common/gpu.h.
#pragma once

#include "common/cuda/hints.cuh"
#include "common/cuda/vector.cuh"
#include "common/cuda/warp.h"

namespace paddle_ops {

// Over each aligned group of `lanes` lanes, a power of two. All of them get the result.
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

// NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ __forceinline__ float warp_max(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (step < lanes) value = max_or_nan(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over this lane and those before it.
template <typename Number>
__device__ __forceinline__ Number warp_prefix_sum(Number value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const Number before = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += before;
  }
  return value;
}

// warp_sum as a loop, which is less code where `lanes` is not a constant. All the sums go down the
// tree together, which hides its latency.
template <int N>
__device__ __forceinline__ Floats<N> warp_sum_rolled(Floats<N> values, int lanes) {
#pragma unroll 1
  for (int step = lanes / 2; step > 0; step /= 2) {
    values += Floats<N>::from([&](int i) { return __shfl_xor_sync(kAllLanes, values[i], step); });
  }
  return values;
}

// Over the lanes that are a multiple of kStride apart. All of them get the result.
template <int kStride>
__device__ __forceinline__ float warp_sum_strided(float value) {
#pragma unroll
  for (int step = kStride; step < kWarpSize; step *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

// A reduce-scatter over each group of N · kLanesPerSum lanes: lane l of the group gets the total of
// term l / kLanesPerSum. Lanes trade half of their terms at each step, which takes fewer shuffles
// than a warp_sum for each term, and adds in the same order.
template <int kLanesPerSum, int N>
__device__ __forceinline__ float warp_sum_scattered(const Floats<N>& terms) {
  if constexpr (N == 1) {
    return warp_sum(terms[0], kLanesPerSum);
  } else {
    constexpr int kHalf = N / 2, kBit = kLanesPerSum * kHalf;
    const bool upper = threadIdx.x & kBit;
    return warp_sum_scattered<kLanesPerSum>(Floats<kHalf>::from([&](int i) {
      const float low = terms[i], high = terms[i + kHalf];
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kBit);
    }));
  }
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
