// Forward for any rows. A row waits in shared memory between its reduction and its store, so each
// byte is read once, and one kernel serves every width. A row too wide for that is measured by a
// kernel of its own, then written in segments.

#include "common/cuda/fp8.cuh"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kMostThreads = 1024;

struct Plan {
  int segments;  // more than one if measure_wide_rows_kernel has run
  int segment_width;
  int row_bytes;        // in shared memory
  int residual_offset;  // within those
  float share;          // 1 / width
  float epsilon;
  float weight_offset;
};

// N columns that are kStep apart. Only if kCut may some lie past the row's end.
template <int N, int kStep, bool kCut = false>
struct Vector {
  unsigned first;
  int left = 0;  // of the row, from `first` on

  __device__ __forceinline__ bool has(int i) const { return !kCut || i * kStep < left; }

  // Zero outside the row, and if not `present`.
  template <typename T>
  __device__ __forceinline__ Floats<N> read(const T* row, bool present = true) const {
    const T* from = row + first;
    if constexpr (kStep == 1) return widen(present ? load<N>(from) : Packed<T, N>{});
    const auto element = [&](int i) {
      return widen(has(i) ? load<1>(from + i * kStep) : Packed<T, 1>{})[0];
    };
    return present ? Floats<N>::from(element) : Floats<N>{};
  }

  template <typename T>
  __device__ __forceinline__ void write(T* row, const Packed<T, N>& packed) const {
    T* to = row + first;
    if constexpr (kStep == 1) {
      store(to, packed);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (has(i)) store(to + i * kStep, element_of(packed, i));
      }
    }
  }

  __device__ __forceinline__ Floats<N> zero_outside(const Floats<N>& values) const {
    return Floats<N>::from([&](int i) { return has(i) ? values[i] : 0.f; });
  }
};

// Calls f for each of this thread's vectors. Unless kAligned, their elements are a warp apart, and
// the last may be cut short: it is kept out of the loop, which would be bound by its checks.
template <int N, bool kAligned, typename F>
__device__ __forceinline__ void for_each_vector(unsigned count, F&& f) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned end = kAligned ? count : count - count % (kWarpSize * N);
  unsigned first = kAligned ? threadIdx.x * N : (threadIdx.x - lane) * N + lane;
#pragma unroll 1
  for (; first < end; first += blockDim.x * N) f(Vector<N, kAligned ? 1 : kWarpSize>{first});
  if constexpr (!kAligned) {
    if (first < count) f(Vector<N, kWarpSize, true>{first, static_cast<int>(count - first)});
  }
}

// Starts to copy a row to `space`, and returns where it will lie. If kAligned, a thread copies its
// own vectors. Otherwise the row keeps its place within 16 bytes, and takes up to 16 more.
template <int N, bool kAligned, typename T>
__device__ __forceinline__ T* fetch(char* space, const T* row, unsigned count, const Rows& tensor) {
  constexpr int kInPiece = kVectorLength<T>;
  T* const to = reinterpret_cast<T*>(space);
  if constexpr (kAligned) {
    for_each_vector<N, true>(count, [&](auto vector) {
#pragma unroll
      for (int i = 0; i < N; i += kInPiece)
        copy_async(to + vector.first + i, row + vector.first + i);
    });
    return to;
  } else {
    const unsigned skew = reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T);
    if (__builtin_expect(count == 0 || row + count + kInPiece > tensor.end, 0)) {
      // The last piece might reach past the tensor.
      const unsigned left = min((skew + count) % kInPiece, count);
      count -= left;
      if (threadIdx.x < left) to[skew + count + threadIdx.x] = row[count + threadIdx.x];
      if (count == 0) return to + skew;
    }
    for_each_vector<kInPiece, true>(
        skew + count, [&](auto piece) { copy_async(to + piece.first, row - skew + piece.first); });
    return to + skew;
  }
}

