// Backward for the rows that the other kernels leave: most narrow aligned ones, very wide ones, odd
// widths with a float32 sum, and wide odd ones with modulation. A block stays for many rows and
// copies the next ones into a ring in shared memory while it works. Its threads keep their columns
// of Σ dy·n and Σ dy in registers; a small second kernel adds the blocks' parts. A row too wide for
// one block is measured by a kernel of its own, then handled in segments.

#include <algorithm>
#include <numeric>

#include "row_norm/row_norm_backward_chunks.cuh"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;
using Means = GradientMeans<float>;

constexpr int kUsualThreads = 256;  // narrow rows share a block of this size
constexpr int kMostThreads = 512;

// The tensors that pass through the ring. The last three do so only with per-token modulation.
enum Stream { kS, kDy, kDsum, kWeight, kBias, kGate, kStreams };

struct Plan {
  RowTeam team;
  int parts;       // blocks that share a sample's rows
  int turns;       // rounds in which a block takes blockDim.y rows
  int full_turns;  // those in which every block has them all
  float share;     // 1 / width
  float weight_offset;
  int stages;  // 1 or 2
  int stage_bytes;
  int stream_offset[kStreams];
  const Means* means;  // of each row, if it has several segments
  float* partials[3];  // of dweight, dbias and dgate, if there are several parts
};

template <typename T>
struct Cursor {
  T* row;
  int64_t step;
  const Rows& tensor;
};

// N floats for each of `owners` threads and each vector, laid out free of bank conflicts.
template <int N>
struct SharedFloats {
  float* base;
  int owners;

  __device__ __forceinline__ void set(int vector, int owner, const Floats<N>& values) const {
#pragma unroll
    for (int i = 0; i < N; i += 4)
      *at(vector, owner, i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }

  __device__ __forceinline__ Floats<N> get(int vector, int owner) const {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 four = *at(vector, owner, i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    return values;
  }

  __device__ __forceinline__ float4* at(int vector, int owner, int i) const {
    return reinterpret_cast<float4*>(base) + (vector * N + i) / 4 * owners + owner;
  }
};

// Adds the sums of all threadIdx.y into those of threadIdx.y == 0, halving in a fixed order.
template <int N, int kVectors>
__device__ __forceinline__ void fold_rows(Floats<N> (&sums)[kVectors], float* shared) {
  const SharedFloats<N> exchange{shared, static_cast<int>(blockDim.x * (blockDim.y / 2))};
  for (int left = blockDim.y; left > 1;) {
    const int keep = ceil_div(left, 2), y = threadIdx.y;
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (y >= keep && y < left) exchange.set(v, (y - keep) * blockDim.x + threadIdx.x, sums[v]);
    }
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (y < left - keep) sums[v] += exchange.get(v, y * blockDim.x + threadIdx.x);
    }
    left = keep;
  }
}

