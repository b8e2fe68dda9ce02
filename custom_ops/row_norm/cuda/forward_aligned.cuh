// The body of the narrow and the wide forward kernel, which hold an aligned row in registers. It
// has few choices at run time, since a small call's time goes on fetching instructions and
// arguments. Each kernel supplies a Layout, which says how threads share the row:
//
//   kVectors           how many vectors a thread holds
//   kEarlyParameters   whether it requests their parameters at once, or only as it writes
//   exists()           whether a row does
//   first(), step()    its first vector of that row, and the distance to its next
//   means(), any()     reductions over the threads of the row
#pragma once

#include "common/cuda/cache_policy.cuh"
#include "common/cuda/predicated.cuh"
#include "common/cuda/reduce.cuh"
#include "common/divisor.h"
#include "row_norm/cuda/kernels.cuh"

namespace paddle_ops {

// As few bytes as will do, the first needed first.
template <typename T, typename P>
struct ForwardParams {
  const T* x;
  const T* extra;  // the residual, or a gate
  const P* weight;
  const P* bias;
  int width, rows;
  int x_stride, extra_stride, weight_stride, bias_stride;
  Divisor rows_per_sample;  // all the rows, without modulation
  float inverse_width, epsilon, weight_offset;
  T* y;
  T* sum;
  Statistics* statistics;
  const T* x_gate;
  int x_gate_stride;
  GateActivation activation;

  static ForwardParams of(const RowNormForward& args) {
    const Rows& extra = args.residual ? args.residual : args.row_gate ? args.row_gate : args.gate;
    return {args.x.as<T>(),
            extra.as<T>(),
            args.weight.as<P>(),
            args.bias.as<P>(),
            int(args.width),
            int(args.rows),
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
            args.statistics.as<Statistics>(),
            args.x_gate.as<T>(),
            int(args.x_gate.stride),
            args.activation};
  }
};

// A thread's vectors of N elements, in a row of this width.
template <typename Layout, int N>
struct OwnVectors {
  int width;

  template <typename T>
  __device__ __forceinline__ static T* at(T* row, int v) {
    return row + Layout::first() * N + v * Layout::step() * N;
  }

  __device__ __forceinline__ bool has(int v) const {
    return static_cast<int>(Layout::first() * N) < width - v * Layout::step() * N;
  }

  // Zero outside the row.
  template <typename T>
  __device__ __forceinline__ Packed<T, N> read(const T* row, int v) const {
    return load_or_zero<N>(has(v), at(row, v));
  }

  template <typename T>
  __device__ __forceinline__ void write(T* row, int v, const Packed<T, N>& packed) const {
    if (has(v)) store(at(row, v), packed);
  }
};

// Each `use`, 0 or 1, gets a zero of its own from the width.
template <typename T, int N>
__device__ __forceinline__ Packed<T, N> still_packed(Packed<T, N> packed, int width, int use) {
  return opaque_by_zero(packed, width >> (29 + use));
}

template <int N>
__device__ __forceinline__ Floats<2> sum_and_squares(const Floats<N>& values) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) squares = fmaf(values[i], values[i], squares);
  return {sum(values), squares};
}

template <bool kCenter, typename Layout, typename T, typename P, int N>
__device__ __forceinline__ Statistics measure_row(const Packed<T, N> (&s)[Layout::kVectors],
                                                  OwnVectors<Layout, N> own,
                                                  const ForwardParams<T, P>& args) {
  float pivot = 0;
  Floats<2> means = Layout::template means<kCenter, 0>(
      args.inverse_width, [&](int v) { return sum_and_squares(widen(s[v])); });
  if constexpr (kCenter) {
    const bool cancels = variance_cancels(means[0], means[1]);
    if (__builtin_expect(Layout::any(cancels), 0)) {
      if (cancels) pivot = means[0];  // any other row of the warp gets the same sums again
      means = Layout::template means<true, 1>(args.inverse_width, [&](int v) {
        const Floats<2> sums = sum_and_squares(widen(still_packed(s[v], args.width, 0)) - pivot);
        return own.has(v) ? sums : Floats<2>{};
      });
    }
  }
  return Statistics::from(pivot, means[0], means[1], args.epsilon);
}

// A thread's vectors of x, and of the residual or the gate.
template <typename T, int kVectors>
struct HeldRow {
  Packed<T, kVectorLength<T>> s[kVectors], extra[kVectors];
};

template <typename Layout, Extra kExtra, typename T, typename P>
__device__ __forceinline__ HeldRow<T, Layout::kVectors> read_row(const ForwardParams<T, P>& args,
                                                                 unsigned index) {
  const OwnVectors<Layout, kVectorLength<T>> own{Layout::exists(index, args.rows) ? args.width : 0};
  const int64_t row = index;
  HeldRow<T, Layout::kVectors> held;
#pragma unroll
  for (int v = 0; v < Layout::kVectors; ++v) {
    held.s[v] = own.read(args.x + row * args.x_stride, v);
    if (adds(kExtra) || kExtra == Extra::kRowGate)
      held.extra[v] = own.read(args.extra + row * args.extra_stride, v);
  }
  return held;
}

