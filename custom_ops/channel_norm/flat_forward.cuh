// Group norm of [samples, channels], forward. Groups are so short that their statistics would cost
// more than their elements if each thread worked them out. So threads leave the sums of their
// pieces in a table, and one thread, or a few for a long group, makes the statistics from them.
#pragma once

#include "channel_norm/schedule.cuh"
#include "common/cuda/cache_policy.cuh"

namespace paddle_ops {

// A block is [rows, groups of a strip, pieces of a group], and the grid [parts, strips], flattened.
struct FlatForwardPlan {
  static constexpr int kDepth = 4;  // samples for a thread, at most

  uint32_t samples, channels, groups, rows, depth;
  Divisor lanes;  // threads on one group
  Divisor strips, strip_groups, columns;
  uint32_t pitch;    // of the table, which is [lanes, depth, rows, groups of a strip]
  int merger_shift;  // log2 of the threads that merge one group
  float group_size;
  int vector;  // elements in a piece
  Launch shape;

  explicit FlatForwardPlan(const Job& job) {
    constexpr int kUsualThreads = 256, kPiecesOfMerger = 8;
    samples = job.shape.samples;
    channels = job.shape.channels;
    groups = job.shape.groups();
    group_size = job.shape.group_channels;
    vector = piece_length(job.shape.group_channels, job.vector);
    lanes = job.shape.group_channels / vector;
    strips = ceil_div(groups, std::max<int>(kUsualThreads / lanes.value, 1));
    strip_groups = ceil_div(groups, strips.value);
    columns = strip_groups.value * lanes.value;
    rows = std::clamp<int64_t>(kUsualThreads / columns.value, 1, samples);
    depth =
        std::clamp<int64_t>(ceil_div(samples, rows) * strips.value / job.gpu.sm_count, 1, kDepth);
    pitch = kDepth * rows * strip_groups.value + 1;
    merger_shift = 0;
    while (1 << merger_shift < kWarpSize && kPiecesOfMerger << merger_shift < int(lanes.value)) {
      ++merger_shift;
    }
    shape = {dim3(ceil_div(samples, depth * rows) * strips.value),
             dim3(round_up(rows * columns.value, kWarpSize)), lanes.value * pitch * sizeof(float4)};
  }
};

// Makes the compiler widen a piece again, instead of holding twice the registers.
template <typename T, int kVector>
__device__ __forceinline__ void keep_packed(Packed<T, kVector>& piece) {
  if constexpr (kVector > 1) {
    for (uint32_t& word : piece.words) asm("" : "+r"(word));
  }
}

// Of one column of the table. Whole warps must call it.
template <int kVector>
__device__ __forceinline__ Moments merge_pieces(const FlatForwardPlan& plan, const float4* column) {
  const int mergers = 1 << plan.merger_shift;
  const auto add_up = [&](auto term) {
    decltype(term(Moments{})) total = {};
#pragma unroll 4
    for (uint32_t lane = threadIdx.x & (mergers - 1); lane < plan.lanes.value; lane += mergers) {
      const float4 piece = column[lane * plan.pitch];
      total += term(Moments{kVector, piece.x, piece.y, piece.z});
    }
#pragma unroll 1
    for (int step = 1; step < mergers; step *= 2) {
      total += total.from([&](int i) { return __shfl_xor_sync(kAllLanes, total[i], step); });
    }
    return total;
  };
  const float origin =
      add_up([](Moments piece) { return Floats<1>{piece.origin * kVector + piece.sum}; })[0] *
      reciprocal(plan.group_size);
  const Floats<2> sums = add_up([&](Moments piece) {
    const Moments moved = piece.about(origin);
    return Floats<2>{moved.sum, moved.squares};
  });
  return {plan.group_size, origin, sums[0], sums[1]};
}

// The bounds allow 48 registers for whole vectors, and else 40.
template <typename T, int kVector, typename Pass>
__global__ void __launch_bounds__(kVector == kVectorLength<T> ? 640 : 768, 2)
    flat_forward(const __grid_constant__ Pass pass, const __grid_constant__ FlatForwardPlan plan) {
  constexpr int kDepth = FlatForwardPlan::kDepth;
  extern __shared__ float4 table[];
  const uint32_t first_group = blockIdx.x % plan.strips * plan.strip_groups.value;
  const uint32_t first_sample = blockIdx.x / plan.strips * plan.depth * plan.rows;
  const uint32_t row = threadIdx.x / plan.columns;
  const uint32_t channel = (first_group * plan.lanes.value + threadIdx.x % plan.columns) * kVector;
  const bool in_table = row < plan.rows, active = in_table && channel < plan.channels;
  const int samples_left =
      active ? int(min(plan.samples - first_sample, plan.depth * plan.rows) - row) : 0;
  const auto has = [&](int k) { return int(k * plan.rows) < samples_left; };
  const int64_t offset = int64_t{first_sample + row} * plan.channels + channel;
  const uint32_t step = plan.rows * plan.channels;  // rows is 1 unless channels are few

  Packed<T, kVector> x[kDepth] = {};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (has(k)) x[k] = load<kVector>(pass.inputs[0].template as<T>() + offset + k * step);
  }
  // The parameters are read late, to leave their registers to more blocks.
  if (active && first_sample + row == 0) {
    for (const Buffer& parameter : {pass.weight, pass.bias}) {
      const size_t bytes = parameter.dtype == DType::kFloat32 ? sizeof(float) : sizeof(T);
      if (parameter) prefetch_to_l2(parameter.as<char>() + channel * bytes);
    }
  }

