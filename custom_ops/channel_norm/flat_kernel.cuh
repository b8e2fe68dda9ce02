// Group norm of [samples, channels], where every element has parameters of its own. A thread keeps
// those of one piece in registers, and their gradients too, while it walks over the samples.
#pragma once

#include "channel_norm/pieces.cuh"

namespace paddle_ops {

struct FlatPlan {
  static constexpr int kMostThreads = 512;

  uint32_t samples, channels, group_channels;
  Divisor groups;
  Divisor lanes;  // threads on one group: a power of two, or a multiple of 32
  uint32_t block_groups;
  uint32_t parts;  // a thread takes every n-th sample, and leaves a row of partial gradients
  Launch shape;

  static bool suits(const ChannelShape& x, int vector) {
    return !x.across_samples && x.spatial == 1 && x.group_channels % vector == 0 &&
           x.group_channels / vector <= kMostThreads;
  }

  explicit FlatPlan(const Job& job) {
    samples = job.shape.samples;
    channels = job.shape.channels;
    group_channels = job.shape.group_channels;
    groups = job.shape.groups();
    lanes = whole_lanes(group_channels / job.vector);
    block_groups = std::max<int>(128 / lanes.value, 1);
    const int64_t wanted_threads = job.gpu.sm_count * (job.inputs == 1 ? 1024 : 512);
    parts = std::clamp<int64_t>(wanted_threads / groups.value / lanes.value, 1, samples);
    shape = {dim3(ceil_div(parts * groups.value, block_groups)), dim3(block_groups * lanes.value)};
  }
};

template <typename T, typename Pass>
__global__ void __launch_bounds__(FlatPlan::kMostThreads)
    flat_kernel(const __grid_constant__ Pass pass, const __grid_constant__ FlatPlan plan) {
  constexpr int kVector = kVectorLength<T>;
  const uint32_t place = blockIdx.x * plan.block_groups + threadIdx.x / plan.lanes;
  const uint32_t part = place / plan.groups, group = place % plan.groups;
  const uint32_t lane = threadIdx.x % plan.lanes;
  const uint32_t column = group * plan.group_channels + lane * kVector;
  const bool active = part < plan.parts && lane * kVector < plan.group_channels;

  Packed<T, kVector> ahead[Pass::kInputs] = {};
  const auto read = [&](uint32_t sample) {
    if (!active || sample >= plan.samples) return;
#pragma unroll
    for (int input = 0; input < Pass::kInputs; ++input) {
      const T* from = pass.inputs[input].template as<T>();
      ahead[input] = load<kVector>(from + int64_t{sample} * plan.channels + column);
    }
  };
  read(part);
  Channel<float> parameters[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    load_parameters(parameters[i], pass.weight, pass.bias, active ? column + i : 0);
  }

  GradientSums gradients[kVector] = {};
  for (uint32_t first = 0; first < plan.samples; first += plan.parts) {
    const uint32_t sample = first + part;
    const bool counts = active && sample < plan.samples;
    const Site site{sample, column, sample * plan.groups.value + group, lane == 0};
    const Floats<kVector> x = widen(ahead[0]);
    Floats<kVector> dz = widen(ahead[Pass::kInputs - 1]);
    typename Pass::State statistics;
    if (!Pass::kFindsMean && counts) statistics = pass.prepare(site);
    read(sample + plan.parts);
    const auto channel = [&](int i) {
      Channel<float> own = statistics;
      own.weight = parameters[i].weight;
      own.bias = parameters[i].bias;
      return own;
    };

    typename Pass::Total total{};
    if constexpr (Pass::kFindsMean) {
      statistics.mean = median(x[0], x[1], x[2]);
      Floats<2> sums = {};
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums += pass.terms(Activation::kNone, statistics, x[i], 0);
      if (counts) total = pass.total(statistics, sums, kVector);
    } else if (counts) {
      dispatch_activation(pass.activation, [&](auto activation) {
        dz = Floats<kVector>::from([&](int i) { return channel(i).dz(activation, x[i], dz[i]); });
      });
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const GradientSums own =
            pass.total(statistics, pass.terms(Activation::kNone, statistics, x[i], dz[i]), 1);
        gradients[i].add(own);
        total.add({parameters[i].weight * own.dz, parameters[i].weight * own.dz_normalised});
      }
    }
    total = merge_threads(total, plan.lanes.value, lane);
    if (plan.lanes.value > kWarpSize) __syncthreads();
    if (!counts || !pass.output) continue;

    pass.finish(site, statistics, total);
    dispatch_activation(Pass::kFindsMean ? pass.activation : Activation::kNone, [&](auto applied) {
      const auto results = Floats<kVector>::from(
          [&](int i) { return pass.result(applied, channel(i), x[i], dz[i]); });
      store(pass.output.template as<T>() + int64_t{sample} * plan.channels + column,
            narrow<T>(results), CachePolicy(false));
    });
  }
  if constexpr (!Pass::kFindsMean) {
    if (!active) return;
#pragma unroll
    for (int i = 0; i < kVector; ++i) pass.record(part, column + i, gradients[i]);
  }
}

}  // namespace paddle_ops
