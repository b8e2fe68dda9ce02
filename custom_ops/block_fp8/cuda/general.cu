// The product for any strides and device. A block takes a tile of 64 × 64, and widens 128 of K at a
// time to float16, which holds every code exactly. Each warp multiplies 16 of the rows.

#include "block_fp8/args.h"
#include "common/cuda/fp8.cuh"
#include "common/cuda/gemm/groups.cuh"
#include "common/cuda/sm80/mma.cuh"

namespace paddle_ops {
namespace {

constexpr int kSide = 64, kThreads = 128;
using Widened = Half[kSide][kScaleBlock + 8];  // padded against bank conflicts

struct Params {
  Fp8Gemm gemm;
  Schedule schedule;
  GroupSizes sizes;
};

// Zeros outside rows × columns.
__device__ __forceinline__ void widen_tile(Widened& to, const uint8_t* from, int64_t stride,
                                           int rows, int columns) {
  const int column = threadIdx.x % 16 * 8;
#pragma unroll 4
  for (int row = threadIdx.x / 16; row < kSide; row += kThreads / 16) {
    const uint8_t* own = from + row * stride + column;
    const int left = row < rows ? columns - column : 0;
    const Codes<8> codes =
        left >= 8 && is_aligned(own, 8)
            ? load<8>(own)
            : codes_from<8>([&](int i) { return i < left ? own[i] : uint8_t{0}; });
    store(&to[row][column], narrow<Half>(decode<Fp8Format::kE4M3>(codes)));
  }
}

__global__ void __launch_bounds__(kThreads) fp8_general_kernel(const __grid_constant__ Params p) {
  __shared__ __align__(16) Widened lhs, rhs;
  const Fp8Gemm& gemm = p.gemm;
  const Tile tile = TileFinder().find(blockIdx.x, p.schedule, p.sizes);
  if (tile.rows == 0) return;
  const int lane = threadIdx.x % kWarpSize, first = threadIdx.x / kWarpSize * 16;
  float totals[kSide / 16][2][4] = {};
  for (int done = 0; done < tile.depth; done += kScaleBlock) {
    __syncthreads();
    widen_tile(lhs, gemm.lhs.as<uint8_t>() + tile.row * gemm.lhs.row_stride + done,
               gemm.lhs.row_stride, tile.rows, tile.depth - done);
    widen_tile(rhs,
               gemm.rhs.as<uint8_t>() + Blocks::offset(gemm.rhs, tile.group, tile.column) + done,
               gemm.rhs.row_stride, gemm.n - tile.column, tile.depth - done);
    const auto scales = Floats<2>::from([&](int h) {
      const int row = tile.row + min(first + lane / 4 + 8 * h, tile.rows - 1),
                block = done / kScaleBlock;
      return gemm.lhs_scales.at(0, row, block) *
             gemm.rhs_scales.at(tile.group, tile.column / kScaleBlock, block);
    });
    __syncthreads();
    if (first >= tile.rows) continue;
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      float sums[2][4] = {};
#pragma unroll
      for (int k = 0; k < kScaleBlock; k += 16) {
        mma<Half>(
            sums, load_four_blocks<false>(&lhs[first + lane % 16][k + lane / 16 * 8]),
            load_four_blocks<false>(&rhs[16 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[j][i / 4][i % 4] += sums[i / 4][i % 4] * scales[i / 2 % 2];
    }
  }
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) {
    const int row = first + lane / 4 + i / 2 % 2 * 8,
              column = tile.column + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < tile.rows && column < gemm.n) {
      store_element(gemm.out, (tile.row + row) * gemm.n + column, totals[i / 8][i / 4 % 2][i % 4]);
    }
  }
}

}  // namespace

void fp8_gemm_general(const Fp8Gemm& gemm, const Gpu& gpu) {
  constexpr int kBand = 16;
  const Params params{gemm, {gemm, {kSide, kSide, 16, kBand}}, {gemm.groups, gpu}};
  launch(fp8_general_kernel, gpu, {dim3(params.schedule.most_tiles(gemm.groups)), kThreads},
         params);
}

}  // namespace paddle_ops
