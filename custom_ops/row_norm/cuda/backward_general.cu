// Backward for any rows. It is chosen for narrow rows, very wide ones, a gate on x or for each
// row, and odd widths with modulation or a float32 sum.
//
// A lane group, a warp or a block takes a row. A block stays for many rows, and copies the next
// ones into a ring in shared memory while it works. Its threads keep Σ dy·n and Σ dy of their
// columns in registers, and sum_partials adds the blocks' parts. A row too wide for one block is
// measured by a kernel of its own, then handled in segments.

#include <numeric>

#include "common/cuda/sm80/async_copy.cuh"
#include "row_norm/cuda/columns.cuh"

namespace paddle_ops {
namespace {

using Means = GradientMeans<float>;

constexpr int kUsualThreads = 256;  // narrow rows share a block of this size
constexpr int kMostThreads = 512, kMeasuringThreads = 1024;

enum class Mode { kPlain, kPerToken, kXGate, kGateAfterNorm, kGateBeforeNorm };

// The inputs that may pass through the ring. Parameters do so only if each row has its own.
enum Input { kS, kDy, kDsum, kWeight, kBias, kGate, kX, kInputs };

struct Plan {
  RowSplit split;
  int parts;            // blocks that share a sample's rows
  int iterations;       // in each of which a block takes blockDim.y rows
  int full_iterations;  // those in which every block has them all
  float inverse_width, weight_offset;
  int stages;  // 1 or 2
  int stage_bytes;
  int input_offset[kInputs];  // within a stage
  const Means* means;         // of each row, if it has several segments
  PartialGradients sums;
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

// A thread's kVectors vectors of each of its rows: first_row + iteration · step.
template <typename T, typename S, Mode kMode, int kVectors, bool kAligned>
class RowWorker {
  static constexpr bool kPerToken = kMode == Mode::kPerToken;
  static constexpr bool kXGate = kMode == Mode::kXGate,
                        kRowGate = kMode == Mode::kGateAfterNorm || kMode == Mode::kGateBeforeNorm;
  static constexpr int N = kVectorLength<T>;
  using Values = Floats<N>;
  using Vector = Columns<N, kAligned ? Access::kAligned : Access::kMasked>;

 public:
  __device__ __forceinline__ RowWorker(const RowNormBackward& args, const Plan& plan, char* ring)
      : args_(args), plan_(plan), ring_(ring), job_(blockIdx.x / plan.split.segments) {
    const int segment = blockIdx.x % plan.split.segments;
    const int64_t rows = kPerToken ? args.rows : args.rows_per_sample;
    sample_ = job_ / plan.parts;
    start_ = int64_t{segment} * plan.split.segment_width;
    columns_ = plan.split.columns_in(segment, args.width);
    const int64_t first = int64_t{job_ % plan.parts} * blockDim.y + threadIdx.y;
    first_row_ = kRowGate ? args.row_of(sample_, first) : sample_ * rows + first;
    iterations_ = plan.full_iterations +
                  (first + int64_t{plan.full_iterations} * (plan.parts * blockDim.y) < rows);
  }

  // Starts to copy an iteration's rows into the ring. Unaligned ones go through registers.
  __device__ __forceinline__ void fetch(int iteration, int stage) const {
    const auto copy = [&](Input input, auto tag, const Rows& tensor, bool present) {
      using Element = typename decltype(tag)::type;
      const Element* from = tensor.row<Element>(row(iteration)) + start_;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (!present || !has(iteration, v)) continue;
        Element* to = slot<Element>(input, stage, v);
        if (!kAligned) store(to, vector(v).read_packed(from));
#pragma unroll
        for (int i = 0; i < N && kAligned; i += kVectorLength<Element>)
          copy_async(to + i, from + vector(v).first + i);
      }
    };
    copy(kS, Tag<S>(), args_.s, true);
    copy(kDy, Tag<T>(), args_.dy, true);
    copy(kDsum, Tag<S>(), args_.dsum, !kPerToken && !kRowGate && args_.dsum);
    copy(kWeight, Tag<T>(), args_.weight, kPerToken);
    copy(kBias, Tag<T>(), args_.bias, kPerToken && args_.dgate);
    copy(kGate, Tag<T>(), args_.gate, kPerToken && args_.gate);
    copy(kGate, Tag<T>(), args_.row_gate, kRowGate);
    copy(kX, Tag<T>(), args_.x, kXGate && args_.x);
    commit_copies();
  }

