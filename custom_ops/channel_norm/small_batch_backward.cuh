// The commonest small backward calls, with nothing left to decide: batch norm in training, with
// float32 parameters and no activation. They end 0.5 µs or more before small_backward.
#pragma once

#include "channel_norm/small_plan.cuh"
#include "common/cuda/straight_code.cuh"

namespace paddle_ops {

// The first needed first.
template <typename T, typename Layout>
struct SmallBatch {
  const T *x, *dy;
  Layout layout;
  const float *mean, *rstd, *mean_rest, *weight;
  float inverse_size;
  T* dx;
  float *dweight, *dbias;
};

// One thread's pieces of one channel. A piece that is not inside repeats one that is.
template <typename T, int kVector, int kDepth>
struct BatchPieces {
  uint32_t offsets[kDepth];
  bool inside[kDepth];
  Channel<float> channel;
  Floats<kVector> deviations[kDepth], dy[kDepth];

  // Returns Σ dy and Σ dy · (x − mean).
  template <typename Args>
  __device__ __forceinline__ Floats<2> read(const Args& args, uint32_t c) {
    Packed<T, kVector> packed_x[kDepth], packed_dy[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      packed_x[k] = load<kVector>(args.x + offsets[k]);
      packed_dy[k] = load<kVector>(args.dy + offsets[k]);
    }
    // As a predicate of the load, this test would make x wait for the later arguments.
    if (args.mean_rest) channel.mean_rest = load_now_if(true, args.mean_rest + c, 0);
    channel.weight = load_now_if(true, args.weight + c, 0);
    channel.rstd = load_now_if(true, args.rstd + c, 0);
    channel.mean = load_now_if(true, args.mean + c, 0);
    Floats<2> sums = {-0.f, -0.f};
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      deviations[k] = widen(packed_x[k]) - channel.mean;
      dy[k] = widen(packed_dy[k]);
      const Floats<2> of_piece = {sum(dy[k]), sum(deviations[k] * dy[k])};
      if (inside[k]) sums += of_piece;
    }
    return sums;
  }

  // The first kWritten pieces of dx, from the whole channel's sums.
  template <int kWritten, typename Args>
  __device__ __forceinline__ void write(const Args& args, uint32_t c, Floats<2> sums, bool leads) {
    sums[1] = channel.normalised(sums[0], sums[1]);
    const float share = channel.weight * args.inverse_size;
    channel.follow_statistics(sums[0] * share, sums[1] * share);
#pragma unroll
    for (int k = 0; k < kWritten; ++k) {
      store_if(inside[k], args.dx + offsets[k],
               dy[k] * channel.scale() + (deviations[k] * channel.slope + channel.offset));
    }
    if (!leads) return;
    args.dweight[c] = sums[1];
    args.dbias[c] = sums[0];
  }
};

// Of a channel that is a run of whole vectors in each sample.
struct BatchRuns {
  static constexpr int kMostWarps = 16;

  uint32_t pieces, spatial, run_gap;
  Divisor run_pieces;
};

// A block for each channel. Where SMs are left over, twin blocks both sum it, and each writes half.
template <typename T, bool kTwins>
__global__ void __launch_bounds__(BatchRuns::kMostWarps* kWarpSize, 1)
    small_batch_backward(const SmallBatch<T, BatchRuns> args) {
  constexpr int kVector = kVectorLength<T>, kDepth = SmallPlan::depth(true);
  const BatchRuns& runs = args.layout;
  const uint32_t c = blockIdx.x, twin = kTwins ? blockIdx.y : 0, lane = threadIdx.x % kWarpSize;
  BatchPieces<T, kVector, kDepth> own;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const uint32_t wanted = threadIdx.x + (k ^ twin) * blockDim.x;
    const uint32_t index = min(wanted, runs.pieces - 1);
    own.inside[k] = wanted < runs.pieces;
    own.offsets[k] = c * runs.spatial + index * kVector + index / runs.run_pieces * runs.run_gap;
  }
  Floats<2> sums = own.read(args, c);

  __shared__ __align__(16) float of_warp[2 * BatchRuns::kMostWarps];
  if (threadIdx.x < kWarpSize && lane / 2 >= blockDim.x / kWarpSize) of_warp[lane] = 0;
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
  own.template write<kTwins ? 1 : kDepth>(args, c, sums, (threadIdx.x | twin) == 0);
}

// Of an x with no spatial axes.
struct BatchRows {
  uint32_t samples, channels;
};

// A block is one warp: kLanes threads on each of a few adjacent channels, which share sectors.
template <typename T, int kLanes, int kDepth>
__global__ void __launch_bounds__(kWarpSize)
    small_flat_batch_backward(const SmallBatch<T, BatchRows> args) {
  constexpr int kChannels = kWarpSize / kLanes;
  const auto [samples, channels] = args.layout;
  const uint32_t wanted = blockIdx.x * kChannels + threadIdx.x % kChannels;
  const uint32_t c = min(wanted, channels - 1), first = threadIdx.x / kChannels;
  BatchPieces<T, 1, kDepth> own;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    own.inside[k] = wanted < channels && first + k * kLanes < samples;
    own.offsets[k] = min(first + k * kLanes, samples - 1) * channels + c;
  }
  Floats<2> sums = own.read(args, c);
#pragma unroll
  for (int step = kWarpSize / 2; step >= kChannels; step /= 2) {
    sums += Floats<2>::from([&](int i) { return __shfl_xor_sync(kAllLanes, sums[i], step); });
  }
  own.template write<kDepth>(args, c, sums, first == 0 && wanted < channels);
}

// Returns false, with nothing launched, if the call is of another kind.
template <typename T, typename Pass>
bool try_small_batch_backward(const SmallPlan& plan, const Pass& pass, const Job& job) {
  const auto is_float32 = [](Buffer buffer) { return buffer && buffer.dtype == DType::kFloat32; };
  const bool plain = pass.activation == Activation::kNone && !pass.frozen && pass.output &&
                     is_float32(pass.weight) && is_float32(pass.dweight) && is_float32(pass.dbias);
  if (!job.shape.across_samples || !plain) return false;
  const auto run = [&](auto kernel, const Launch& shape, auto layout) {
    launch(kernel, job.gpu, shape,
           {pass.inputs[0].template as<T>(), pass.inputs[1].template as<T>(), layout, pass.mean,
            pass.rstd, pass.mean_rest, pass.weight.template as<float>(), pass.inverse_size,
            pass.output.template as<T>(), pass.dweight.template as<float>(),
            pass.dbias.template as<float>()});
    return true;
  };

  const uint32_t samples = job.shape.samples, channels = job.shape.channels;
  if (plan.spatial == 1 && samples <= 16 * 8) {
    const bool few = samples <= 8 * 4;
    return run(few ? small_flat_batch_backward<T, 8, 4> : small_flat_batch_backward<T, 16, 8>,
               {dim3(ceil_div(channels, kWarpSize / (few ? 8 : 16))), dim3(kWarpSize)},
               BatchRows{samples, channels});
  }
  if (plan.vector != job.vector || plan.group_warps > BatchRuns::kMostWarps) return false;
  const bool twins = 2 * job.shape.channels <= job.gpu.sm_count;
  return run(twins ? small_batch_backward<T, true> : small_batch_backward<T, false>,
             {dim3(channels, 1 + twins), plan.shape.block},
             BatchRuns{plan.pieces, plan.spatial, plan.run_gap, plan.run_pieces});
}

}  // namespace paddle_ops