template <int N, bool kAligned, typename S>
__device__ __forceinline__ Statistics statistics_from(Floats<2> raw, const S* s, unsigned count,
                                                      bool center, const Plan& plan) {
  __shared__ SumSlots<2> slots[2];
  raw = block_sum(raw, slots[0]) * plan.share;
  const bool cancels = center && variance_cancels(raw);
  // A block whose sums need barriers has one row; others have whole rows in each warp.
  if (__any_sync(kAllLanes, cancels)) {
    Floats<2> central = {};
    for_each_vector<N, kAligned>(count, [&](auto vector) {
      const Floats<N> deviation = vector.zero_outside(vector.read(s) - raw[0]);
      central += Floats<2>{sum(deviation), sum(deviation * deviation)};
    });
    central = block_sum(central, slots[1]) * plan.share;
    if (cancels) return Statistics::from(raw[0], central[0], central[1], plan.epsilon);
  }
  return Statistics::from(0, center ? raw[0] : 0, raw[1], plan.epsilon);
}

template <typename T, typename S, typename P, Extra kExtra, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    row_norm_forward_kernel(const __grid_constant__ RowNormForward args,
                            const __grid_constant__ Plan plan) {
  constexpr int N = kVectorLength<T>;
  constexpr bool kAdds = kExtra == Extra::kResidual;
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

  const int64_t sample = kAdds ? 0 : args.sample_of(row);
  const P* const weight = args.weight.row<const P>(sample) + start;
  const P* const bias = args.bias.row<const P>(sample) + start;
  const T* const gate = args.gate.row<const T>(sample) + start;
  commit_copies();
  wait_for_copies<0>();
  if (!kAligned) __syncthreads();

  Floats<2> raw = {};
  for_each_vector<N, kAligned>(count, [&](auto vector) {
    Floats<N> values = vector.read(s);
    if constexpr (kAdds) {
      const Packed<S, N> rounded = narrow<S>(vector.read(x) + values);
      vector.write(args.sum.row<S>(row) + start, rounded);
      vector.write(s, rounded);
      values = widen(rounded);
    }
    raw += Floats<2>{sum(values), sum(values * values)};
  });
  Statistics* const kept = args.statistics.as<Statistics>() + row;
  const Statistics statistics =
      whole ? statistics_from<N, kAligned>(raw, s, count, args.center, plan) : *kept;
  if (whole && args.statistics && threadIdx.x == 0 && count > 0) *kept = statistics;

  const auto write_row = [&](auto* y, auto round) {
    for_each_vector<N, kAligned>(count, [&](auto vector) {
      const Floats<N> gates = kExtra == Extra::kGate ? vector.read(gate) : Floats<N>::filled(1);
      const Floats<N> weights = vector.read(weight, bool(args.weight));
      const Floats<N> biases = vector.read(bias, bool(args.bias));
      const Floats<N> n = statistics.normalise(vector.read(s));
      vector.write(y + start, round(gates * ((weights + plan.weight_offset) * n + biases)));
    });
  };
  if (kExtra != Extra::kGate && args.writes_fp8)
    return write_row(args.y.row<uint8_t>(row), Fp8Encoder(args.fp8));
  write_row(args.y.row<T>(row), [](const Floats<N>& y) { return narrow<T>(y); });
}

// One block a row. The pivot is the mean of the row's first stretch.
template <typename T, typename S>
__global__ void __launch_bounds__(kMostThreads)
    measure_wide_rows_kernel(const __grid_constant__ RowNormForward args) {
  constexpr int N = 8, kStretch = N * kMostThreads;
  __shared__ SumSlots<1> first_slots;
  __shared__ SumSlots<2> second_slots;
  const int64_t row = blockIdx.x;
  float pivot = 0;
  double first = 0, second = 0;
  for (int64_t start = 0; start < args.width; start += kStretch) {
    const Columns<N, false> columns{static_cast<int>(min(args.width - start, int64_t{kStretch}))};
    Floats<N> s = widen(columns.read(args.x.row<const T>(row) + start, 0));
    if (args.residual)
      s = widen(narrow<S>(s + widen(columns.read(args.residual.row<const S>(row) + start, 0))));
    if (start == 0 && args.center)
      pivot = block_sum(Floats<1>{sum(s)}, first_slots)[0] / columns.count;
    const Floats<N> deviation = columns.zero_outside(s - pivot, 0);
    if (args.center) first += sum(deviation);
    second += sum(deviation * deviation);
  }
  const Floats<2> moments = block_sum(
      Floats<2>{static_cast<float>(first / args.width), static_cast<float>(second / args.width)},
      second_slots);
  if (threadIdx.x != 0) return;
  args.statistics.as<Statistics>()[row] =
      Statistics::from(pivot, moments[0], moments[1], args.epsilon);
}