  __device__ __forceinline__ Statistics statistics_of(int iteration) const {
    if (iteration >= iterations_) return {};
    if (kRowGate) return {0, args_.statistics.as<float>()[row(iteration)]};
    return args_.statistics.as<Statistics>()[row(iteration)];
  }

  // Keeps gate·(weight + offset), where it is the same for all of this block's rows.
  __device__ __forceinline__ void prepare_multiplier() {
#pragma unroll
    for (int v = 0; v < kVectors && kXGate; ++v) x_gate_[v] = narrow<T>(parameter(args_.x_gate, v));
#pragma unroll
    for (int v = 0; v < kVectors && threadIdx.y == 0; ++v) {
      const Values weight = parameter(args_.weight, v) + plan_.weight_offset;
      multiplier().set(v, threadIdx.x, weight * parameter(args_.gate, v, 1));
    }
    __syncthreads();
  }

  // The whole block must call it.
  __device__ __forceinline__ Means measure(int iteration, int stage,
                                           const Statistics& statistics) const {
    __shared__ SumSlots<2> slots[2];
    if (plan_.split.segments > 1)
      return iteration < iterations_ ? plan_.means[row(iteration)] : Means{};
    Floats<2> sums = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(iteration, v)) continue;
      sums += Floats<2>{sum(g(stage, v)), sum(g(stage, v) * n(stage, v, statistics))};
    }
    sums = block_sum(sums, slots[iteration % 2]) * plan_.inverse_width;
    return {args_.center ? sums[0] : 0.f, sums[1]};
  }

