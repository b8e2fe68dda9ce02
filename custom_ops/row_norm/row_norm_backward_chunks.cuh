// What the two backward kernels for usual widths share. A warp has a stretch of a row: usually two
// chunks of 32 vectors. The number of rows picks the kernel, yet must not change dx, so every
// rounding on the way to dx is spelled out here.
#pragma once

#include "common/cuda/launch.cuh"
#include "row_norm/row_norm.h"
#include "row_norm/row_norm_sums.cuh"

namespace paddle_ops {

constexpr int kChunksPerWarp = 2;
constexpr int kChunkBytes = kWarpSize * 16;

inline int64_t warps_in_row(const RowNormBackward& args, int chunks = kChunksPerWarp) {
  return ceil_div(args.width * size_of(args.dy.dtype), chunks * kChunkBytes);
}

// Whether the inputs can be read a vector at a time.
bool has_aligned_inputs(const RowNormBackward& args);

// One short-lived block for each row. It cannot sum the parameters' gradients over rows.
bool suits_single_rows(const RowNormBackward& args);
void backward_by_single_rows(const RowNormBackward& args, const Gpu& gpu);

// Teams of warps that stay for many rows. Whether they suit does not depend on how many.
bool suits_teams(const RowNormBackward& args, const Gpu& gpu);
void backward_by_teams(const RowNormBackward& args, const Gpu& gpu);

// Narrow rows, many at a time. Whether they suit does not depend on how many either.
bool suits_tiles(const RowNormBackward& args);
void backward_by_tiles(const RowNormBackward& args, const Gpu& gpu);

// Everything else.
void backward_in_general(const RowNormBackward& args, const Gpu& gpu);

// A thread's part of one row. With g the gradient of n, dx is rstd·(g − mean(g) − n·mean(g·n)).
// Each chunk is summed apart, so that the bits do not depend on kChunks.
template <int N, bool kCenter, int kChunks = kChunksPerWarp>
class ChunkGradient {
 public:
  static constexpr int kSums = kCenter ? 2 : 1;  // for each chunk: Σ g·n, then Σ g
  // This many neighbouring lanes get the same one of a warp's sums.
  static constexpr int kLanesPerSum = kWarpSize / (kSums * kChunks);

  __device__ __forceinline__ explicit ChunkGradient(const RowStatistics<float>& statistics)
      : statistics_(statistics) {}

  // Returns n. The vectors may hold anything if they are not `inside` the row.
  __device__ __forceinline__ const Floats<N>& take(int chunk, bool inside, const Floats<N>& s,
                                                   const Floats<N>& dy,
                                                   const Floats<N>& multiplier) {
    const auto [pivot, rstd, remainder] = statistics_;
    float of_g_times_n = 0, of_g = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = __fmul_rn(dy[i], multiplier[i]);
      n_[chunk][i] = kCenter ? fmaf(s[i] - pivot, rstd, remainder) : __fmul_rn(s[i], rstd);
      direct_[chunk][i] = __fmul_rn(g, rstd);
      of_g_times_n = fmaf(g, n_[chunk][i], of_g_times_n);
      of_g += g;
    }
    terms_[chunk * kSums] = inside ? of_g_times_n : 0;
    if (kCenter) terms_[chunk * kSums + 1] = inside ? of_g : 0;
    return n_[chunk];
  }

  // The gradient that reaches s directly, in a fused add.
  __device__ __forceinline__ void add(int chunk, const Floats<N>& dsum) { direct_[chunk] += dsum; }

  // It belongs in slot(warp) of the row's sums.
  __device__ __forceinline__ float warp_total() const {
    return transposed_sum<kLanesPerSum>(terms_);
  }

  __device__ __forceinline__ static int slot(int warp) {
    return warp * kChunks * kSums + threadIdx.x % kWarpSize / kLanesPerSum;
  }

  // Adds up the slots of the row's warps. `share` is 1 / width.
  // They are loaded for kBatch warps at a time, which does not change the order.
  template <int kMostWarps, int kBatch = kMostWarps>
  __device__ __forceinline__ void gather(const float* slots, int warps, float share) {
    constexpr int kLanes = kWarpSize / 2;  // each half of the warp takes one of the sums
    const int first = threadIdx.x % kLanes, chunks = warps * kChunks;
    const float* own = slots + first * kSums + threadIdx.x / kLanes % kSums;
    float total = 0;
    int done = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kBatch * kChunks; i += kLanes, done += kLanes)
        total += first + done < chunks ? own[done * kSums] : 0.f;
    } while (kMostWarps > kBatch && done < chunks);
    total = __fmul_rn(warp_sum(total, kLanes), -share * statistics_.rstd);
    slope_ = kCenter ? __shfl_sync(kAllLanes, total, 0) : total;
    if (kCenter) intercept_ = __shfl_sync(kAllLanes, total, kLanes);
  }

  __device__ __forceinline__ Floats<N> dx(int chunk) const {
    return Floats<N>::from([&](int i) {
      const float uncentered = fmaf(n_[chunk][i], slope_, direct_[chunk][i]);
      return kCenter ? uncentered + intercept_ : uncentered;
    });
  }

 private:
  RowStatistics<float> statistics_;
  Floats<N> n_[kChunks], direct_[kChunks];  // direct_ is rstd·g + dsum
  Floats<kSums * kChunks> terms_;
  float slope_, intercept_;
};

}  // namespace paddle_ops