template <typename T, typename S, bool kPerToken, int kVectors, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    row_norm_backward_kernel(const __grid_constant__ RowNormBackward args,
                             const __grid_constant__ Plan plan) {
  constexpr int N = kVectorLength<T>;
  using Values = Floats<N>;
  using Owned = Columns<N, kAligned>;
  extern __shared__ __align__(16) char ring[];
  __shared__ SumSlots<2> slots[2];

  const int segment = blockIdx.x % plan.team.segments, job = blockIdx.x / plan.team.segments;
  const int64_t sample = job / plan.parts, start = int64_t{segment} * plan.team.segment_width;
  const int64_t rows = kPerToken ? args.rows : args.rows_per_sample, end = (sample + 1) * rows;
  const int64_t first_row = sample * rows + int64_t{job % plan.parts} * blockDim.y + threadIdx.y;
  const int64_t step = int64_t{plan.parts} * blockDim.y;
  const Owned owned{plan.team.columns_in(segment, args.width)};
  const float offset = plan.weight_offset;

  // This thread's rows are first_row + turn · step, for each turn under own_turns.
  const int own_turns = plan.full_turns + (first_row + plan.full_turns * step < end);
  const auto cursor = [&](auto tag, const Rows& tensor) {
    using Element = typename decltype(tag)::type;
    return Cursor<Element>{tensor.row<Element>(first_row) + start, tensor.stride * step, tensor};
  };
  const auto staged = [&](Stream stream, auto* row, int stage) {
    using Element = std::remove_pointer_t<decltype(row)>;
    return Staged<Element, N, kAligned>{
        ring + stage * plan.stage_bytes + plan.stream_offset[stream], row, owned};
  };
  // These stand at the next row to fetch, which is plan.stages ahead of the one in work.
  Cursor<S> s_rows = cursor(Tag<S>(), args.s), dsum_rows = cursor(Tag<S>(), args.dsum);
  Cursor<T> dy_rows = cursor(Tag<T>(), args.dy), weight_rows = cursor(Tag<T>(), args.weight);
  Cursor<T> bias_rows = cursor(Tag<T>(), args.bias), gate_rows = cursor(Tag<T>(), args.gate);
  const auto fetch = [&](int turn, int stage) {
    const auto one = [&](Stream stream, auto& rows, bool present) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (present && turn < own_turns) staged(stream, rows.row, stage).fetch(v, rows.tensor);
      }
      rows.row += rows.step;
    };
    one(kS, s_rows, true);
    one(kDy, dy_rows, true);
    one(kDsum, dsum_rows, !kPerToken && args.dsum);
    one(kWeight, weight_rows, kPerToken);
    one(kBias, bias_rows, kPerToken && args.dgate);
    one(kGate, gate_rows, kPerToken && args.gate);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) fetch(stage, stage);

  const auto parameter = [&](const Rows& tensor, int v, float absent = 0) {
    return owned.template read_parameter<T>(tensor.row(sample) + start, v, absent);
  };
  Statistics upcoming = own_turns > 0 ? args.statistics.as<Statistics>()[first_row] : Statistics{};
  // gate·(weight + offset), where it is the same for all of this block's rows.
  const SharedFloats<N> multiplier{reinterpret_cast<float*>(ring + plan.stages * plan.stage_bytes),
                                   static_cast<int>(blockDim.x)};
  if constexpr (!kPerToken) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (threadIdx.y == 0)
        multiplier.set(v, threadIdx.x,
                       (parameter(args.weight, v) + offset) * parameter(args.gate, v, 1));
    }
    __syncthreads();
  }

  Values dy_times_n[kVectors] = {}, dy_sum[kVectors] = {};
  for (int turn = 0, stage = 0; turn < plan.turns; ++turn) {
    const Statistics statistics = upcoming;
    const int64_t row = first_row + turn * step, written = row * args.width + start;
    if (turn + 1 < own_turns) upcoming = args.statistics.as<Statistics>()[row + step];
    const auto in_work = [&](Stream stream, const auto& rows) {
      return staged(stream, rows.row - plan.stages * rows.step, stage);
    };
    const auto s = in_work(kS, s_rows);
    const auto dy = in_work(kDy, dy_rows);
    const auto weight = [&](int v) { return in_work(kWeight, weight_rows)[v] + offset; };
    const auto gated = [&](const Values& values, int v) {
      return args.gate ? values * in_work(kGate, gate_rows)[v] : values;
    };
    // Rounded alike in both forms, since a sample of one row is taken as a token.
    const auto g = [&](int v) {
      const Values factor = kPerToken ? gated(weight(v), v) : multiplier.get(v, threadIdx.x);
      const Values incoming = dy[v];
      return Values::from([&](int i) { return __fmul_rn(incoming[i], factor[i]); });
    };
    const auto n = [&](int v) { return owned.zero_outside(statistics.normalise(s[v]), v); };
    plan.stages == 1 ? wait_for_copies<0>() : wait_for_copies<1>();
    if (!kAligned) __syncwarp();

    Means means = {};
    if (plan.team.segments == 1) {
      Floats<2> sums = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (turn < own_turns && owned.has(v)) sums += Floats<2>{sum(g(v)), sum(g(v) * n(v))};
      }
      sums = block_sum(sums, slots[turn % 2]) * plan.share;
      means = {args.center ? sums[0] : 0.f, sums[1]};
    } else if (turn < own_turns) {
      means = plan.means[row];
    }

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (turn >= own_turns || !owned.has(v)) continue;
      const auto write = [&](auto tag, const Rows& to, const Values& values) {
        using Element = typename decltype(tag)::type;
        if (to) owned.write(to.as<Element>() + written, v, narrow<Element>(values));
      };
      const Values normalised = n(v), incoming = dy[v],
                   through_gate = kPerToken ? gated(incoming, v) : incoming;
      Values dx = means.input_gradient(g(v), normalised, statistics.rstd);
      if constexpr (kPerToken) {
        if (args.dgate)
          write(Tag<T>(), args.dgate,
                incoming * (weight(v) * normalised + in_work(kBias, bias_rows)[v]));
        write(Tag<T>(), args.dweight, through_gate * normalised);
        write(Tag<T>(), args.dbias, through_gate);
      } else {
        if (args.dsum) dx += in_work(kDsum, dsum_rows)[v];
        write(Tag<S>(), args.dresidual, dx);
        dy_times_n[v] += incoming * normalised;
        dy_sum[v] += incoming;
      }
      write(Tag<T>(), args.dx, dx);
    }
    if (!kAligned) __syncwarp();
    fetch(turn + plan.stages, stage);
    if (++stage == plan.stages) stage = 0;
  }

  if constexpr (!kPerToken) {
    if (args.dweight || args.dgate) fold_rows(dy_times_n, reinterpret_cast<float*>(ring));
    if (args.dbias || args.dgate) fold_rows(dy_sum, reinterpret_cast<float*>(ring));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (threadIdx.y != 0 || !owned.has(v)) continue;
      const auto write = [&](const Rows& to, float* partials, const Values& values) {
        const Buffer row = partials ? Buffer{partials + job * args.width} : to.row(sample);
        owned.template write_parameter<T>(row + start, v, values);
      };
      const Values gate = parameter(args.gate, v, 1);
      write(args.dweight, plan.partials[0], gate * dy_times_n[v]);
      write(args.dbias, plan.partials[1], gate * dy_sum[v]);
      if (!args.dgate) continue;
      const Values weight = parameter(args.weight, v) + offset;
      write(args.dgate, plan.partials[2],
            weight * dy_times_n[v] + parameter(args.bias, v) * dy_sum[v]);
    }
  }
}