  __device__ __forceinline__ void differentiate(int iteration, int stage,
                                                const Statistics& statistics, const Means& means) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(iteration, v)) continue;
      const auto write = [&](auto tag, const Rows& to, const Values& values) {
        using Element = typename decltype(tag)::type;
        Element* own = to.as<Element>() + row(iteration) * args_.width + start_;
        if (to) vector(v).write(own, narrow<Element>(values));
      };
      const Values normalised = n(stage, v, statistics), dy = staged<T>(kDy, stage, v);
      Values dx = means.input_gradient(g(stage, v), normalised, statistics.rstd);
      if constexpr (kPerToken) {
        if (args_.dgate) {
          const Values inner = token_weight(stage, v) * normalised + staged<T>(kBias, stage, v);
          write(Tag<T>(), args_.dgate, dy * inner);
        }
        write(Tag<T>(), args_.dweight, gated(dy, stage, v) * normalised);
        write(Tag<T>(), args_.dbias, gated(dy, stage, v));
      } else {
        if (args_.dsum) dx += staged<S>(kDsum, stage, v);
        write(Tag<S>(), args_.dresidual, dx);
        dy_times_n_[v] += dy * normalised;
        dy_sum_[v] += dy;
        if (kXGate && args_.x) dx_gate_[v] += dx * staged<T>(kX, stage, v);
        if (kXGate) dx *= widen(x_gate_[v]);
      }
      write(Tag<T>(), args_.dx, dx);
    }
  }

  // Both of those for the gated RMS norm, which works out each activation once.
  __device__ __forceinline__ void differentiate_gated(int iteration, int stage, float rstd) {
    constexpr bool kBefore = kMode == Mode::kGateBeforeNorm;
    __shared__ SumSlots<1> slots[2];
    const auto gradient = [&](const Rows& to, int v, const Values& values) {
      if (to)
        vector(v).write(to.as<T>() + row(iteration) * args_.width + start_, narrow<T>(values));
    };
    Values normalised[kVectors], dn[kVectors], sigmoids[kVectors];
    const auto gate = [&](int v, auto f) {
      const Values z = staged<T>(kGate, stage, v);
      return Values::from([&](int i) { return f(z[i], sigmoids[v][i]); });
    };
    const auto value = [&](float z, float s) { return args_.activation.value(z, s); };
    const auto slope = [&](float z, float s) { return args_.activation.slope(z, s); };
    Floats<1> dot{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(iteration, v)) continue;
      sigmoids[v] = gate(v, [](float z, float) { return sigmoid(z); });
      const Values x = staged<T>(kS, stage, v), dy = staged<T>(kDy, stage, v),
                   weight = multiplier().get(v, threadIdx.x);
      normalised[v] = vector(v).zero_outside((kBefore ? x * gate(v, value) : x) * rstd);
      const Values dresult = kBefore ? dy : dy * gate(v, value);
      if (!kBefore) gradient(args_.drow_gate, v, dy * weight * normalised[v] * gate(v, slope));
      dy_times_n_[v] += dresult * normalised[v];
      dn[v] = dresult * weight;
      dot[0] += sum(dn[v] * normalised[v]);
    }
    const float mean = plan_.split.segments == 1
                           ? block_sum(dot, slots[iteration % 2])[0] * plan_.inverse_width
                       : iteration < iterations_ ? plan_.means[row(iteration)].of_g_times_n
                                                 : 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(iteration, v)) continue;
      const Values ds = (dn[v] - normalised[v] * mean) * rstd;
      if (kBefore) gradient(args_.drow_gate, v, ds * staged<T>(kS, stage, v) * gate(v, slope));
      gradient(args_.dx, v, kBefore ? ds * gate(v, value) : ds);
    }
  }

  // The whole block must call it. It overwrites the ring.
  __device__ __forceinline__ void write_parameter_sums() {
    if (args_.dweight || args_.dgate) fold_rows(dy_times_n_, reinterpret_cast<float*>(ring_));
    if (!kRowGate && (args_.dbias || args_.dgate))
      fold_rows(dy_sum_, reinterpret_cast<float*>(ring_));
    if (kXGate && args_.dgate) fold_rows(dx_gate_, reinterpret_cast<float*>(ring_));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (threadIdx.y != 0 || vector(v).left <= 0) continue;
      const auto write = [&](Buffer to, const Values& values) {
        vector(v).template write_parameter<T>(to + job_ * args_.width + start_, values);
      };
      const Values gate = parameter(args_.gate, v, 1);
      write(plan_.sums.dweight, gate * dy_times_n_[v]);
      if (kRowGate) continue;
      write(plan_.sums.dbias, gate * dy_sum_[v]);
      if (kXGate) write(plan_.sums.dgate, dx_gate_[v]);
      if (kXGate || !args_.dgate) continue;
      const Values weight = parameter(args_.weight, v) + plan_.weight_offset;
      write(plan_.sums.dgate, weight * dy_times_n_[v] + parameter(args_.bias, v) * dy_sum_[v]);
    }
  }

 private:
  __device__ __forceinline__ int64_t row(int iteration) const {
    const int64_t passed = int64_t{iteration} * (plan_.parts * blockDim.y);
    return first_row_ + (kRowGate ? args_.row_of(0, passed) : passed);
  }

  __device__ __forceinline__ Vector vector(int v) const { return Vector::of_thread(v, columns_); }

  __device__ __forceinline__ bool has(int iteration, int v) const {
    return iteration < iterations_ && vector(v).left > 0;
  }

  __device__ __forceinline__ Values parameter(const Rows& tensor, int v, float absent = 0) const {
    return vector(v).template read_parameter<T>(tensor.row(sample_) + start_, absent);
  }

  template <typename Element>
  __device__ __forceinline__ Element* slot(Input input, int stage, int v) const {
    char* slots = ring_ + stage * plan_.stage_bytes + plan_.input_offset[input];
    return reinterpret_cast<Element*>(slots) +
           ((v * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) * N;
  }

  template <typename Element>
  __device__ __forceinline__ Values staged(Input input, int stage, int v) const {
    return widen(load<N>(slot<Element>(input, stage, v)));
  }

  __device__ __forceinline__ SharedFloats<N> multiplier() const {
    return {reinterpret_cast<float*>(ring_ + plan_.stages * plan_.stage_bytes), int(blockDim.x)};
  }

  __device__ __forceinline__ Values token_weight(int stage, int v) const {
    return staged<T>(kWeight, stage, v) + plan_.weight_offset;
  }

  __device__ __forceinline__ Values gated(const Values& values, int stage, int v) const {
    return args_.gate ? values * staged<T>(kGate, stage, v) : values;
  }

  __device__ __forceinline__ Values n(int stage, int v, const Statistics& statistics) const {
    return vector(v).zero_outside(statistics.normalise(staged<S>(kS, stage, v)));
  }

  // Rounded alike in both forms, since a sample of one row is taken as a token.
  __device__ __forceinline__ Values g(int stage, int v) const {
    const Values dy = staged<T>(kDy, stage, v);
    const Values factor =
        kPerToken ? gated(token_weight(stage, v), stage, v) : multiplier().get(v, threadIdx.x);
    return Values::from([&](int i) { return __fmul_rn(dy[i], factor[i]); });
  }

  const RowNormBackward& args_;
  const Plan& plan_;
  char* ring_;
  int job_;  // a part of a sample
  int columns_, iterations_;
  int64_t sample_, start_, first_row_;
  Values dy_times_n_[kVectors] = {}, dy_sum_[kVectors] = {}, dx_gate_[kVectors] = {};
  Packed<T, N> x_gate_[kVectors];
};

