// Forward for usual rows: aligned, and of a width that one block holds in registers. It is the
// general kernel less its choices, since a small call's time goes on fetching instructions and
// arguments: one row of 4,096 takes 40% less.
//
// A thread holds two vectors, and requests their parameters at once, where latency counts. Where
// throughput counts it holds four or eight, and spends no registers on parameters until it writes.

#include "common/cuda/cache_policy.cuh"
#include "common/divisor.h"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kLeastVectors = 96;  // in a row, which so has at least two warps of two vectors

// As few bytes as will do, the first needed first.
template <typename T, typename P>
struct Brief {
  const T* x;
  const T* extra;  // the residual, or the gate
  const P* weight;
  const P* bias;
  int width;
  int x_stride, extra_stride, weight_stride, bias_stride;
  Divisor rows_per_sample;  // all the rows, without modulation
  float share, epsilon, weight_offset;
  T* y;
  T* sum;
  Statistics* statistics;
};

// A warp takes kVectors runs of 32 vectors, one after another, so that a thread's addresses differ
// by constants.
template <int N, int kVectors>
struct Runs {
  int width;

  __device__ __forceinline__ static unsigned first() {
    return (threadIdx.x / kWarpSize * kWarpSize * kVectors + threadIdx.x % kWarpSize) * N;
  }

  template <typename T>
  __device__ __forceinline__ static T* at(T* row, int v) {
    return row + first() + v * kWarpSize * N;
  }

  __device__ __forceinline__ bool has(int v) const {
    return static_cast<int>(first()) < width - v * kWarpSize * N;
  }

  // Zero outside the row. What is streamed is the first to leave L2.
  template <bool kStreams, typename T>
  __device__ __forceinline__ Packed<T, N> read(const T* row, int v) const {
    Packed<T, N> packed = {};
    if constexpr (kStreams) {
      const CachePolicy evict_first(true);
      if (has(v)) packed = load<N>(at(row, v), evict_first);
    } else if (has(v)) {
      packed = load<N>(at(row, v));
    }
    return packed;
  }

  template <typename T>
  __device__ __forceinline__ void write(T* row, int v, const Packed<T, N>& packed) const {
    if (has(v)) store(at(row, v), packed);
  }
};

// The same vector, but the compiler cannot know that. Otherwise it keeps a vector widened between
// two uses, in twice the registers.
template <typename T, int N>
__device__ __forceinline__ Packed<T, N> opaque(Packed<T, N> packed, uint32_t zero) {
#pragma unroll
  for (uint32_t& word : packed.words) word |= sizeof(T) == 2 ? zero : 0;
  return packed;
}

template <int N>
__device__ __forceinline__ Floats<2> sum_and_squares(const Floats<N>& values) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) squares = fmaf(values[i], values[i], squares);
  return {sum(values), squares};
}

// The row's means, from sums_of(v) for each vector. RMS norms get zero for the first. Each pair of
// runs is summed apart, so that the bits do not depend on kVectors. `slots` has two floats a pair.
template <bool kCenter, int kVectors, typename F>
__device__ __forceinline__ Floats<2> row_means(float* slots, float share, F&& sums_of) {
  constexpr int kPairs = kVectors / 2, kHalf = kWarpSize / 2;
  // Each half of a warp adds up one of the two sums.
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const bool squares = !kCenter || lane >= kHalf;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const Floats<2> own = sums_of(2 * pair) + sums_of(2 * pair + 1);
    const float other = __shfl_xor_sync(kAllLanes, kCenter && squares ? own[0] : own[1], kHalf);
    const float total = warp_sum((squares ? own[1] : own[0]) + other, kHalf);
    if (lane % (kCenter ? kHalf : kWarpSize) == 0)
      slots[2 * (warp * kPairs + pair) + squares] = total;
  }
  __syncthreads();
  if (kVectors == 2 && blockDim.x <= 3 * kWarpSize) {  // the same sums, without shuffles
    const auto mean = [&](int which) {
      const float third = blockDim.x > 2 * kWarpSize ? slots[4 + which] : 0;
      return __fmul_rn(slots[which] + third + slots[2 + which], share);
    };
    return {kCenter ? mean(0) : 0, mean(1)};
  }
  float total = 0;
#pragma unroll
  for (unsigned pair = lane % kHalf, i = 0; i < kVectors; pair += kHalf, ++i) {
    if (pair < blockDim.x / kWarpSize * kPairs) total += slots[2 * pair + squares];
  }
  const float mean = __fmul_rn(warp_sum(total, kHalf), share);
  if (!kCenter) return {0, mean};
  return {__shfl_sync(kAllLanes, mean, 0), __shfl_sync(kAllLanes, mean, kHalf)};
}

