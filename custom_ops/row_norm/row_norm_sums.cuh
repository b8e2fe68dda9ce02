// Several sums over a warp at once.
#pragma once

#include "common/cuda/reduce.cuh"

namespace paddle_ops {

// Each run of kLanesPerSum lanes gets the total of one term. The lanes trade half of their terms at
// each step, which takes fewer shuffles than a warp_sum each, and adds in the same order.
template <int kLanesPerSum, int kCount>
__device__ __forceinline__ float transposed_sum(const Floats<kCount>& terms) {
  if constexpr (kCount == 1) {
    return warp_sum(terms[0], kLanesPerSum);
  } else {
    constexpr int kHalf = kCount / 2, kBit = kLanesPerSum * kHalf;
    const bool upper = threadIdx.x & kBit;
    return transposed_sum<kLanesPerSum>(Floats<kHalf>::from([&](int i) {
      const float low = terms[i], high = terms[i + kHalf];
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kBit);
    }));
  }
}

}  // namespace paddle_ops