template <typename T, typename S, Mode kMode, int kVectors, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    row_norm_backward_general_kernel(const __grid_constant__ RowNormBackward args,
                                     const __grid_constant__ Plan plan) {
  constexpr bool kPerToken = kMode == Mode::kPerToken;
  extern __shared__ __align__(16) char ring[];
  RowWorker<T, S, kMode, kVectors, kAligned> worker(args, plan, ring);
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) worker.fetch(stage, stage);
  Statistics upcoming = worker.statistics_of(0);
  if (!kPerToken) worker.prepare_multiplier();

  for (int iteration = 0, stage = 0; iteration < plan.iterations; ++iteration) {
    const Statistics statistics = upcoming;
    upcoming = worker.statistics_of(iteration + 1);
    plan.stages == 3   ? wait_for_copies<2>()
    : plan.stages == 1 ? wait_for_copies<0>()
                       : wait_for_copies<1>();
    if constexpr (kMode == Mode::kGateAfterNorm || kMode == Mode::kGateBeforeNorm) {
      worker.differentiate_gated(iteration, stage, statistics.rstd);
    } else {
      worker.differentiate(iteration, stage, statistics,
                           worker.measure(iteration, stage, statistics));
    }
    worker.fetch(iteration + plan.stages, stage);
    if (++stage == plan.stages) stage = 0;
  }
  if (!kPerToken) worker.write_parameter_sums();
}

// One block a row.
template <typename T, typename S>
__global__ void __launch_bounds__(kMeasuringThreads)
    measure_wide_gradients_kernel(const __grid_constant__ RowNormBackward args, Means* means) {
  constexpr int N = 8, kTile = N * kMeasuringThreads;
  __shared__ SumSlots<2> slots;
  const int64_t row = blockIdx.x, sample = args.sample_of(row);
  const Statistics statistics = args.kept<float>(row);
  double of_g = 0, of_g_times_n = 0;
  for (int64_t start = 0; start < args.width; start += kTile) {
    const auto own =
        Columns<N, Access::kMasked>::of_thread(0, min(args.width - start, int64_t{kTile}));
    Floats<N> s = own.read(args.s.row<const S>(row) + start);
    Floats<N> dy = own.read(args.dy.row<const T>(row) + start);
    if (args.row_gate) {
      const Floats<N> factor =
          activated(args.activation, own.read(args.row_gate.row<const T>(row) + start));
      args.activation.before_norm ? s *= factor : dy *= factor;
    }
    const Floats<N> weight = own.template read_parameter<T>(args.weight.row(sample) + start);
    const Floats<N> gate = own.template read_parameter<T>(args.gate.row(sample) + start, 1);
    const Floats<N> g = dy * gate * (weight + static_cast<float>(args.weight_offset));
    of_g += sum(g);
    of_g_times_n += sum(g * own.zero_outside(statistics.normalise(s)));
  }
  const Floats<2> total =
      block_sum(Floats<2>{float(of_g / args.width), float(of_g_times_n / args.width)}, slots);
  if (threadIdx.x == 0) means[row] = {args.center ? total[0] : 0.f, total[1]};
}

