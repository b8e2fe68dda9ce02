// What the GPU kernels share. The fast ones know nothing of states or of how sequences are given:
// they read zeros before a row, and obey links.cuh. causal_conv_gpu.cu chooses among them.
#pragma once

#include <algorithm>

#include "causal_conv/causal_conv.h"
#include "common/cuda/cache_policy.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/divisor.h"

namespace paddle_ops {

// Kernels that keep a filter in registers are compiled for at most so many taps. Those for the
// widest take no links.
constexpr int kFewLags = 4, kMostLags = 8, kWideLags = 16;
constexpr int kThreads = 128;

// The narrowest filter that a kernel for so many taps is given.
constexpr int least_width(int lags) { return lags == kFewLags ? 1 : lags / 2 + 1; }

// One channel's parameters, or their gradients.
template <int kLags>
struct Taps {
  Floats<kLags> at;  // by lag; zero past the width
  float bias;
};

// Sums over parts of the tokens, which sum_partials adds up.
struct Partials {
  float* dweight = nullptr;  // [parts, channels, width]
  float* dbias = nullptr;    // [parts, channels]
  int64_t parts = 0;

  static Partials allocate(const Gpu& gpu, const Filter& filter, int64_t parts) {
    float* memory = gpu.scratch<float>(parts * filter.channels * (filter.width + 1));
    return {memory, memory + parts * filter.channels * filter.width, parts};
  }

  __device__ __forceinline__ float& tap(const Filter& filter, int64_t part, int64_t channel,
                                        int64_t lag) const {
    return dweight[filter.tap_index(part * filter.channels + channel, lag)];
  }

  __device__ __forceinline__ float& bias(const Filter& filter, int64_t part,
                                         int64_t channel) const {
    return dbias[part * filter.channels + channel];
  }

  template <int kLags>
  __device__ __forceinline__ void store(const Filter& filter, int64_t part, int64_t channel,
                                        const Taps<kLags>& dtaps) const {
    float* newest = &tap(filter, part, channel, 0);
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      if (lag < filter.width) newest[-lag] = dtaps.at[lag];
    }
    bias(filter, part, channel) = dtaps.bias;
  }

  void add_up(const Gpu& gpu, const Filter& filter, Buffer weight_sum, Buffer bias_sum) const {
    sum_partials(gpu, {{dweight, weight_sum, filter.channels * filter.width, parts},
                       {dbias, bias_sum, filter.channels, parts}});
  }
};

template <int N, typename T>
__device__ __forceinline__ Packed<T, N> load_if(bool wanted, const T* from) {
  return wanted ? load<N>(from) : Packed<T, N>{};
}

__device__ __forceinline__ void prefetch_to_l1(const void* at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

template <typename T>
struct Strided {
  T* first = nullptr;
  int64_t step = 0;

  __device__ __forceinline__ T* operator+(int64_t i) const { return first + i * step; }
};

// One element, in a register of its own until its value is needed.
template <typename T>
struct Scalar {
  uint32_t word;

  __device__ __forceinline__ static Scalar load_if(bool wanted, const T* from) {
    uint32_t word = wanted ? load<1>(from).words[0] : 0;
    asm("" : "+r"(word));  // or the compiler narrows it, and masks it again for each use
    return {word};
  }

  template <int N>
  __device__ __forceinline__ static Scalar within(const Packed<T, N>& packed, int i) {
    return {packed.words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8};
  }

  __device__ __forceinline__ float value() const {
    return widen(Packed<T, 4 / sizeof(T)>{word})[0];
  }

  __device__ __forceinline__ void store(T* to) const {
    paddle_ops::store(to, Packed<T, 1>{static_cast<typename Packed<T, 1>::Word>(word)});
  }
};

template <typename T, int N>
struct Scalars {
  Scalar<T> of[N];

  __device__ __forceinline__ Floats<N> values() const {
    return Floats<N>::from([&](int i) { return of[i].value(); });
  }
};

template <typename T>
__device__ __forceinline__ float value_if(bool wanted, const T* from) {
  return Scalar<T>::load_if(wanted, from).value();
}

template <typename T>
__device__ __forceinline__ void store_one(T* to, float value) {
  store(to, narrow<T>(Floats<1>{value}));
}

// Calls f(i, lag) for each of N tokens and each tap.
template <int N, int kLags, typename F>
__device__ __forceinline__ void for_each_tap(const Filter& filter, F&& f) {
#pragma unroll
  for (int lag = 0; lag < kLags; ++lag) {
    if (lag >= least_width(kLags) && lag >= filter.width) break;
#pragma unroll
    for (int i = 0; i < N; ++i) f(i, lag);
  }
}

// Whether each channel's taps are one aligned vector.
PADDLE_OPS_INLINE bool has_whole_taps(const Filter& filter, int lags) {
  return filter.width == lags && is_aligned(filter.weight.data, 16);
}

// P is the parameters' type, and `bias` may be null.
template <typename P, int kLags, bool kWhole, typename Index>
__device__ __forceinline__ Taps<kLags> read_taps(const P* weight, const P* bias, int width,
                                                 Index channel) {
  const P* oldest = weight + channel * width;
  const auto tap = [&](int lag) {
    if constexpr (kWhole)
      return widen(load<kLags>(oldest))[kLags - 1 - lag];
    else
      return value_if(lag < width, oldest + width - 1 - lag);
  };
  return {Floats<kLags>::from(tap), value_if(bias != nullptr, bias + channel)};
}

// Calls f(read), where read(channel) gives Taps. Branching out here keeps f's loads together.
template <typename T, int kLags, typename F>
__device__ __forceinline__ void with_taps(const Filter& filter, F&& f) {
  const auto as = [&](auto tag) {
    using P = typename decltype(tag)::type;
    const P *weight = filter.weight.as<P>(), *bias = filter.bias.as<P>();
    if (has_whole_taps(filter, kLags)) {
      f([&](int64_t channel) { return read_taps<P, kLags, true>(weight, bias, kLags, channel); });
    } else {
      f([&](int64_t channel) {
        return read_taps<P, kLags, false>(weight, bias, filter.width, channel);
      });
    }
  };
  with_parameter_type<T>(filter.weight.dtype, as);
}

template <typename T, int kLags>
__device__ __forceinline__ Taps<kLags> load_taps(const Filter& filter, int64_t channel) {
  Taps<kLags> taps;
  with_taps<T, kLags>(filter, [&](auto read) { taps = read(channel); });
  return taps;
}

template <int N>
__device__ __forceinline__ Floats<N> activate(const Filter& filter, const Floats<N>& z) {
  return filter.silu ? Floats<N>::from([&](int i) { return silu(z[i]); }) : z;
}

template <int N>
__device__ __forceinline__ Floats<N> times_silu_derivative(const Floats<N>& dy,
                                                           const Floats<N>& z) {
  return Floats<N>::from([&](int i) { return dy[i] * silu_derivative(z[i]); });
}

// The threads' index space, [outer, channels, inner], with either of the last two fastest.
struct Space {
  int64_t outer, channels, inner;
  bool channels_fastest;

  Launch launch() const {
    const int64_t blocks = ceil_div(outer * channels * inner, kThreads);
    return {dim3(std::min(blocks, kMaxBlocks)), dim3(kThreads)};
  }

  template <typename F>
  __device__ __forceinline__ void for_each(F&& f) const {
    const int64_t fastest = channels_fastest ? channels : inner;
    const int64_t middle = channels_fastest ? inner : channels;
    for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < outer * middle * fastest;
         i += int64_t{gridDim.x} * kThreads) {
      const int64_t low = i % fastest, mid = i / fastest % middle;
      f(i / fastest / middle, channels_fastest ? low : mid, channels_fastest ? mid : low);
    }
  }
};

