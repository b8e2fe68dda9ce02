// The commonest small forward call of instance norm, with nothing left to decide: planes of whole
// or half vectors, and no activation. It ends 0.6 µs or more before small_forward.
#pragma once

#include "channel_norm/small_plan.cuh"
#include "common/cuda/straight_code.cuh"

namespace paddle_ops {

// The first needed first.
template <typename T, typename P>
struct SmallPlanes {
  const T* x;
  const P *weight, *bias;
  uint32_t spatial, channels;
  float share, epsilon;
  T* y;
  float *mean, *rstd, *mean_rest;
};

// kLanes of a block's threads take a plane, and each kDepth pieces of it.
template <int kLanesOfPlane, int kPieces, int kBlock>
struct PlaneCut {
  static constexpr int kLanes = kLanesOfPlane, kDepth = kPieces, kThreads = kBlock;
  static constexpr int kPlanes = kThreads / kLanes;
  static_assert(kLanes <= kWarpSize || kPlanes == 1);
};

template <int kLanes>
__device__ __forceinline__ Floats<2> sum_in_plane(Floats<2> sums) {
  sums = warp_sum(sums, kLanes < kWarpSize ? kLanes : kWarpSize);
  if constexpr (kLanes > kWarpSize) {
    constexpr int kWarps = kLanes / kWarpSize;
    __shared__ Packed<float, 2 * kWarps> of_warp;
    float* own = reinterpret_cast<float*>(&of_warp) + threadIdx.x / kWarpSize * 2;
    if (threadIdx.x % kWarpSize == 0) store(own, narrow<float>(sums));
    __syncthreads();
    const Floats<2 * kWarps> all = widen(Packed<float, 2 * kWarps>(of_warp));
    sums = Floats<2>::from([&](int which) {
      return sum(Floats<kWarps>::from([&](int warp) { return all[2 * warp + which]; }));
    });
  }
  return sums;
}

// The grid is [channels, samples].
template <typename T, typename P, int kVector, typename Cut>
__global__ void __launch_bounds__(Cut::kThreads)
    small_instance_forward(const SmallPlanes<T, P> args) {
  constexpr int kLanes = Cut::kLanes, kDepth = Cut::kDepth, kStep = kLanes * kVector;
  const uint32_t channel = blockIdx.x * Cut::kPlanes + threadIdx.x / kLanes;
  const uint32_t plane = blockIdx.y * args.channels + channel;
  const uint32_t first = threadIdx.x % kLanes * kVector, offset = plane * args.spatial + first;
  const bool active = Cut::kPlanes == 1 || channel < args.channels;
  const auto has = [&](int k) { return active && first + k * kStep < args.spatial; };

  Packed<T, kVector> packed[kDepth] = {};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (has(k)) packed[k] = load<kVector>(args.x + offset + k * kStep);
  }
  const float weight = load_now_if(active && args.weight, args.weight + channel, 1);
  const float bias = load_now_if(active && args.bias, args.bias + channel, 0);

  Floats<kVector> deviations[kDepth];
#pragma unroll
  for (int k = 0; k < kDepth; ++k) deviations[k] = widen(packed[k]);
  float origin = 0, shift, variance;
  // Returns whether the variance has lost more than two bits.
  const auto measure = [&] {
    Floats<2> sums = {-0.f, -0.f};
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      sums += Floats<2>{sum(deviations[k]), sum(deviations[k] * deviations[k])};
    }
    const Floats<2> means = sum_in_plane<kLanes>(sums) * args.share;
    shift = means[0];
    variance = means[1] - shift * shift;
    return variance < means[1] / 4;
  };
  const auto write = [&] {
    const float rstd = inverse_sqrt(variance + args.epsilon), scale = rstd * weight;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      store_if(has(k), args.y + offset + k * kStep, deviations[k] * scale + (bias - shift * scale));
    }
    const bool leads = active && first == 0 && args.mean;
    const float mean = origin + shift;
    store_if(leads, args.mean + plane, Floats<1>{mean});
    store_if(leads, args.rstd + plane, Floats<1>{rstd});
    store_if(leads, args.mean_rest + plane, Floats<1>{(origin - mean) + shift});
  };

  // The sums are taken about zero, and if that cancels, twice more about the mean. Planes that
  // share a warp go along, but do not move, so that their bits do not depend on each other.
  bool cancels = measure();
  if (__builtin_expect(kLanes < kWarpSize ? !__any_sync(kAllLanes, cancels) : !cancels, 1)) {
    return write();
  }
#pragma unroll 1
  for (int tries = 0; tries < 2; ++tries) {
    const float moved = cancels ? origin + shift : origin;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) deviations[k] -= has(k) ? moved - origin : 0;
    origin = moved;
    if (kLanes > kWarpSize) __syncthreads();
    cancels = measure();
  }
  if (variance < 0) variance = 0;
  write();
}

template <typename T, typename P, int kVector, typename Cut, typename... Larger>
bool launch_planes(const SmallPlanes<T, P>& args, const Job& job) {
  if (args.spatial > Cut::kLanes * Cut::kDepth * kVector) {
    if constexpr (sizeof...(Larger) > 0) return launch_planes<T, P, kVector, Larger...>(args, job);
    return false;
  }
  const dim3 grid(ceil_div(args.channels, Cut::kPlanes), job.shape.samples);
  launch(small_instance_forward<T, P, kVector, Cut>, job.gpu, {grid, dim3(Cut::kThreads)}, args);
  return true;
}

// Returns false, with nothing launched, if the call is of another kind.
template <typename T, typename Pass>
bool try_small_instance_forward(const SmallPlan& plan, const Pass& pass, const Job& job) {
  const ChannelShape& x = job.shape;
  const bool plain = pass.activation == Activation::kNone && !pass.mean == !pass.mean_rest;
  if (x.across_samples || x.group_channels > 1 || !plain || plan.vector == 1) return false;
  const auto launch_for = [&](auto tag, auto vector) {
    using P = typename decltype(tag)::type;
    const SmallPlanes<T, P> args{pass.inputs[0].template as<T>(),
                                 pass.weight.template as<P>(),
                                 pass.bias.template as<P>(),
                                 plan.spatial,
                                 uint32_t(x.channels),
                                 1 / plan.group_size,
                                 pass.epsilon,
                                 pass.output.template as<T>(),
                                 pass.mean,
                                 pass.rstd,
                                 pass.mean_rest};
    return launch_planes<T, P, vector(), PlaneCut<4, 1, 256>, PlaneCut<8, 1, 128>,
                         PlaneCut<32, 1, 128>, PlaneCut<32, 4, 128>, PlaneCut<64, 4, 64>>(args,
                                                                                          job);
  };
  const bool wide = (pass.weight ? pass.weight : pass.bias).dtype == DType::kFloat32;
  // The shortest planes are spread over four lanes.
  const bool whole = plan.vector == job.vector && plan.spatial > 2 * job.vector;
  bool launched = false;
  dispatch_int<kVectorLength<T>, kVectorLength<T> / 2>(
      job.vector / (whole ? 1 : 2), [&](auto vector) {
        launched = wide ? launch_for(Tag<float>(), vector) : launch_for(Tag<T>(), vector);
      });
  return launched;
}

}  // namespace paddle_ops
