// All of forward for a token or a few, as in decoding with Qwen3-MoE, where launches would cost as
// much as reading the weights. A block takes 32 columns of one choice's activation: it multiplies x
// by those columns of the gate and of up, and the result by those rows of down. sum_partials then
// adds up the blocks of a token.

#include "common/cuda/cache_policy.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/predicated.cuh"
#include "common/cuda/reduce.cuh"
#include "moe/args.h"

namespace paddle_ops {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize, kSlice = 32;
using Vector = Floats<8>;

// Calls use(i, the vector at address(i)) for i = first, first + step, … below end.
template <typename T, typename Address, typename Use>
__device__ __forceinline__ void stream(int first, int step, int end, Address address, Use use) {
  constexpr int kInFlight = 4;  // eight spill, and take a quarter longer
  for (; first < end; first += kInFlight * step) {
    Packed<T, 8> vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      load_streaming_if(first + i * step < end, address(first + i * step), vectors[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) use(first + i * step, widen(vectors[i]));
    }
  }
}

template <typename T>
struct Slice {
  const FewTokens& args;
  const int64_t expert;
  const int first, columns;

  __device__ __forceinline__ const T* row(const Matrices& weight, int i) const {
    return weight.as<T>() + expert * weight.group_stride + i * weight.row_stride;
  }

  // Leaves the gate's 32 products, then up's, in parts that add up down `inner`'s columns.
  __device__ __forceinline__ void project_up(const T* x, float (&inner)[kWarps][2 * kSlice]) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % 8, across = threadIdx.x / 8;
    Vector sums{};
    if (args.first_is_transposed) {
      const T* own = row(across < kSlice ? args.gate : args.up, first + across % kSlice);
      stream<T>(
          8 * lane, 64, across % kSlice < columns ? args.hidden : 0, [&](int i) { return own + i; },
          [&](int i, const Vector& weight) { sums += weight * widen(load<8>(x + i)); });
      const float total = warp_sum(sum(sums), 8);
      inner[lane][across] = lane == 0 ? total : 0, inner[lane + 8][across] = 0;
      return;
    }
    const Matrices& weight = lane < 4 ? args.gate : args.up;
    const T* own = row(weight, 0) + first + lane % 4 * 8;
    const int64_t stride = weight.row_stride;
    stream<T>(
        across, kThreads / 8, lane % 4 * 8 < columns ? args.hidden : 0,
        [&](int i) { return own + i * stride; },
        [&](int i, const Vector& weight) { sums += weight * float(x[i]); });
    sums = Vector::from([&](int i) { return warp_sum_strided<8>(sums[i]); });
    if (threadIdx.x % kWarpSize < 8) store(&inner[warp][8 * lane], narrow<float>(sums));
  }

  __device__ __forceinline__ void project_down(const float (&activated)[kSlice], float* out) const {
    const int lane = threadIdx.x % 4;
    if (args.down_is_transposed) {
      const Vector own = widen(load<8>(activated + 8 * lane));
#pragma unroll 4
      for (int i = threadIdx.x / 4; i < args.hidden; i += kThreads / 4) {
        const auto weight =
            load_or_zero<8>(8 * lane < columns, row(args.down, i) + first + 8 * lane);
        const float total = warp_sum(sum(widen(weight) * own), 4);
        if (lane == 0) out[i] = total;
      }
      return;
    }
    // Each half of a warp takes every other row.
    const int half = threadIdx.x / 16 % 2;
    for (int start = threadIdx.x / kWarpSize * 128; start < args.hidden; start += kWarps * 128) {
      const int column = start + threadIdx.x % 16 * 8;
      Vector sums{};
      stream<T>(
          half, 2, column < args.hidden ? columns : 0,
          [&](int i) { return row(args.down, first + i) + column; },
          [&](int i, const Vector& weight) { sums += weight * activated[i]; });
      sums = Vector::from([&](int i) { return warp_sum_strided<16>(sums[i]); });
      store_if(half == 0 && column < args.hidden, out + column,
               Floats<4>{sums[0], sums[1], sums[2], sums[3]});
      store_if(half == 1 && column < args.hidden, out + column + 4,
               Floats<4>{sums[4], sums[5], sums[6], sums[7]});
    }
  }
};

// The grid is [slice, choice].
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    few_tokens_kernel(const __grid_constant__ FewTokens args, float* partials) {
  __shared__ __align__(16) float inner[kWarps][2 * kSlice], activated[kSlice];
  const int choice = blockIdx.y, first = blockIdx.x * kSlice;
  const T* x = args.x.as<T>() + choice / args.k * args.x.row_stride;
  for (int i = threadIdx.x * 64; i < args.hidden; i += kThreads * 64) prefetch_to_l1(x + i);
  const Slice<T> slice{args, args.ids.index_at(choice), first, min(kSlice, args.width - first)};
  float* out = partials + (int64_t{choice} * gridDim.x + blockIdx.x) * args.hidden;
  if (slice.expert < 0 || slice.expert >= args.experts) {
    for (int i = threadIdx.x; i < args.hidden; i += kThreads) out[i] = 0;
    return;
  }
  if (threadIdx.x == 0) prefetch_to_l1((args.weights + choice).data);
  slice.project_up(x, inner);
  __syncthreads();
  if (threadIdx.x < kSlice) {
    float gate = 0, up = 0;
    for (const auto& part : inner) gate += part[threadIdx.x], up += part[kSlice + threadIdx.x];
    const float value =
        SwiGlu<float>(gate, up, args.limit).value * load_element(args.weights, choice);
    activated[threadIdx.x] = threadIdx.x < slice.columns ? value : 0;
  }
  __syncthreads();
  slice.project_down(activated, out);
}

}  // namespace

void run_gpu(const FewTokens& step, const Gpu& gpu) {
  const int slices = ceil_div(step.width, kSlice), choices = step.tokens * step.k;
  float* partials = gpu.scratch<float>(int64_t{choices} * slices * step.hidden);
  dispatch_half(step.x.dtype, [&](auto tag) {
    launch(few_tokens_kernel<typename decltype(tag)::type>, gpu, {dim3(slices, choices), kThreads},
           step, partials);
  });
  sum_partials(gpu, {{partials, step.y, step.hidden, step.k * slices, step.tokens}});
}

}  // namespace paddle_ops