inline int lags_for(const Filter& filter) {
  return filter.width <= kFewLags ? kFewLags : (filter.width <= kMostLags ? kMostLags : kWideLags);
}

// Calls f(std::integral_constant<int, kFewLags or kMostLags>).
template <typename F>
void dispatch_lags(const Filter& filter, F&& f) {
  dispatch_int<kFewLags, kMostLags>(lags_for(filter), f);
}

inline int lanes_for(int64_t items, int most) {
  int lanes = 1;
  while (lanes < most && lanes < items) lanes *= 2;
  return lanes;
}

// A head is the tokens of a sequence that read its initial state.
inline int64_t head_length(const ConvArgs& args) { return args.initial_states ? args.reach() : 0; }
int64_t head_parts(const ConvArgs& args);

// A fast backward leaves out the heads' outputs, and allocates head_parts() after the parts that it
// fills. If that is none, it may write the sums itself, and return nothing.

// Up to a few megabytes, aligned, in either layout; no links, no dilation, at most kFewLags taps.
bool small_forward_takes(const ConvArgs& args);
bool small_backward_takes(const ConvArgs& args, const Signal& dy);
void small_forward(const Gpu& gpu, const ConvArgs& args);
Partials small_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Time is contiguous; no dilation, at most kWideLags taps. `other` is dy, or x again.
bool rows_take(const ConvArgs& args, const Signal& other, bool linked);
void rows_forward(const Gpu& gpu, const ConvArgs& args);
Partials rows_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Of those calls, the ones whose rows suit a block each.
bool whole_rows_take(const ConvArgs& args);
Partials whole_rows_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Short rows of 16-bit elements that follow each other in memory, and are dilated or not whole
// vectors; no links, at most kWideLags taps.
bool slabs_take(const ConvArgs& args, const Signal& other, bool backward);
void slabs_forward(const Gpu& gpu, const ConvArgs& args);
Partials slabs_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Time is contiguous, in short rows; any alignment and dilation, no links, at most kFewLags taps.
bool short_takes(const ConvArgs& args);
void short_forward(const Gpu& gpu, const ConvArgs& args);
Partials short_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Any alignment, and all but extreme widths and dilations. Time is contiguous unless there are more
// than kFewLags taps.
bool tiles_take(const ConvArgs& args, bool linked);
void tiles_forward(const Gpu& gpu, const ConvArgs& args);
Partials tiles_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// Channels are contiguous; any alignment and dilation, at most kMostLags taps.
void channel_last_forward(const Gpu& gpu, const ConvArgs& args);
Partials channel_last_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// The same for more taps, up to kWideLags, with no links.
bool wide_takes(const ConvArgs& args, const Signal& other);
void wide_forward(const Gpu& gpu, const ConvArgs& args);
Partials wide_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// The same up to this width.
constexpr int kWidestColumn = 96;
void columns_forward(const Gpu& gpu, const ConvArgs& args);
Partials columns_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// One thread an element, for any call. Backward is complete, with the states and the sums.
void general_forward(const Gpu& gpu, const ConvArgs& args);
void general_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads);

// The ends of each sequence, where states come in. These run after a fast kernel, and overwrite
// what it wrote there.
void ends_forward(const Gpu& gpu, const ConvArgs& args, bool redo_heads);
// At most kMostLags taps. The heads' sums go to the last head_parts() of the partials.
void ends_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads,
                   const Partials& partials);

}  // namespace paddle_ops
