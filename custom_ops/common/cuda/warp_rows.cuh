// The launch of a kernel that gives each row a warp. threadIdx.x is the lane.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"

namespace paddle_ops {

constexpr int kRowsInBlock = 8;

inline Launch warp_for_each(int64_t rows) {
  return {dim3(ceil_div(rows, kRowsInBlock)), dim3(kWarpSize, kRowsInBlock)};
}

// In the last block it may be past the end.
__device__ __forceinline__ int64_t own_row() {
  return int64_t{blockIdx.x} * kRowsInBlock + threadIdx.y;
}

}  // namespace paddle_ops