// The largest block, and how many of those an SM must hold. That bounds the plain kernels to 32, 40
// or 48 registers, which decides how many rows are in flight.
struct Bounds {
  int threads, blocks;
};

template <typename T, typename P, Extra kExtra, bool kCenter, int kVectors>
constexpr Bounds kBounds = kExtra != Extra::kNone || sizeof(P) > sizeof(T) || kVectors == 8
                               ? Bounds{1024, 1}
                               : Bounds{kCenter         ? 640
                                        : kVectors == 4 ? 768
                                                        : 1024,
                                        2};

template <typename T, typename P, Extra kExtra, bool kCenter, int kVectors, bool kStreams>
__global__ void __launch_bounds__((kBounds<T, P, kExtra, kCenter, kVectors>.threads),
                                  PADDLE_OPS_HOPPER_CODE
                                      ? (kBounds<T, P, kExtra, kCenter, kVectors>.blocks)
                                      : 1)
    row_norm_forward_registers_kernel(const Brief<T, P> args) {
  constexpr int N = kVectorLength<T>;
  constexpr bool kEarly = kVectors == 2;
  __shared__ float slots[kCenter ? 2 : 1][kVectors * kWarpSize];
  const Runs<N, kVectors> runs{args.width};
  const int64_t row = blockIdx.x, written = row * unsigned(args.width);
  // Zeros that the compiler cannot tell to be zero, or equal.
  const auto zero = [&](int which) -> uint32_t { return args.width >> (29 + which); };
  const auto read = [&](Runs<N, kVectors> wanted, const auto* from, int v) {
    return wanted.template read<kStreams>(from, v);
  };

  Packed<T, N> s[kVectors], extra[kVectors];
  Packed<P, N> weight[kVectors], bias[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    s[v] = read(runs, args.x + row * args.x_stride, v);
    if (kExtra == Extra::kResidual) extra[v] = read(runs, args.extra + row * args.extra_stride, v);
  }
  const int64_t sample =
      kCenter && kExtra != Extra::kResidual ? blockIdx.x / args.rows_per_sample : 0;
  const auto read_parameters = [&](int v) {
    const auto read_one = [&](const auto* parameter, int stride) {
      return read({parameter ? args.width : 0}, parameter + sample * stride, v);
    };
    weight[v] = read_one(args.weight, args.weight_stride);
    if (kCenter) bias[v] = read_one(args.bias, args.bias_stride);
    if (kExtra == Extra::kGate) extra[v] = read_one(args.extra, args.extra_stride);
  };
#pragma unroll
  for (int v = 0; v < kVectors && kEarly; ++v) read_parameters(v);
  if (!kEarly && blockIdx.x == 0) {  // or the first rows would wait for memory at each vector
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (args.weight && runs.has(v)) prefetch_to_l2(runs.at(args.weight, v));
      if (kCenter && args.bias && runs.has(v)) prefetch_to_l2(runs.at(args.bias, v));
    }
  }

#pragma unroll
  for (int v = 0; v < kVectors && kExtra == Extra::kResidual; ++v) {
    s[v] = narrow<T>(widen(s[v]) + widen(extra[v]));
    runs.write(args.sum + written, v, s[v]);
  }
  if (!kEarly) read_parameters(0);
  float pivot = 0;
  Floats<2> means = row_means<kCenter, kVectors>(
      slots[0], args.share, [&](int v) { return sum_and_squares(widen(s[v])); });
  if constexpr (kCenter) {
    if (__builtin_expect(variance_cancels(means), 0)) {
      pivot = means[0];
      means = row_means<true, kVectors>(slots[1], args.share, [&](int v) {
        const Floats<2> sums = sum_and_squares(widen(opaque(s[v], zero(0))) - pivot);
        return runs.has(v) ? sums : Floats<2>{};
      });
    }
  }
  const Statistics statistics = Statistics::from(pivot, means[0], means[1], args.epsilon);
  if (args.statistics && threadIdx.x == 0) args.statistics[row] = statistics;

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (kEarly && !runs.has(v)) return;
    if (!kEarly && v + 1 < kVectors) read_parameters(v + 1);
    const Floats<N> values = widen(opaque(s[v], zero(1)));
    Floats<N> y = (widen(weight[v]) + args.weight_offset) *
                  (kCenter ? statistics.normalise(values) : values * statistics.rstd);
    if (kCenter) y += widen(bias[v]);
    if (kExtra == Extra::kGate) y *= widen(extra[v]);
    runs.write(args.y + written, v, narrow<T>(y));
  }
}