constexpr int kMeasuringThreads = 1024;

// One block a row.
template <typename T, typename S>
__global__ void __launch_bounds__(kMeasuringThreads)
    measure_wide_gradients_kernel(const __grid_constant__ RowNormBackward args, Means* means) {
  constexpr int N = 8, kStretch = N * kMeasuringThreads;
  __shared__ SumSlots<2> slots;
  const int64_t row = blockIdx.x, sample = args.sample_of(row);
  const Statistics statistics = args.statistics.as<Statistics>()[row];
  double of_g = 0, of_g_times_n = 0;
  for (int64_t start = 0; start < args.width; start += kStretch) {
    const Columns<N, false> columns{static_cast<int>(min(args.width - start, int64_t{kStretch}))};
    const Packed<S, N> s = columns.read(args.s.row<const S>(row) + start, 0);
    const Packed<T, N> dy = columns.read(args.dy.row<const T>(row) + start, 0);
    const Floats<N> weight = columns.template read_parameter<T>(args.weight.row(sample) + start, 0);
    const Floats<N> gate = columns.template read_parameter<T>(args.gate.row(sample) + start, 0, 1);
    const Floats<N> g = widen(dy) * gate * (weight + static_cast<float>(args.weight_offset));
    of_g += sum(g);
    of_g_times_n += sum(g * columns.zero_outside(statistics.normalise(widen(s)), 0));
  }
  const Floats<2> total = block_sum(Floats<2>{static_cast<float>(of_g / args.width),
                                              static_cast<float>(of_g_times_n / args.width)},
                                    slots);
  if (threadIdx.x == 0) means[row] = {args.center ? total[0] : 0.f, total[1]};
}

