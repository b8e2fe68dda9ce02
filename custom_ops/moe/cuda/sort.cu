// Sorts the choices by expert, by counting. Each block takes a chunk of them, and each of its warps
// a segment of that. A choice's row is the number of choices before it: those of lower experts, and
// those of its own in earlier chunks, segments and lanes. With several chunks, a first kernel
// counts each.

#include <algorithm>

#include "common/cuda/cache_policy.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "moe/args.h"

namespace paddle_ops {
namespace {

struct Params : Sort {
  int buckets;  // the experts, and one for the choices of none
  int segment;
  int* chunk_counts;  // [chunks, buckets]; null if there is one chunk
};

// Calls f(choice, bucket) with the whole warp. Past the end, the bucket is −1.
template <typename F>
__device__ __forceinline__ void for_own_choices(const Params& p, F f) {
  constexpr int kAtOnce = 4;
  const int first = (blockIdx.x * blockDim.y + threadIdx.y) * p.segment;
  const int end = min(first + p.segment, p.choices);
  for (int start = first; start < end; start += kAtOnce * kWarpSize) {
    int buckets[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = start + i * kWarpSize + threadIdx.x;
      const uint64_t id = p.ids.index_at(min(choice, end - 1));
      if (p.weights) prefetch_to_l1((p.weights + min(choice, end - 1)).data);
      buckets[i] = choice >= end ? -1 : id < p.experts ? int(id) : p.experts;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) f(start + i * kWarpSize + threadIdx.x, buckets[i]);
  }
}

template <typename F>
__device__ __forceinline__ void share_in_block(int count, F f) {
  for (int i = threadIdx.y * kWarpSize + threadIdx.x; i < count; i += blockDim.y * kWarpSize) f(i);
  __syncthreads();
}

__device__ __forceinline__ void count_segment(const Params& p, int* counts) {
  for_own_choices(p, [&](int, int bucket) {
    if (bucket >= 0) atomicAdd(&counts[bucket], 1);
  });
  __syncthreads();
}

__global__ void count_kernel(const Params p) {
  extern __shared__ int counts[];
  share_in_block(p.buckets, [&](int i) { counts[i] = 0; });
  count_segment(p, counts);
  share_in_block(p.buckets, [&](int i) { p.chunk_counts[blockIdx.x * p.buckets + i] = counts[i]; });
}

// Replaces each bucket's size by its first row. By one warp.
__device__ __forceinline__ void scan_buckets(int* sizes, int buckets) {
  for (int first = 0, before = 0; first < buckets; first += kWarpSize) {
    const int i = first + threadIdx.x, size = i < buckets ? sizes[i] : 0;
    const int end = before + warp_prefix_sum(size);
    if (i < buckets) sizes[i] = end - size;
    before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

__global__ void place_kernel(const Params p) {
  extern __shared__ int memory[];
  int *starts = memory, *of_warps = memory + p.buckets, *own = of_warps + threadIdx.y * p.buckets;
  share_in_block(blockDim.y * p.buckets, [&](int i) { of_warps[i] = 0; });
  count_segment(p, own);
  share_in_block(p.buckets, [&](int bucket) {
    int before = 0, later = 0;
    constexpr int kAtOnce = 32;
    for (int first = 0; p.chunk_counts && first < gridDim.x; first += kAtOnce) {
#pragma unroll
      for (int chunk = first; chunk < first + kAtOnce; ++chunk) {
        const int count = chunk < gridDim.x ? p.chunk_counts[chunk * p.buckets + bucket] : 0;
        before += chunk < blockIdx.x ? count : 0, later += chunk > blockIdx.x ? count : 0;
      }
    }
    for (int warp = 0; warp < blockDim.y; ++warp) {
      const int count = of_warps[warp * p.buckets + bucket];
      of_warps[warp * p.buckets + bucket] = before, before += count;
    }
    starts[bucket] = before + later;
    if (blockIdx.x == 0 && bucket < p.experts) p.sizes[bucket] = before + later;
  });
  if (threadIdx.y == 0) scan_buckets(starts, p.buckets);
  __syncthreads();

  for_own_choices(p, [&](int choice, int bucket) {
    const unsigned equal = __match_any_sync(kAllLanes, bucket);
    const int earlier = __popc(equal & ((1u << threadIdx.x) - 1));
    const int row = bucket < 0 ? 0 : starts[bucket] + own[bucket] + earlier;
    __syncwarp();
    if (bucket >= 0) {
      if (earlier == 0) own[bucket] += __popc(equal);
      p.positions[choice] = bucket < p.experts ? row : -1;
      p.tokens[row] = bucket < p.experts ? choice / p.k : -1;
      if (p.weights) p.row_weights.as<float>()[row] = load_element(p.weights, choice);
    }
    __syncwarp();
  });
}

}  // namespace

void run_gpu(const Sort& step, const Gpu& gpu) {
  constexpr int kMostWarps = 16, kMostCounters = 16 << 10, kUsualSegment = 128;
  Params p{step, step.experts + 1};
  const int warps = std::clamp(ceil_div(step.choices, kWarpSize), 4, kMostWarps);
  const dim3 block(kWarpSize, std::min(warps, kMostCounters / p.buckets));
  const int chunks =
      std::clamp<int>(ceil_div(step.choices, block.y * kUsualSegment), 1, gpu.sm_count);
  p.segment = round_up(ceil_div(step.choices, chunks * block.y), kWarpSize);
  const size_t bytes = p.buckets * sizeof(int);
  if (chunks > 1) {
    p.chunk_counts = gpu.scratch<int>(chunks * p.buckets);
    launch(count_kernel, gpu, {dim3(chunks), block, bytes}, p);
  }
  launch(place_kernel, gpu, {dim3(chunks), block, (block.y + 1) * bytes}, p);
}

}  // namespace paddle_ops
