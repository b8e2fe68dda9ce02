// The router and its gradient. A warp takes a token, and keeps its experts' ranks in shared memory,
// where lane l looks after experts l, l + 32, and so on.

#include "common/cuda/cache_policy.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "moe/args.h"

namespace paddle_ops {
namespace {

constexpr int kWarps = 4;

template <typename T>
struct TokenLogits {
  const T* values;
  Scorer<float> scorer;

  __device__ __forceinline__ TokenLogits(const Router& router, int64_t token)
      : values(router.logits.as<T>() + token * router.experts), scorer{router.scoring} {
    if (router.scoring != Scoring::kSoftmax || router.is_plain) return;
    float largest = -INFINITY, total = 0;
#pragma unroll 4
    for (int e = threadIdx.x; e < router.experts; e += kWarpSize) largest = fmaxf(largest, at(e));
    largest = warp_max(largest);
#pragma unroll 4
    for (int e = threadIdx.x; e < router.experts; e += kWarpSize) total += expf(at(e) - largest);
    scorer = {router.scoring, largest, warp_sum(total)};
  }

  __device__ __forceinline__ float at(int expert) const { return float(values[expert]); }
  __device__ __forceinline__ float score(int expert) const { return scorer(at(expert)); }
};

// Returns the position of the highest rank, the first of equals, and sets that rank to zero.
__device__ __forceinline__ int take_best(uint32_t* ranks, int count) {
  uint32_t best = 0, where = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kWarpSize) {
    if (const uint32_t rank = ranks[i]; rank > best) best = rank, where = i;
  }
  const bool leads = best == __reduce_max_sync(kAllLanes, best);
  const uint32_t first = __reduce_min_sync(kAllLanes, leads ? where : ~0u);
  if (first % kWarpSize == threadIdx.x) ranks[first] = 0;
  return first;
}

__device__ __forceinline__ void keep_top_groups(const Route& step, uint32_t* ranks) {
  uint32_t* group_ranks = ranks + step.experts;
  const int size = step.experts / step.groups;
  __syncwarp();
  for (int g = threadIdx.x; g < step.groups; g += kWarpSize) {
    group_ranks[g] = rank_of_group<float>(ranks + g * size, size);
  }
  for (int i = 0; i < step.top_groups; ++i) take_best(group_ranks, step.groups);
  __syncwarp();
  for (int e = threadIdx.x; e < step.experts; e += kWarpSize) {
    if (group_ranks[e / size] != 0) ranks[e] = step.masks_with_zero ? rank_of(0.f) : 0;
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize, PADDLE_OPS_HOPPER_CODE ? 16 : 1)
    route_kernel(const Route step) {
  extern __shared__ uint32_t memory[];
  uint32_t* ranks = memory + threadIdx.y * (step.experts + step.groups + step.k);
  uint32_t* ids = ranks + step.experts + step.groups;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= step.tokens) return;
  TokenLogits<T> logits(step, token);
#pragma unroll 4
  for (int e = threadIdx.x; e < step.experts; e += kWarpSize) {
    ranks[e] =
        rank_of(step.is_plain ? logits.at(e)
                              : logits.score(e) + (step.bias ? load_element(step.bias, e) : 0.f));
  }
  if (step.top_groups < step.groups) keep_top_groups(step, ranks);

  for (int j = 0; j < step.k; ++j) {
    const int best = take_best(ranks, step.experts);
    if (j % kWarpSize == threadIdx.x) ids[j] = best;
    if (j == 0 && step.is_plain) logits.scorer.largest = logits.at(best);
  }
  float sum = 0;
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) sum += logits.score(ids[j]);
  sum = warp_sum(sum);
  const Weighting<float> weighting{step.renormalize, float(step.scale)};
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) {
    step.ids[token * step.k + j] = ids[j];
    step.weights.as<float>()[token * step.k + j] = weighting.weight(logits.score(ids[j]), sum);
  }
}

template <typename T>
__device__ __forceinline__ void plain_backward(const RouteBackward& step, int64_t token) {
  const int64_t first = token * step.k;
  const float *weights = step.weights.as<float>() + first,
              *dweights = step.dweights.as<float>() + first;
  T* dlogits = step.dlogits.as<T>() + token * step.experts;
  if (threadIdx.x == 0) prefetch_to_l1(step.ids + first);
  for (int e = threadIdx.x; e < step.experts; e += kWarpSize) dlogits[e] = T(0.f);
  float dot = 0;
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) dot += weights[j] * dweights[j];
  dot = warp_sum(dot);
  __syncwarp();
  const Weighting<float> weighting{true, float(step.scale)};
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) {
    dlogits[step.ids[first + j]] = T(weighting.logit_gradient(weights[j], dweights[j], dot));
  }
}

template <typename T>
__global__ void route_backward_kernel(const RouteBackward step) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= step.tokens) return;
  if (step.is_plain) return plain_backward<T>(step, token);
  const TokenLogits<T> logits(step, token);
  const int* ids = step.ids + token * step.k;
  const float* dweights = step.dweights.as<float>() + token * step.k;
  Floats<2> sums{};
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) {
    sums += Floats<2>{1, dweights[j]} * logits.score(ids[j]);
  }
  sums = warp_sum(sums);
  const float sum = sums[0], dot = sums[1];

  const Weighting<float> weighting{step.renormalize, float(step.scale)};
  const auto through_total = [&](int e) {
    const bool counts = step.scoring == Scoring::kSoftmax && !step.renormalize;
    return counts ? -logits.score(e) * dot * weighting.scale : 0.f;
  };
  T* dlogits = step.dlogits.as<T>() + token * step.experts;
  for (int e = threadIdx.x; e < step.experts; e += kWarpSize) dlogits[e] = T(through_total(e));
  __syncwarp();
  for (int j = threadIdx.x; j < step.k; j += kWarpSize) {
    const float slope = logits.scorer.slope(logits.at(ids[j]));
    dlogits[ids[j]] =
        T(through_total(ids[j]) + weighting.score_gradient(dweights[j], dot, sum) * slope);
  }
}

}  // namespace

void run_gpu(const Route& step, const Gpu& gpu) {
  const int bytes = (step.experts + step.groups + step.k) * sizeof(uint32_t);
  const int warps = std::min(kWarps, gpu.shared_bytes_per_block / bytes);
  dispatch_float(step.logits.dtype, [&](auto tag) {
    launch(route_kernel<typename decltype(tag)::type>, gpu,
           {dim3(ceil_div(step.tokens, warps)), dim3(kWarpSize, warps), size_t(warps * bytes)},
           step);
  });
}

void run_gpu(const RouteBackward& step, const Gpu& gpu) {
  dispatch_float(step.logits.dtype, [&](auto tag) {
    launch(route_backward_kernel<typename decltype(tag)::type>, gpu,
           {dim3(ceil_div(step.tokens, kWarps)), dim3(kWarpSize, kWarps)}, step);
  });
}

}  // namespace paddle_ops