template <typename T, typename S, Mode kMode, int kVectors, bool kAligned>
void launch_kernel(const RowNormBackward& args, const Gpu& gpu) {
  constexpr bool kPerToken = kMode == Mode::kPerToken;
  // Shared memory, in bytes a thread.
  constexpr int N = kVectorLength<T>, kNarrow = kVectors * 16, kWide = kVectors * N * sizeof(S);
  constexpr int kMultiplier = kPerToken ? 0 : kVectors * N * sizeof(float);
  const int input_bytes[kInputs] = {kWide,
                                    kNarrow,
                                    args.dsum ? kWide : 0,
                                    kPerToken ? kNarrow : 0,
                                    kPerToken && args.dgate ? kNarrow : 0,
                                    (kPerToken && args.gate) || args.row_gate ? kNarrow : 0,
                                    args.x ? kNarrow : 0};
  const int budget = dynamic_shared_bytes(gpu);
  const int fitting = budget / std::accumulate(input_bytes, input_bytes + kInputs, kMultiplier);
  const int most_threads = std::min(kMostThreads, fitting / kWarpSize * kWarpSize);

  Plan plan{RowSplit(args.width, N, kVectors, kVectors, most_threads, kAligned)};
  const int threads = plan.split.threads;
  const int64_t rows = kPerToken ? args.rows : args.rows_per_sample, samples = args.rows / rows;
  const int block_rows =
      round_up(std::clamp<int64_t>(std::min(kUsualThreads, most_threads) / threads, 1, rows),
               ceil_div(kWarpSize, threads));
  for (int input = 0; input < kInputs; ++input) {
    plan.input_offset[input] = plan.stage_bytes;
    plan.stage_bytes += threads * block_rows * input_bytes[input];
  }
  const int64_t row_blocks = ceil_div(rows, block_rows);
  const int stages_that_fit = (budget - kMultiplier * threads) / plan.stage_bytes;
  plan.stages = std::min<int64_t>({kPerToken || !kAligned ? 1 : 2, stages_that_fit, row_blocks});

  const auto kernel = row_norm_backward_general_kernel<T, S, kMode, kVectors, kAligned>;
  Launch shape{1, dim3(threads, block_rows),
               size_t(plan.stages * plan.stage_bytes + kMultiplier * threads)};
  // With nothing to sum over rows, short-lived blocks are 6% faster.
  const int64_t blocks = kPerToken ? kMaxBlocks : resident_blocks(kernel, gpu, shape);
  plan.parts = std::clamp<int64_t>(blocks / (samples * plan.split.segments), 1, row_blocks);
  plan.iterations = ceil_div(row_blocks, plan.parts);
  plan.parts = ceil_div(row_blocks, plan.iterations);  // so that all blocks end together
  plan.full_iterations = rows / (int64_t{plan.parts} * block_rows);
  plan.inverse_width = 1.f / args.width;
  plan.weight_offset = args.weight_offset;
  shape.grid = dim3(samples * plan.parts * plan.split.segments);

  if (plan.split.segments > 1) {
    Means* means = gpu.scratch<Means>(args.rows);
    launch(measure_wide_gradients_kernel<T, S>, gpu, {dim3(args.rows), kMeasuringThreads}, args,
           means);
    plan.means = means;
  }
  if (!kPerToken) plan.sums = PartialGradients::of(args, plan.parts, gpu);
  launch(kernel, gpu, shape, args, plan);
  if (!kPerToken) plan.sums.add_up(args, plan.parts, gpu);
}

template <typename T, typename S, Mode kMode>
void launch_for_width(const RowNormBackward& args, const Gpu& gpu) {
  if (!has_aligned_inputs(args)) return launch_kernel<T, S, kMode, 2, false>(args, gpu);
  if constexpr (kMode == Mode::kPlain || kMode == Mode::kPerToken) {
    if (args.width / kVectorLength<T> > 2 * kMostThreads)
      return launch_kernel<T, S, kMode, 4, true>(args, gpu);
  }
  launch_kernel<T, S, kMode, 2, true>(args, gpu);
}

}  // namespace

void backward_general(const RowNormBackward& args, const Gpu& gpu) {
  dispatch_types(args.dy.dtype, args.s.dtype, [&](auto tag, auto sum_tag) {
    using T = typename decltype(tag)::type;
    using S = typename decltype(sum_tag)::type;
    if (args.per_token()) return launch_for_width<T, T, Mode::kPerToken>(args, gpu);
    if (args.activation.before_norm)
      return launch_for_width<T, T, Mode::kGateBeforeNorm>(args, gpu);
    if (args.row_gate) return launch_for_width<T, T, Mode::kGateAfterNorm>(args, gpu);
    if (args.x_gate) return launch_for_width<T, S, Mode::kXGate>(args, gpu);
    launch_for_width<T, S, Mode::kPlain>(args, gpu);
  });
}

}  // namespace paddle_ops
