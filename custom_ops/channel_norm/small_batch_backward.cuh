// The commonest small backward call, with nothing left to decide: batch norm in training, on whole
// vectors, with float32 parameters and no activation. It ends 0.5 µs before small_backward.
#pragma once

#include "channel_norm/small_plan.cuh"

namespace paddle_ops {

template <typename T>
struct SmallBatch {
  static constexpr int kMostWarps = 16;

  const T *x, *dy;
  const float *mean, *rstd, *mean_rest, *weight;
  uint32_t pieces, spatial, run_gap;
  Divisor run_pieces;
  float inverse_size;
  T* dx;
  float *dweight, *dbias;
};

// A block for each channel. Where SMs are left over, twin blocks both sum it, and each writes half.
template <typename T, bool kTwins>
__global__ void __launch_bounds__(SmallBatch<T>::kMostWarps* kWarpSize, 1)
    small_batch_backward(const __grid_constant__ SmallBatch<T> args) {
  constexpr int kVector = kVectorLength<T>, kDepth = SmallPlan::depth(true);
  const uint32_t c = blockIdx.x, lane = threadIdx.x % kWarpSize;

  // Loads of this kind keep their order, so none is put off until the sums are known.
  const auto read = [&](const float* from) {
    float value;
    asm volatile("ld.relaxed.cta.global.f32 %0, [%1];" : "=f"(value) : "l"(from + c));
    return value;
  };
  Channel<float> channel;
  if (args.mean_rest) channel.mean_rest = read(args.mean_rest);
  channel.weight = read(args.weight);
  channel.rstd = read(args.rstd);
  channel.mean = read(args.mean);

  uint32_t offsets[kDepth];
  bool inside[kDepth];
  Packed<T, kVector> packed_x[kDepth] = {}, packed_dy[kDepth] = {};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const uint32_t index = threadIdx.x + (kTwins ? k ^ blockIdx.y : k) * blockDim.x;
    inside[k] = index < args.pieces;
    offsets[k] = c * args.spatial + index * kVector + index / args.run_pieces * args.run_gap;
    if (inside[k]) packed_x[k] = load<kVector>(args.x + offsets[k]);
    if (inside[k]) packed_dy[k] = load<kVector>(args.dy + offsets[k]);
  }
  __shared__ __align__(16) float of_warp[2 * SmallBatch<T>::kMostWarps];
  if (threadIdx.x < kWarpSize && lane / 2 >= blockDim.x / kWarpSize) of_warp[lane] = 0;

  Floats<kVector> deviations[kDepth], dy[kDepth];
  Floats<2> sums = {-0.f, -0.f};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    deviations[k] = widen(packed_x[k]) - channel.mean;
    dy[k] = widen(packed_dy[k]);
    sums += Floats<2>{sum(dy[k]), sum(deviations[k] * dy[k])};
  }
  // Each half of a warp adds up one of the two sums.
  const bool second = lane >= 16;
  const float received = __shfl_xor_sync(kAllLanes, second ? sums[0] : sums[1], 16);
  const float of_half = warp_sum((second ? sums[1] : sums[0]) + received, 16);
  if (lane % 16 == 0) of_warp[threadIdx.x / 16] = of_half;
  __syncthreads();
  const Floats<8> four = widen(load<8>(of_warp + lane % 4 * 8));
  sums = warp_sum(
      Floats<2>::from([&](int i) { return (four[i] + four[i + 2]) + (four[i + 4] + four[i + 6]); }),
      4);

  sums[1] = channel.normalised(sums[0], sums[1]);
  const float share = channel.weight * args.inverse_size;
  channel.follow_statistics(sums[0] * share, sums[1] * share);
#pragma unroll
  for (int k = 0; k < (kTwins ? 1 : kDepth); ++k) {
    const auto dx = narrow<T>(Floats<kVector>::from([&](int i) {
      return dy[k][i] * channel.scale() + (deviations[k][i] * channel.slope + channel.offset);
    }));
    // A branch here would make each store wait for the other's arithmetic.
    asm volatile(
        "{ .reg .pred inside; setp.ne.b32 inside, %5, 0;"
        " @inside st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(args.dx + offsets[k]),
        "r"(dx.words[0]), "r"(dx.words[1]), "r"(dx.words[2]), "r"(dx.words[3]),
        "r"(int{inside[k]}));
  }
  if ((threadIdx.x | blockIdx.y) != 0) return;
  args.dweight[c] = sums[1];
  args.dbias[c] = sums[0];
}

// Returns false, with nothing launched, if the call is of another kind.
template <typename T, typename Pass>
bool try_small_batch_backward(const SmallPlan& plan, const Pass& pass, const Job& job) {
  const auto is_float32 = [](Buffer buffer) { return buffer && buffer.dtype == DType::kFloat32; };
  const bool plain = pass.activation == Activation::kNone && !pass.frozen && pass.output &&
                     is_float32(pass.weight) && is_float32(pass.dweight) && is_float32(pass.dbias);
  const bool fits = plan.vector == job.vector && plan.group_warps <= SmallBatch<T>::kMostWarps;
  if (!job.shape.across_samples || !plain || !fits) return false;
  const SmallBatch<T> args{pass.inputs[0].template as<T>(),
                           pass.inputs[1].template as<T>(),
                           pass.mean,
                           pass.rstd,
                           pass.mean_rest,
                           pass.weight.template as<float>(),
                           plan.pieces,
                           plan.spatial,
                           plan.run_gap,
                           plan.run_pieces,
                           pass.inverse_size,
                           pass.output.template as<T>(),
                           pass.dweight.template as<float>(),
                           pass.dbias.template as<float>()};
  const bool twins = 2 * job.shape.channels <= job.gpu.sm_count;
  launch(twins ? small_batch_backward<T, true> : small_batch_backward<T, false>, job.gpu,
         {dim3(job.shape.channels, 1 + twins), plan.shape.block}, args);
  return true;
}

}  // namespace paddle_ops
