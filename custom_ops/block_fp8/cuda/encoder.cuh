// Codes of x / scale, with the quotient rounded as a division would round it.
#pragma once

#include "block_fp8/args.h"
#include "common/cuda/fp8.cuh"
#include "common/cuda/reduce.cuh"

namespace paddle_ops {

template <int N>
__device__ __forceinline__ float largest_magnitude(const Floats<N>& values, float largest = 0) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  return largest;
}

class BlockEncoder {
 public:
  __device__ __forceinline__ explicit BlockEncoder(float scale)
      : scale_(scale), inverse_(1 / scale) {}

  // One step of Newton's makes the product by the inverse exact. Scales are never near the ends of
  // float32's range, where it would not.
  template <int N>
  __device__ __forceinline__ Codes<N> operator()(const Floats<N>& values) const {
    return Fp8Encoder::e4m3(Floats<N>::from([&](int i) {
      const float guess = __fmul_rn(values[i], inverse_);
      return fmaf(-fmaf(guess, scale_, -values[i]), inverse_, guess);
    }));
  }

 private:
  float scale_, inverse_;
};

}  // namespace paddle_ops
