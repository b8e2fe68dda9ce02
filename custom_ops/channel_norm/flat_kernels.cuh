// Group norm of [samples, channels], where every element has parameters of its own. A thread keeps
// those of one piece in registers, and in backward their gradients too, for several samples.
#pragma once

#include "channel_norm/schedule.cuh"

namespace paddle_ops {

// A block is [pieces of some whole groups, samples]. The grid is [parts, strips], flattened.
struct FlatPlan {
  static constexpr int kMostThreads = 512;

  uint32_t samples, channels, groups, group_channels;
  Divisor lanes;  // threads on one group: a power of two, or a multiple of 32
  Divisor strips;
  uint32_t strip_groups;
  uint32_t parts;  // blocks on one strip. In backward each leaves a row of partial gradients.
  uint32_t step;   // from a thread's sample to its next
  int vector;      // elements in a piece
  Launch shape;

  // Samples that a thread reads at once.
  __host__ __device__ static constexpr int depth(bool whole_vectors) {
    return whole_vectors ? 2 : 4;
  }

  static bool suits(const ChannelShape& x, int whole_vector) {
    return !x.across_samples && x.spatial == 1 &&
           x.group_channels / piece_length(x.group_channels, whole_vector) <= kMostThreads;
  }

  explicit FlatPlan(const Job& job) {
    samples = job.shape.samples;
    channels = job.shape.channels;
    groups = job.shape.groups();
    group_channels = job.shape.group_channels;
    vector = piece_length(group_channels, job.vector);
    lanes = whole_lanes(group_channels / vector);
    strip_groups = std::clamp<int64_t>(kWarpSize / lanes.value, 1, next_power_of_two(groups));
    strips = ceil_div(groups, strip_groups);
    const bool forward = job.inputs == 1;
    const int columns = strip_groups * lanes.value;
    const int most_rows = std::max((forward ? 128 : kMostThreads) / columns, 1);
    const int64_t all_rows = ceil_div(samples, depth(vector == job.vector));
    const int rows =
        std::clamp<int64_t>(next_power_of_two(all_rows), ceil_div(kWarpSize, columns), most_rows);
    parts = ceil_div(all_rows, rows);
    if (!forward)
      parts =
          std::clamp<int64_t>(job.gpu.sm_count * (vector == 1 ? 2 : 1) / strips.value, 1, parts);
    step = parts * rows;
    shape = {dim3(parts * strips.value), dim3(columns, rows)};
  }
};

// Where the piece in one of a block's columns lies in each sample.
template <typename T, int kVector>
struct FlatColumn {
  uint32_t group, channel;
  bool active, leads;

  __device__ __forceinline__ FlatColumn(const FlatPlan& plan, uint32_t column) {
    const uint32_t within = column % plan.lanes * kVector;
    group = blockIdx.x % plan.strips * plan.strip_groups + column / plan.lanes;
    channel = group * plan.group_channels + within;
    active = group < plan.groups && within < plan.group_channels;
    leads = within == 0;
  }

  __device__ __forceinline__ Site site(const FlatPlan& plan, uint32_t sample) const {
    return {sample, channel, sample * plan.groups + group, leads};
  }

  __device__ __forceinline__ T* in(Buffer like_x, const FlatPlan& plan, uint32_t sample) const {
    return like_x.as<T>() + (uint64_t{sample} * plan.channels + channel);
  }

  __device__ __forceinline__ Floats<kVector> parameter(Buffer from, float absent) const {
    if (!from || !active) return Floats<kVector>::filled(absent);
    return load_parameter<T, kVector>(from, channel);
  }
};

// The whole block must call it. Two sums in a row need slots of their own.
template <int N>
__device__ __forceinline__ Floats<N> sum_in_group(const FlatPlan& plan, Floats<N> values,
                                                  SumSlots<N>& slots) {
  if (plan.lanes.value > kWarpSize) return block_sum(values, slots);
#pragma unroll 1
  for (int step = 1; step < plan.lanes.value; step *= 2) {
    values += Floats<N>::from([&](int i) { return __shfl_xor_sync(kAllLanes, values[i], step); });
  }
  return values;
}

template <typename T, int kVector, typename Pass>
__global__ void __launch_bounds__(FlatPlan::kMostThreads)
    flat_forward(const __grid_constant__ Pass pass, const __grid_constant__ FlatPlan plan) {
  constexpr int kDepth = FlatPlan::depth(kVector == kVectorLength<T>);
  const FlatColumn<T, kVector> column(plan, threadIdx.x);
  const uint32_t first = blockIdx.x / plan.strips * kDepth * blockDim.y + threadIdx.y;
  const auto sample = [&](int k) { return first + k * blockDim.y; };
  const auto has = [&](int k) { return column.active && sample(k) < plan.samples; };

  Packed<T, kVector> x[kDepth] = {};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (has(k)) x[k] = load<kVector>(column.in(pass.inputs[0], plan, sample(k)));
  }
  const Floats<kVector> weight = column.parameter(pass.weight, 1);
  const Floats<kVector> bias = column.parameter(pass.bias, 0);

  __shared__ SumSlots<kDepth> first_slots;
  __shared__ SumSlots<2 * kDepth> second_slots;
  const float size = plan.group_channels;
  const auto own_sums = Floats<kDepth>::from([&](int k) { return sum(widen(x[k])); });
  const Floats<kDepth> origins = sum_in_group(plan, own_sums, first_slots) * reciprocal(size);
  Floats<kVector> deviations[kDepth];
  Floats<2 * kDepth> sums;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    deviations[k] = widen(x[k]) - (column.active ? origins[k] : 0);
    sums[2 * k] = sum(deviations[k]);
    sums[2 * k + 1] = sum(deviations[k] * deviations[k]);
  }
  sums = sum_in_group(plan, sums, second_slots);