  // A piece is too short for much to cancel about its first value.
  const uint32_t layer = plan.rows * plan.strip_groups.value;
  float4* of_group = table + (in_table ? threadIdx.x / plan.lanes : 0);
  float4* of_piece = of_group + threadIdx.x % plan.lanes * plan.pitch;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const Floats<kVector> values = widen(x[k]);
    float4 piece = {values[0], -0.f, -0.f};
#pragma unroll
    for (int i = 1; i < kVector; ++i) {
      const float deviation = values[i] - values[0];
      piece.y += deviation;
      piece.z += deviation * deviation;
    }
    if (in_table) of_piece[k * layer] = piece;
  }
  __syncthreads();

  const uint32_t merging_threads = plan.depth * layer << plan.merger_shift;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i - i % kWarpSize < merging_threads; i += blockDim.x) {
    const uint32_t column = min(i, merging_threads - 1) >> plan.merger_shift;
    const Moments total = merge_pieces<kVector>(plan, table + column);
    __syncwarp();
    if (i != column << plan.merger_shift) continue;
    const uint32_t sample = first_sample + column / plan.strip_groups;
    const uint32_t group = first_group + column % plan.strip_groups;
    const bool exists = sample < plan.samples && group < plan.groups;
    Channel<float> found;
    found.mean_rest = total.mean_rest();
    pass.adopt({sample, 0, sample * plan.groups + group, exists}, found, total.mean(),
               total.variance());
    table[column] = {found.mean, found.rstd, -found.mean_rest * found.rstd};
  }
  Floats<kVector> weight = Floats<kVector>::filled(1), bias = {};
  if (active && pass.weight) weight = load_parameter<T, kVector>(pass.weight, channel);
  if (active && pass.bias) bias = load_parameter<T, kVector>(pass.bias, channel);
  __syncthreads();

  dispatch_activation(pass.activation, [&](auto activation) {
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      keep_packed(x[k]);
      const float4 found = of_group[k * layer];
      const Floats<kVector> z = ((widen(x[k]) - found.x) * found.y + found.z) * weight + bias;
      const auto y = Floats<kVector>::from([&](int i) { return activate(activation, z[i]); });
      if (has(k)) store(pass.output.template as<T>() + offset + k * step, narrow<T>(y));
    }
  });
}

template <typename T, typename Pass>
void launch_flat_forward(const Job& job, const Pass& pass) {
  const FlatForwardPlan plan(job);
  dispatch_piece_length<T>(plan.vector, [&](auto vector) {
    launch(flat_forward<T, vector(), Pass>, job.gpu, plan.shape, pass, plan);
  });
}

}  // namespace paddle_ops
