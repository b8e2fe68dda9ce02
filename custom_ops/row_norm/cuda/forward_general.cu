// Forward for any rows. It is chosen for odd widths, misaligned views, fp8 results, a float32
// residual of 16-bit rows, and rows too wide for registers.
//
// A lane group, a warp or a block takes a row. The row waits in shared memory between its reduction
// and its store, so each byte is read once. A row too wide for that is measured by a kernel of its
// own, then written in segments.

#include "common/cuda/fp8.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/sm80/async_copy.cuh"
#include "row_norm/cuda/columns.cuh"

namespace paddle_ops {
namespace {

constexpr int kMostThreads = 1024;

struct Plan {
  int segments;  // more than one if measure_wide_rows_kernel has run
  int segment_width;
  int row_bytes;        // in shared memory
  int residual_offset;  // within those
  float inverse_width;
  float epsilon;
  float weight_offset;
};

// Calls f(Columns) for each of this thread's vectors. Those that need a mask have a loop of their
// own, since the checks would bound the speed of the others.
template <int N, bool kAligned, typename F>
__device__ __forceinline__ void for_each_vector(unsigned count, F&& f) {
  using Whole = Columns<N, kAligned ? Access::kAligned : Access::kInterleaved>;
  unsigned first = Whole::of_thread(0, count).first, end = count;
  if (!kAligned) end = blockDim.x < kWarpSize ? 0 : count - count % (kWarpSize * N);
#pragma unroll 1
  for (; first < end; first += blockDim.x * N) f(Whole{first, int(count - first)});
  if constexpr (!kAligned) {
#pragma unroll 1
    for (; first < count; first += blockDim.x * N)
      f(Columns<N, Access::kMasked>{first, int(count - first)});
  }
}

// Starts to copy a row to `space`, and returns where it will lie. If kAligned, a thread copies its
// own vectors. Otherwise the row keeps its place within 16 bytes, and takes up to 16 more.
template <int N, bool kAligned, typename T>
__device__ __forceinline__ T* fetch(char* space, const T* row, unsigned count, const Rows& tensor) {
  constexpr int kLength = kVectorLength<T>;
  T* const to = reinterpret_cast<T*>(space);
  if constexpr (kAligned) {
    for_each_vector<N, true>(count, [&](auto vector) {
#pragma unroll
      for (int i = 0; i < N; i += kLength)
        copy_async(to + vector.first + i, row + vector.first + i);
    });
    return to;
  } else {
    const unsigned skew = misalignment(row);
    if (__builtin_expect(count == 0 || row + count + kLength > tensor.end, 0)) {
      // The last vector might reach past the tensor.
      const unsigned left = min((skew + count) % kLength, count);
      count -= left;
      if (threadIdx.x < left) to[skew + count + threadIdx.x] = row[count + threadIdx.x];
      if (count == 0) return to + skew;
    }
    for_each_vector<kLength, true>(skew + count, [&](auto vector) {
      copy_async(to + vector.first, row - skew + vector.first);
    });
    return to + skew;
  }
}

// `raw` is this thread's Σ s and Σ s².
template <int N, bool kAligned, typename S>
__device__ __forceinline__ Statistics statistics_from(Floats<2> raw, const S* s, unsigned count,
                                                      bool center, const Plan& plan) {
  __shared__ SumSlots<2> slots[2];
  raw = block_sum(raw, slots[0]) * plan.inverse_width;
  const bool cancels = center && variance_cancels(raw[0], raw[1]);
  // A block whose sums need barriers has one row; others have whole rows in each warp.
  if (__any_sync(kAllLanes, cancels)) {
    Floats<2> central = {};
    for_each_vector<N, kAligned>(count, [&](auto vector) {
      const Floats<N> deviation = vector.zero_outside(vector.read(s) - raw[0]);
      central += Floats<2>{sum(deviation), sum(deviation * deviation)};
    });
    central = block_sum(central, slots[1]) * plan.inverse_width;
    if (cancels) return Statistics::from(raw[0], central[0], central[1], plan.epsilon);
  }
  return Statistics::from(0, center ? raw[0] : 0, raw[1], plan.epsilon);
}

template <typename T, typename S, typename P, Extra kExtra, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    row_norm_forward_general_kernel(const __grid_constant__ RowNormForward args,
                                    const __grid_constant__ Plan plan) {
  constexpr int N = kVectorLength<T>;
  constexpr bool kAdds = adds(kExtra);
  extern __shared__ __align__(16) char shared[];
  const bool whole = plan.segments == 1;
  unsigned block = blockIdx.x, count = plan.segment_width;
  int64_t start = 0;
  if (!whole) {
    block /= plan.segments;
    start = int64_t{blockIdx.x % plan.segments} * plan.segment_width;
    count = min(args.width - start, int64_t{count});
  }
  const int64_t row = int64_t{block} * blockDim.y + threadIdx.y;
  if (row >= args.rows) count = 0;

  // The sum takes the residual's place.
  char* const space = shared + threadIdx.y * plan.row_bytes;
  T* const x = fetch<N, kAligned>(space, args.x.row<const T>(row) + start, count, args.x);
  S* s = reinterpret_cast<S*>(x);
  if constexpr (kAdds) {
    s = fetch<N, kAligned>(space + plan.residual_offset, args.residual.row<const S>(row) + start,
                           count, args.residual);
  }

  const int64_t sample = kExtra == Extra::kResidual ? 0 : args.sample_of(row);
  const P* const weight = args.weight.row<const P>(sample) + start;
  const P* const bias = args.bias.row<const P>(sample) + start;
  const T* const gate =
      (kExtra == Extra::kRowGate ? args.row_gate.row<const T>(row)
                                 : (kAdds ? args.x_gate : args.gate).row<const T>(sample)) +
      start;
  const bool gates_x = kExtra == Extra::kRowGate && args.activation.before_norm;
  commit_copies();
  wait_for_copies<0>();
  if (!kAligned) __syncthreads();

  Floats<2> raw = {};
  for_each_vector<N, kAligned>(count, [&](auto vector) {
    Floats<N> values = vector.read(s);
    if constexpr (kAdds) {
      Floats<N> term = vector.read(x);
      if (kExtra == Extra::kAdaptiveResidual && args.x_gate) term *= vector.read(gate);
      const Packed<S, N> rounded = narrow<S>(term + values);
      vector.write(args.sum.row<S>(row) + start, rounded);
      vector.write(s, rounded);
      values = widen(rounded);
    }
    if (gates_x) values *= activated(args.activation, vector.read(gate));
    raw += Floats<2>{sum(values), sum(values * values)};
  });
  const Statistics statistics = whole
                                    ? statistics_from<N, kAligned>(raw, s, count, args.center, plan)
                                    : args.kept<float>(row);
  if (whole && args.statistics && threadIdx.x == 0 && count > 0) args.keep(row, statistics);

  const auto write_row = [&](auto* y, auto round) {
    for_each_vector<N, kAligned>(count, [&](auto vector) {
      // With no mean and no bias, a factor of s is one of y.
      const Floats<N> gates = kExtra == Extra::kRowGate
                                  ? activated(args.activation, vector.read(gate))
                              : kExtra == Extra::kGate ? vector.read(gate)
                                                       : Floats<N>::filled(1);
      const Floats<N> weights = vector.read(weight, bool(args.weight));
      const Floats<N> biases = vector.read(bias, bool(args.bias));
      const Floats<N> n = statistics.normalise(vector.read(s));
      vector.write(y + start, round(gates * ((weights + plan.weight_offset) * n + biases)));
    });
  };
  if ((kExtra == Extra::kNone || kExtra == Extra::kResidual) && args.writes_fp8)
    return write_row(args.y.row<uint8_t>(row), Fp8Encoder(args.fp8));
  write_row(args.y.row<T>(row), [](const Floats<N>& y) { return narrow<T>(y); });
}

// One block a row. The pivot is the mean of the row's first tile.
template <typename T, typename S>
__global__ void __launch_bounds__(kMostThreads)
    measure_wide_rows_kernel(const __grid_constant__ RowNormForward args) {
  constexpr int N = 8, kTile = N * kMostThreads;
  __shared__ SumSlots<1> first_slots;
  __shared__ SumSlots<2> second_slots;
  const int64_t row = blockIdx.x;
  float pivot = 0;
  double first = 0, second = 0;
  for (int64_t start = 0; start < args.width; start += kTile) {
    const int count = min(args.width - start, int64_t{kTile});
    const auto columns = Columns<N, Access::kMasked>::of_thread(0, count);
    Floats<N> s = columns.read(args.x.row<const T>(row) + start);
    if (args.x_gate) s *= columns.read(args.x_gate.row<const T>(args.sample_of(row)) + start);
    if (args.activation.before_norm)
      s *= activated(args.activation, columns.read(args.row_gate.row<const T>(row) + start));
    if (args.residual)
      s = widen(narrow<S>(s + columns.read(args.residual.row<const S>(row) + start)));
    if (start == 0 && args.center) pivot = block_sum(Floats<1>{sum(s)}, first_slots)[0] / count;
    const Floats<N> deviation = columns.zero_outside(s - pivot);
    if (args.center) first += sum(deviation);
    second += sum(deviation * deviation);
  }
  const Floats<2> moments = block_sum(
      Floats<2>{static_cast<float>(first / args.width), static_cast<float>(second / args.width)},
      second_slots);
  if (threadIdx.x != 0) return;
  args.keep(row, Statistics::from(pivot, moments[0], moments[1], args.epsilon));
}

template <typename T, typename S, typename P, Extra kExtra, bool kAligned>
void launch_kernel(RowNormForward args, const Gpu& gpu) {
  constexpr int N = kVectorLength<T>, kSlack = kAligned ? 0 : 16;
  constexpr int kResidualSize = adds(kExtra) ? sizeof(S) : 0;
  const int most_vectors =
      (dynamic_shared_bytes(gpu) - 2 * kSlack) / (kMostThreads * N * (sizeof(T) + kResidualSize));
  // More vectors a thread spread its fixed costs, and leave room for two wide rows on an SM.
  const int usual_vectors = std::min(args.width > 2048 * N && !kResidualSize ? 8 : 4, most_vectors);
  const RowSplit split(args.width, N, usual_vectors, most_vectors, kMostThreads, kAligned);
  if (split.segments > 1) {
    if (!args.statistics) args.statistics = {gpu.scratch<Statistics>(args.rows)};
    launch(measure_wide_rows_kernel<T, S>, gpu, {dim3(args.rows), kMostThreads}, args);
  }
  const int rows_per_block = split.threads > kWarpSize ? 1 : 128 / split.threads;
  const int64_t blocks = ceil_div(args.rows, rows_per_block) * split.segments;
  const int columns = std::min<int64_t>(split.segment_width, round_up(args.width, N));
  const int x_bytes = columns * sizeof(T) + kSlack;
  const int row_bytes = x_bytes + (kResidualSize ? columns * kResidualSize + kSlack : 0);

  const Plan plan{split.segments,
                  static_cast<int>(std::min<int64_t>(columns, args.width)),
                  row_bytes,
                  x_bytes,
                  1.f / args.width,
                  static_cast<float>(args.epsilon),
                  static_cast<float>(args.weight_offset)};
  launch(row_norm_forward_general_kernel<T, S, P, kExtra, kAligned>, gpu,
         {dim3(blocks), dim3(split.threads, rows_per_block),
          static_cast<size_t>(rows_per_block * row_bytes)},
         args, plan);
}

template <typename T, typename S, typename P, bool kAligned>
void launch_with_extra(const RowNormForward& args, const Gpu& gpu) {
  if (args.gate) return launch_kernel<T, T, T, Extra::kGate, kAligned>(args, gpu);
  if (args.adds && args.modulated)
    return launch_kernel<T, S, T, Extra::kAdaptiveResidual, kAligned>(args, gpu);
  if (args.row_gate) return launch_kernel<T, T, P, Extra::kRowGate, kAligned>(args, gpu);
  if (args.residual) return launch_kernel<T, S, P, Extra::kResidual, kAligned>(args, gpu);
  launch_kernel<T, T, P, Extra::kNone, kAligned>(args, gpu);
}

}  // namespace

void forward_general(const RowNormForward& args, const Gpu& gpu) {
  const DType dtype = args.x.dtype;
  dispatch_types(dtype, args.residual ? args.residual.dtype : dtype, [&](auto tag, auto sum_tag) {
    using T = typename decltype(tag)::type;
    using S = typename decltype(sum_tag)::type;
    dispatch_bool(has_aligned_inputs(args), [&](auto aligned) {
      if (args.parameter_dtype(dtype) == dtype)
        return launch_with_extra<T, S, T, aligned.value>(args, gpu);
      launch_with_extra<T, S, float, aligned.value>(args, gpu);
    });
  });
}

}  // namespace paddle_ops
