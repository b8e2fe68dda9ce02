// A 64 × 64 matrix between a warpgroup's registers, laid out as wgmma's sums, and a panel.
#pragma once

#include "common/cuda/sm80/mma.cuh"
#include "common/cuda/sm90/stmatrix.cuh"
#include "common/cuda/sm90/wgmma.cuh"

namespace paddle_ops {

constexpr int kPanelSums = 32, kPanelWords = 16;  // for each thread

// Word i holds sums 2i and 2i + 1.
using PanelWords = uint32_t[kPanelWords];

// Where a 16-byte vector lies in a panel, or in several that follow each other down the rows.
__device__ __forceinline__ uint32_t vector_offset(int row, int vector) {
  return row * kPanelRowBytes + (vector ^ row % 8) * 16;
}

// The row and the column of this thread's sum i.
__device__ __forceinline__ int row_of_sum(int i) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 +
         i / 2 % 2 * 8;
}

__device__ __forceinline__ int column_of_sum(int i) {
  return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(Floats<2> pair) {
  return narrow<T>(pair).words[0];
}

template <typename T>
__device__ __forceinline__ Floats<2> widen_pair(uint32_t word) {
  return widen(Packed<T, 2>{word});
}

template <typename T>
__device__ __forceinline__ void round_panel(PanelWords& words, const float* sums) {
#pragma unroll
  for (int i = 0; i < kPanelWords; ++i) words[i] = round_pair<T>({sums[2 * i], sums[2 * i + 1]});
}

// The line that this lane names to ldmatrix or stmatrix for words 4i to 4i + 3. The panel's rows
// are rotated up by `rotation`.
template <bool kTransposed>
__device__ __forceinline__ uint32_t fragment_offset(int i, int rotation = 0) {
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x % kWarpgroupSize / kWarpSize;
  const unsigned row = kTransposed ? 16 * i + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
  const unsigned vector = kTransposed ? 2 * warp + lane / 8 % 2 : 2 * i + lane / 16;
  const unsigned rotated = rotation ? (row - rotation) % kPanelSide : row;
  return rotated * kPanelRowBytes + (vector ^ (lane - rotation) % 8) * 16;
}

template <bool kTransposed>
__device__ __forceinline__ void load_fragments(PanelWords& words, const char* panel) {
#pragma unroll
  for (int i = 0; i < kPanelWords / 4; ++i) {
    const uint4 four = load_four_blocks<kTransposed>(panel + fragment_offset<kTransposed>(i));
    words[4 * i] = four.x, words[4 * i + 1] = four.y;
    words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
  }
}

#if PADDLE_OPS_HOPPER_CODE

template <bool kTransposed>
__device__ __forceinline__ void store_fragments(uint32_t panel, const PanelWords& words,
                                                int rotation = 0) {
#pragma unroll
  for (int i = 0; i < kPanelWords / 4; ++i) {
    store_four_blocks<kTransposed>(panel + fragment_offset<kTransposed>(i, rotation),
                                   &words[4 * i]);
  }
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