template <typename T, typename S, bool kPerToken, int kVectors, bool kAligned>
void launch_backward(const RowNormBackward& args, const Gpu& gpu) {
  constexpr int N = kVectorLength<T>, kElements = kVectors * N;
  constexpr int kNarrow = kVectors * Staged<T, N, kAligned>::kWarpBytes;
  constexpr int kWide = kVectors * Staged<S, N, kAligned>::kWarpBytes;
  const int warp_bytes[kStreams] = {kWide,
                                    kNarrow,
                                    args.dsum ? kWide : 0,
                                    kPerToken ? kNarrow : 0,
                                    kPerToken && args.dgate ? kNarrow : 0,
                                    kPerToken && args.gate ? kNarrow : 0};
  const int stage_bytes_a_warp = std::accumulate(warp_bytes, warp_bytes + kStreams, 0);
  const int multiplier_bytes_a_thread = kPerToken ? 0 : kElements * sizeof(float);
  const int budget = dynamic_shared_bytes(gpu);
  const int warps_that_fit = budget / (stage_bytes_a_warp + multiplier_bytes_a_thread * kWarpSize);
  const int most_threads = std::min(kMostThreads, warps_that_fit * kWarpSize);

  Plan plan{RowTeam(args.width, N, kVectors, kVectors, most_threads, kAligned)};
  const int threads = plan.team.threads;
  const int64_t rows = kPerToken ? args.rows : args.rows_per_sample, samples = args.rows / rows;
  const int rows_a_warp = ceil_div(kWarpSize, threads);
  const int rows_a_block = round_up(
      std::clamp<int64_t>(std::min(kUsualThreads, most_threads) / threads, 1, rows), rows_a_warp);
  const int warps = threads * rows_a_block / kWarpSize;
  for (int stream = 0; stream < kStreams; ++stream) {
    plan.stream_offset[stream] = plan.stage_bytes;
    plan.stage_bytes += warps * warp_bytes[stream];
  }
  const int multiplier_bytes = multiplier_bytes_a_thread * threads;
  const int64_t turns = ceil_div(rows, rows_a_block);
  plan.stages =
      std::min<int64_t>({kPerToken ? 1 : 2, (budget - multiplier_bytes) / plan.stage_bytes, turns});

  const auto kernel = row_norm_backward_kernel<T, S, kPerToken, kVectors, kAligned>;
  Launch shape{1, dim3(threads, rows_a_block),
               static_cast<size_t>(plan.stages * plan.stage_bytes + multiplier_bytes)};
  // With nothing to sum over rows, short-lived blocks are 6% faster.
  const int64_t blocks = kPerToken ? kMaxBlocks : resident_blocks(kernel, gpu, shape);
  plan.parts = std::clamp<int64_t>(blocks / (samples * plan.team.segments), 1, turns);
  plan.turns = ceil_div(turns, plan.parts);
  plan.parts = ceil_div(turns, plan.turns);  // so that all blocks end together
  plan.full_turns = rows / (int64_t{plan.parts} * rows_a_block);
  plan.share = 1.f / args.width;
  plan.weight_offset = args.weight_offset;
  shape.grid = dim3(samples * plan.parts * plan.team.segments);

  if (plan.team.segments > 1) {
    Means* means = gpu.scratch<Means>(args.rows);
    launch(measure_wide_gradients_kernel<T, S>, gpu, {dim3(args.rows), kMeasuringThreads}, args,
           means);
    plan.means = means;
  }
  PartialSum sums[3];
  const Rows* const gradients[] = {&args.dweight, &args.dbias, &args.dgate};
  for (int i = 0; i < 3; ++i) {
    if (kPerToken || plan.parts == 1 || !*gradients[i]) continue;
    plan.partials[i] = gpu.scratch<float>(samples * plan.parts * args.width);
    sums[i] = {plan.partials[i], *gradients[i], args.width, plan.parts, samples};
  }
  launch(kernel, gpu, shape, args, plan);
  sum_partials(gpu, {sums[0], sums[1], sums[2]});
}

template <typename T, typename S, bool kPerToken>
void choose_tile(const RowNormBackward& args, const Gpu& gpu) {
  if (!has_aligned_inputs(args)) return launch_backward<T, S, kPerToken, 2, false>(args, gpu);
  if (args.width / kVectorLength<T> <= 2 * kMostThreads)
    return launch_backward<T, S, kPerToken, 2, true>(args, gpu);
  launch_backward<T, S, kPerToken, 4, true>(args, gpu);
}

}  // namespace

void backward_in_general(const RowNormBackward& args, const Gpu& gpu) {
  dispatch_types(args.dy.dtype, args.s.dtype, [&](auto tag, auto sum_tag) {
    using T = typename decltype(tag)::type;
    using S = typename decltype(sum_tag)::type;
    args.per_token() ? choose_tile<T, T, true>(args, gpu) : choose_tile<T, S, false>(args, gpu);
  });
}

}  // namespace paddle_ops