template <typename Layout, Extra kExtra, bool kCenter, typename T, typename P>
__device__ __forceinline__ void normalise_row(const ForwardParams<T, P>& args, unsigned index,
                                              HeldRow<T, Layout::kVectors> held) {
  constexpr int N = kVectorLength<T>, kVectors = Layout::kVectors;
  constexpr bool kEarly = Layout::kEarlyParameters;
  const OwnVectors<Layout, N> own{Layout::exists(index, args.rows) ? args.width : 0};
  const int64_t row = index, written = row * unsigned(args.width);
  auto& s = held.s;
  auto& extra = held.extra;
  Packed<P, N> weight[kVectors], bias[kVectors];
  const int64_t sample = kCenter && kExtra != Extra::kResidual ? index / args.rows_per_sample : 0;
  const auto read_parameters = [&](int v) {
    const auto read_one = [&](const auto* parameter, int stride) {
      return OwnVectors<Layout, N>{parameter ? own.width : 0}.read(parameter + sample * stride, v);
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
      if (args.weight && own.has(v)) prefetch_to_l2(own.at(args.weight, v));
      if (kCenter && args.bias && own.has(v)) prefetch_to_l2(own.at(args.bias, v));
    }
  }

  const bool gates_x = kExtra == Extra::kAdaptiveResidual && args.x_gate;
  Packed<T, N> x_gate[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors && gates_x; ++v)
    x_gate[v] = own.read(args.x_gate + sample * args.x_gate_stride, v);
#pragma unroll
  for (int v = 0; v < kVectors && adds(kExtra); ++v) {
    Floats<N> x = widen(s[v]);
    if (gates_x) x *= widen(x_gate[v]);
    s[v] = narrow<T>(x + widen(extra[v]));
    own.write(args.sum + written, v, s[v]);
  }
  if (!kEarly) read_parameters(0);
  const Statistics statistics = measure_row<kCenter>(s, own, args);
  if (kExtra == Extra::kRowGate) {
    const bool keeps = args.statistics && threadIdx.x == 0 && Layout::exists(index, args.rows);
    if (keeps) reinterpret_cast<float*>(args.statistics)[row] = statistics.rstd;
  } else if (args.statistics && threadIdx.x < 3 && Layout::exists(index, args.rows)) {
    // A float each, so that one store serves all the rows of a warp.
    const auto [pivot, rstd, remainder] = statistics;
    const float field = threadIdx.x == 0 ? pivot : threadIdx.x == 1 ? rstd : remainder;
    reinterpret_cast<float*>(args.statistics + row)[threadIdx.x] = field;
  }

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (kEarly && !own.has(v)) return;
    if (!kEarly && v + 1 < kVectors) read_parameters(v + 1);
    const Floats<N> values = widen(still_packed(s[v], args.width, 1));
    Floats<N> y = (widen(weight[v]) + args.weight_offset) *
                  (kCenter ? statistics.normalise(values) : values * statistics.rstd);
    if (kCenter) y += widen(bias[v]);
    if (kExtra == Extra::kGate) y *= widen(extra[v]);
    if (kExtra == Extra::kRowGate) y *= activated(args.activation, widen(extra[v]));
    own.write(args.y + written, v, narrow<T>(y));
  }
}

// The compile-time choices of a call.
template <typename Activation, typename Parameter, Extra kItsExtra, bool kCenters>
struct ForwardVariant {
  using Params = ForwardParams<Activation, Parameter>;
  static constexpr Extra kExtra = kItsExtra;
  static constexpr bool kCenter = kCenters;
  static constexpr bool kWiderParameters = sizeof(Parameter) > sizeof(Activation);
  // These need the fewest registers, and the kernels hold them to that.
  static constexpr bool kPlain = kExtra == Extra::kNone && !kWiderParameters;
};

// Calls f(ForwardVariant).
template <typename F>
void dispatch_forward_variant(const RowNormForward& args, F&& f) {
  dispatch_types(args.x.dtype, args.parameter_dtype(args.x.dtype), [&](auto tag, auto other_tag) {
    using T = typename decltype(tag)::type;
    using P = typename decltype(other_tag)::type;
    if (args.gate) return f(ForwardVariant<T, T, Extra::kGate, true>());
    if (args.adds && args.modulated)
      return f(ForwardVariant<T, T, Extra::kAdaptiveResidual, true>());
    if (args.row_gate) return f(ForwardVariant<T, P, Extra::kRowGate, false>());
    dispatch_bool(args.center, [&](auto center) {
      if (args.residual) return f(ForwardVariant<T, P, Extra::kResidual, center.value>());
      f(ForwardVariant<T, P, Extra::kNone, center.value>());
    });
  });
}

}  // namespace paddle_ops