template <typename T, typename S, typename P, Extra kExtra, bool kAligned>
void launch_forward(RowNormForward args, const Gpu& gpu) {
  constexpr int N = kVectorLength<T>, kSlack = kAligned ? 0 : 16;
  constexpr int kResidualSize = kExtra == Extra::kResidual ? sizeof(S) : 0;
  const int most_vectors =
      (dynamic_shared_bytes(gpu) - 2 * kSlack) / (kMostThreads * N * (sizeof(T) + kResidualSize));
  // More vectors a thread spread its fixed costs, and leave room for two wide rows on an SM.
  const int usual_vectors =
      std::min(args.width > 2048 * N && !kResidualSize ? 8 : kUsualVectors, most_vectors);
  const RowTeam team(args.width, N, usual_vectors, most_vectors, kMostThreads, kAligned);
  if (team.segments > 1) {
    if (!args.statistics) args.statistics = {gpu.scratch<Statistics>(args.rows)};
    launch(measure_wide_rows_kernel<T, S>, gpu, {dim3(args.rows), kMostThreads}, args);
  }
  const int rows_a_block = team.threads > kWarpSize ? 1 : 128 / team.threads;
  const int64_t blocks = ceil_div(args.rows, rows_a_block) * team.segments;
  const int columns = std::min<int64_t>(team.segment_width, round_up(args.width, N));
  const int x_bytes = columns * sizeof(T) + kSlack;
  const int row_bytes = x_bytes + (kResidualSize ? columns * kResidualSize + kSlack : 0);

  const Plan plan{team.segments,
                  static_cast<int>(std::min<int64_t>(columns, args.width)),
                  row_bytes,
                  x_bytes,
                  1.f / args.width,
                  static_cast<float>(args.epsilon),
                  static_cast<float>(args.weight_offset)};
  launch(row_norm_forward_kernel<T, S, P, kExtra, kAligned>, gpu,
         {dim3(blocks), dim3(team.threads, rows_a_block),
          static_cast<size_t>(rows_a_block * row_bytes)},
         args, plan);
}

template <typename T, typename S, typename P, Extra kExtra>
void choose_access(const RowNormForward& args, const Gpu& gpu) {
  const bool aligned = are_aligned(args.width, kVectorLength<T>,
                                   {args.x, args.residual, args.weight, args.bias, args.gate});
  dispatch_bool(aligned,
                [&](auto flag) { launch_forward<T, S, P, kExtra, flag.value>(args, gpu); });
}

}  // namespace

void row_norm_forward_gpu(const RowNormForward& args, const Gpu& gpu) {
  if (forward_in_registers(args, gpu) || forward_by_tiles(args, gpu)) return;
  dispatch_types(args.x.dtype, args.residual ? args.residual.dtype : args.x.dtype,
                 [&](auto tag, auto sum_tag) {
                   using T = typename decltype(tag)::type;
                   using S = typename decltype(sum_tag)::type;
                   if (args.gate) return choose_access<T, T, T, Extra::kGate>(args, gpu);
                   dispatch_bool(args.parameter_dtype(args.x.dtype) == DType::kFloat32,
                                 [&](auto wide) {
                                   using P = std::conditional_t<wide.value, float, T>;
                                   if (args.residual)
                                     return choose_access<T, S, P, Extra::kResidual>(args, gpu);
                                   choose_access<T, T, P, Extra::kNone>(args, gpu);
                                 });
                 });
}

}  // namespace paddle_ops