#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (!has(k)) return;
    const Moments total{size, origins[k], sums[2 * k], sums[2 * k + 1]};
    Channel<float> channel;
    channel.mean_rest = total.mean_rest();
    pass.adopt(column.site(plan, sample(k)), channel, total.mean(), total.variance());
    const float shift = -total.sum * reciprocal(size) * channel.rstd;
    Floats<kVector> y = (deviations[k] * channel.rstd + shift) * weight + bias;
    dispatch_activation(pass.activation, [&](auto activation) {
      y = Floats<kVector>::from([&](int i) { return activate(activation, y[i]); });
    });
    store(column.in(pass.output, plan, sample(k)), narrow<T>(y));
  }
}

// Adds up the gradients of the block's rows of threads, and records them as one partial row.
template <typename T, typename Pass, int kVector>
__device__ __forceinline__ void record_gradients(const Pass& pass, const FlatPlan& plan,
                                                 const Floats<kVector>& dbias,
                                                 const Floats<kVector>& dweight) {
  constexpr int kAgainstConflicts = 16 / kVector;
  __shared__ GradientSums of_thread[kVector][FlatPlan::kMostThreads + kAgainstConflicts];
  const uint32_t thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kVector; ++i) of_thread[i][thread] = {dbias[i], dweight[i]};
  __syncthreads();
#pragma unroll 1
  for (uint32_t at = thread; at < blockDim.x * kVector; at += blockDim.x * blockDim.y) {
    const FlatColumn<T, kVector> column(plan, at / kVector);
    if (!column.active) continue;
    GradientSums total{};
#pragma unroll 8
    for (uint32_t row = 0; row < blockDim.y; ++row) {
      total.add(of_thread[at % kVector][row * blockDim.x + at / kVector]);
    }
    pass.record(blockIdx.x / plan.strips, column.channel + at % kVector, total);
  }
}

template <typename T, int kVector, typename Pass>
__global__ void __launch_bounds__(FlatPlan::kMostThreads)
    flat_backward(const __grid_constant__ Pass pass, const __grid_constant__ FlatPlan plan) {
  constexpr int kDepth = FlatPlan::depth(kVector == kVectorLength<T>);
  static_assert(kDepth % 2 == 0, "the sums take turns between two sets of slots");
  const FlatColumn<T, kVector> column(plan, threadIdx.x);
  const auto has = [&](uint32_t sample) { return column.active && sample < plan.samples; };

  struct Row {
    Packed<T, kVector> x, dy;
    Channel<float> statistics;
  };
  const auto read = [&](uint32_t sample) -> Row {
    if (!has(sample)) return {};
    return {load<kVector>(column.in(pass.inputs[0], plan, sample)),
            load<kVector>(column.in(pass.inputs[1], plan, sample)),
            pass.statistics(column.site(plan, sample))};
  };
  uint32_t first = blockIdx.x / plan.strips * blockDim.y;
  Row ahead[kDepth];
#pragma unroll
  for (int k = 0; k < kDepth; ++k) ahead[k] = read(first + threadIdx.y + k * plan.step);
  const Floats<kVector> weight = column.parameter(pass.weight, 1);
  const Floats<kVector> bias =
      column.parameter(pass.activation == Activation::kNone ? Buffer{} : pass.bias, 0);

  __shared__ SumSlots<2> slots[2];
  Floats<kVector> dweight = {}, dbias = {};
  while (first < plan.samples) {
#pragma unroll
    for (int k = 0; k < kDepth; ++k, first += plan.step) {
      const uint32_t sample = first + threadIdx.y;
      const Channel<float> own = ahead[k].statistics;
      const Floats<kVector> normalised =
          (widen(ahead[k].x) - own.mean) * own.rstd - own.mean_rest * own.rstd;
      Floats<kVector> dz = widen(ahead[k].dy);
      ahead[k] = read(sample + kDepth * plan.step);
      dispatch_activation(pass.activation, [&](auto activation) {
        const Floats<kVector> z = normalised * weight + bias;
        dz = Floats<kVector>::from(
            [&](int i) { return before_activation(activation, z[i], dz[i]); });
      });
      dbias += dz;
      dweight += dz * normalised;
      dz *= weight;
      const Floats<2> sums = {sum(dz), sum(dz * normalised)};
      const Floats<2> terms =
          sum_in_group(plan, sums, slots[k % 2]) * (pass.inverse_size * -own.rstd);
      if (!has(sample) || !pass.output) continue;
      store(column.in(pass.output, plan, sample),
            narrow<T>(dz * own.rstd + (normalised * terms[1] + terms[0])));
    }
  }
  record_gradients<T>(pass, plan, dbias, dweight);
}

template <typename T, typename Pass>
void launch_flat(const FlatPlan& plan, const Pass& pass, const Gpu& gpu) {
  dispatch_piece_length<T>(plan.vector, [&](auto vector) {
    if constexpr (Pass::kFindsMean) {
      launch(flat_forward<T, vector(), Pass>, gpu, plan.shape, pass, plan);
    } else {
      launch(flat_backward<T, vector(), Pass>, gpu, plan.shape, pass, plan);
    }
  });
}

}  // namespace paddle_ops