template <typename T, typename P>
Brief<T, P> brief_of(const RowNormForward& args) {
  const Rows& extra = args.residual ? args.residual : args.gate;
  return {args.x.as<T>(),
          extra.as<T>(),
          args.weight.as<P>(),
          args.bias.as<P>(),
          int(args.width),
          int(args.x.stride),
          int(extra.stride),
          int(args.weight.stride),
          int(args.bias.stride),
          Divisor(args.rows_per_sample),
          1.f / args.width,
          float(args.epsilon),
          float(args.weight_offset),
          args.y.as<T>(),
          args.sum.as<T>(),
          args.statistics.as<Statistics>()};
}

// Whether four vectors a thread beat two, which would take this many threads.
bool four_are_faster(const RowNormForward& args, int64_t threads, const Gpu& gpu) {
  if (threads <= 3 * kWarpSize) return false;  // too many of the four would be empty
  // Full blocks that give each of an SM's four schedulers one warp or two use all its registers.
  // That gains a 16-bit layer norm 0.5% in a long call.
  const bool fills_sm = args.center && !args.modulated && !args.residual &&
                        size_of(args.parameter_dtype(args.x.dtype)) == 2 &&
                        args.width == 2 * kVectorLength<Half> * threads &&
                        threads % (4 * kWarpSize) == 0 && threads <= 8 * kWarpSize;
  if (fills_sm && args.rows * threads > gpu.sm_count * 16384) return false;
  return args.rows * threads > gpu.sm_count * 768;
}

// Whether it launches depends on the width alone.
template <typename T, typename P, Extra kExtra, bool kCenter, int kVectors = 2>
bool launch_forward(const RowNormForward& args, const Gpu& gpu) {
  constexpr int kMostVectors = kExtra == Extra::kNone && sizeof(P) == sizeof(T) ? 8 : 4;
  constexpr Bounds kLimit = kBounds<T, P, kExtra, kCenter, kVectors>;
  const int64_t threads = round_up(ceil_div(args.width, kVectors * kVectorLength<T>), kWarpSize);
  if constexpr (kVectors < kMostVectors) {
    if (threads > kLimit.threads || (kVectors == 2 && four_are_faster(args, threads, gpu)))
      return launch_forward<T, P, kExtra, kCenter, 2 * kVectors>(args, gpu);
  }
  if (threads > kLimit.threads) return false;
  auto kernel = row_norm_forward_registers_kernel<T, P, kExtra, kCenter, kVectors, false>;
  if constexpr (kExtra == Extra::kGate) {
    // With five tensors, streaming gains 6% while they fit in L2, and 3% at three times its size.
    // It loses 1% to 3% on large ones.
    if (args.per_token() && 5 * args.rows * args.width * int{sizeof(T)} <= 3 * gpu.l2_bytes)
      kernel = row_norm_forward_registers_kernel<T, P, kExtra, kCenter, kVectors, true>;
  }
  launch(kernel, gpu, {dim3(args.rows), dim3(threads)}, brief_of<T, P>(args));
  return true;
}

}  // namespace

bool forward_in_registers(const RowNormForward& args, const Gpu& gpu) {
  const int length = 16 / size_of(args.x.dtype);
  const std::initializer_list<Rows> inputs = {args.x, args.residual, args.weight, args.bias,
                                              args.gate};
  if (args.width < kLeastVectors * length || args.rows > kMaxBlocks) return false;
  if (!are_aligned(args.width, length, inputs) || !have_short_strides(inputs)) return false;
  if (args.writes_fp8 || (args.bias && !args.center)) return false;
  if (args.residual && args.residual.dtype != args.x.dtype) return false;

  bool launched = false;
  const auto launch_for = [&](auto tag, auto parameter_tag) {
    using T = typename decltype(tag)::type;
    using P = typename decltype(parameter_tag)::type;
    dispatch_bool(args.center, [&](auto center) {
      launched = args.gate       ? launch_forward<T, T, Extra::kGate, true>(args, gpu)
                 : args.residual ? launch_forward<T, P, Extra::kResidual, center.value>(args, gpu)
                                 : launch_forward<T, P, Extra::kNone, center.value>(args, gpu);
    });
  };
  dispatch_types(args.x.dtype, args.parameter_dtype(args.x.dtype), launch_for);
  return launched;
}

}  // namespace paddle_ops
