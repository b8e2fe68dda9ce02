// Calls of a few megabytes, where start-up is most of the time. These kernels take only plain
// calls, so that they are short, have no loop, and find their place without dividing.
#include "causal_conv/kernels.cuh"

namespace paddle_ops {
namespace {

constexpr int kLags = kFewLags, kHalo = kLags - 1;

// Channel-last, a thread takes a pair of channels for four tokens. More of either is slower.
constexpr int kPair = 2, kTokens = 4;

// x or dy. The outer stride is that of time or of the channels, whichever is not 1.
template <typename T>
struct Input {
  const T* data;
  int batch_stride, outer_stride;

  // The pair of channels at a time, or zeros outside [0, length).
  __device__ __forceinline__ Packed<T, kPair> pair(int row, int channel, int time,
                                                   unsigned length) const {
    return load_if<kPair>(time < length,
                          data + (row * batch_stride + channel) + time * outer_stride);
  }
};

// P is the parameters' type.
template <typename T, typename P>
struct SmallCall {
  Input<T> x;
  T* result;  // y or dx
  const P *weight, *bias;
  int channels, length, width;
  bool silu;

  __device__ __forceinline__ Taps<kLags> taps(int channel) const {
    return read_taps<P, kLags, false>(weight, bias, width, channel);
  }

  // σ(∞) is 1. Without a branch here, the tokens' exponentials overlap.
  __device__ __forceinline__ float activate(float z) const {
    return z * sigmoid(silu ? z : INFINITY);
  }
};

template <typename F>
__device__ __forceinline__ float convolve(const Taps<kLags>& taps, int width, F&& input) {
  float z = taps.bias;
#pragma unroll
  for (int lag = 0; lag < kLags; ++lag) {
    if (lag < width) z += taps.at[lag] * input(lag);
  }
  return z;
}

// A thread takes one vector of a row.
template <typename T, typename P>
__global__ void small_rows_kernel(const SmallCall<T, P> call) {
  constexpr int N = kVectorLength<T>;
  const int time = (blockIdx.x * blockDim.x + threadIdx.x) * N, row = blockIdx.z;
  const int channel = blockIdx.y * blockDim.y + threadIdx.y;
  if (channel >= call.channels || time >= call.length) return;
  const T* x = call.x.data + (row * call.x.batch_stride + channel * call.x.outer_stride + time);
  const auto own = load<N>(x);
  auto before = load<kLags>(time > 0 ? x - kLags : x);
  const auto taps = call.taps(channel);
  if (time == 0) before = {};
  const auto y = Floats<N>::from([&](int i) {
    return call.activate(convolve(taps, call.width, [&](int lag) {
      return i < lag ? widen(before)[kLags + i - lag] : widen(own)[i - lag];
    }));
  });
  store(call.result + ((row * call.channels + channel) * call.length + time), narrow<T>(y));
}

template <typename T, typename P>
__global__ void small_channel_last_kernel(const SmallCall<T, P> call) {
  const int channel = (blockIdx.x * blockDim.x + threadIdx.x) * kPair, row = blockIdx.z;
  const int first = (blockIdx.y * blockDim.y + threadIdx.y) * kTokens;
  if (channel >= call.channels) return;
  Packed<T, kPair> x[kHalo + kTokens];
#pragma unroll
  for (int i = -kHalo; i < kTokens; ++i)
    x[kHalo + i] = call.x.pair(row, channel, first + i, call.length);
  const Taps<kLags> taps[] = {call.taps(channel), call.taps(channel + 1)};
  T* to = call.result + ((row * call.length + first) * call.channels + channel);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const auto y = Floats<kPair>::from([&](int j) {
      const auto input = [&](int lag) { return widen(x[kHalo + i - lag])[j]; };
      return call.activate(convolve(taps[j], call.width, input));
    });
    if (first + i < call.length) store(to + i * call.channels, narrow<T>(y));
  }
}

constexpr int kRuns = 16, kBlockChannels = kWarpSize * kPair;  // of backward

// For whole taps. A token's dx needs the outputs up to kHalo tokens later, so a thread works those
// out too. Each block makes one part of the sums.
template <typename T, typename P>
__global__ void __launch_bounds__(kWarpSize* kRuns)
    small_backward_kernel(const SmallCall<T, P> call, const Input<T> all_dy, Partials partials) {
  const int wanted = blockIdx.x * kBlockChannels + threadIdx.x * kPair, row = blockIdx.z;
  const int channel = min(wanted, call.channels - kPair);
  const int first = (blockIdx.y * kRuns + threadIdx.y) * kTokens;
  const int length = channel == wanted ? call.length : 0;
  Packed<T, kPair> x[kHalo + kTokens + kHalo], dy[kTokens + kHalo];
#pragma unroll
  for (int i = -kHalo; i < kTokens + kHalo; ++i) {
    x[kHalo + i] = call.x.pair(row, channel, first + i, length);
    if (i >= 0) dy[i] = all_dy.pair(row, channel, first + i, length);
  }
  const auto read = [&](int j) {
    return read_taps<P, kLags, true>(call.weight, call.bias, kLags, channel + j);
  };
  const Taps<kLags> taps[] = {read(0), read(1)};

  __shared__ float of_run[kRuns][kBlockChannels][kLags + 1];  // by lag, and then the bias
  Floats<kPair> dx[kTokens] = {};
#pragma unroll
  for (int j = 0; j < kPair; ++j) {
    Floats<kLags + 1> sums = {};
#pragma unroll
    for (int i = 0; i < kTokens + kHalo; ++i) {
      const auto input = [&](int lag) { return widen(x[kHalo + i - lag])[j]; };
      const bool inside = first + i < length;
      const float slope = silu_derivative(convolve(taps[j], kLags, input));
      const float dz = widen(dy[i])[j] * (call.silu && inside ? slope : 1.f);
      if (i < kTokens) sums[kLags] += dz;
#pragma unroll
      for (int lag = 0; lag < kLags; ++lag) {
        if (i < kTokens && inside) sums[lag] += dz * input(lag);
        if (i >= lag && i - lag < kTokens) dx[i - lag][j] += dz * taps[j].at[lag];
      }
    }
#pragma unroll
    for (int k = 0; k <= kLags; ++k) of_run[threadIdx.y][threadIdx.x * kPair + j][k] = sums[k];
  }
  T* to = call.result + ((row * call.length + first) * call.channels + channel);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (call.result && first + i < length) store(to + i * call.channels, narrow<T>(dx[i]));
  }

  __syncthreads();
  static_assert(kWarpSize * kRuns >= kBlockChannels * (kLags + 1), "each sum needs a thread");
  const int thread = threadIdx.y * kWarpSize + threadIdx.x;
  const int in_block = thread / (kLags + 1), k = thread % (kLags + 1);
  const int summed = blockIdx.x * kBlockChannels + in_block;
  if (in_block >= kBlockChannels || summed >= call.channels) return;
  const int at = (row * gridDim.y + blockIdx.y) * call.channels + summed;
  *(k == kLags ? partials.dbias + at : partials.dweight + (at * kLags + kHalo - k)) =
      sum(Floats<kRuns>::from([&](int run) { return of_run[run][in_block][k]; }));
}

int64_t outer_stride(const ConvArgs& args, const Signal& signal) {
  return args.channel_last ? signal.time_stride : signal.channel_stride;
}

template <typename T>
Input<T> input_of(const ConvArgs& args, const Signal& signal) {
  return {signal.as<T>(), static_cast<int>(signal.batch_stride),
          static_cast<int>(outer_stride(args, signal))};
}

// Calls f(SmallCall<T, P>).
template <typename F>
void dispatch_small(const ConvArgs& args, const Signal& result, F&& f) {
  const auto as = [&](auto element, auto parameter) {
    using T = typename decltype(element)::type;
    using P = typename decltype(parameter)::type;
    f(SmallCall<T, P>{input_of<T>(args, args.x), result.as<T>(), args.weight.as<P>(),
                      args.bias.as<P>(), static_cast<int>(args.channels),
                      static_cast<int>(args.length), args.width, args.silu});
  };
  dispatch_float(args.x.dtype, [&](auto tag) {
    args.weight.dtype == DType::kFloat32 ? as(tag, Tag<float>()) : as(tag, tag);
  });
}

template <typename T, typename P>
void launch_forward(const Gpu& gpu, const ConvArgs& args, const SmallCall<T, P>& call) {
  const int64_t across = args.channel_last ? args.channels / kPair : args.length / kVectorLength<T>;
  const int64_t down = args.channel_last ? ceil_div(args.length, kTokens) : args.channels;
  const int lanes = lanes_for(across, kWarpSize), lines = kThreads / lanes;
  launch(args.channel_last ? small_channel_last_kernel<T, P> : small_rows_kernel<T, P>, gpu,
         {dim3(ceil_div(across, lanes), ceil_div(down, lines), args.batch), dim3(lanes, lines)},
         call);
}

template <typename T, typename P>
void launch_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads,
                     const Partials& partials, const SmallCall<T, P>& call) {
  const dim3 grid(ceil_div(args.channels, kBlockChannels), partials.parts / args.batch, args.batch);
  launch(small_backward_kernel<T, P>, gpu, {grid, dim3(kWarpSize, kRuns)}, call,
         input_of<T>(args, grads.dy), partials);
}

bool is_plain(const ConvArgs& args, const Signal& signal, int64_t most_elements) {
  constexpr int64_t kMostBlocks = 65535, kFarthest = 1 << 30;
  const int vector = args.channel_last ? kPair : 16 / size_of(args.x.dtype);
  const int64_t inner = args.channel_last ? args.channels : args.length;
  const int64_t outer = args.channel_last ? args.length : args.channels;
  const int64_t stride = outer_stride(args, signal);
  // Idle threads work out offsets past the end too.
  const int64_t farthest =
      args.batch * std::abs(signal.batch_stride) + (outer + kThreads * kTokens) * std::abs(stride);
  return args.width <= kLags && args.dilation == 1 && args.batch * inner * outer <= most_elements &&
         std::max(args.batch, outer) <= kMostBlocks && farthest < kFarthest &&
         is_aligned(signal.data, vector * size_of(args.x.dtype)) &&
         (inner | stride | signal.batch_stride) % vector == 0;
}

}  // namespace

bool small_forward_takes(const ConvArgs& args) { return is_plain(args, args.x, 1 << 22); }

// In short rows most of a block would idle.
bool small_backward_takes(const ConvArgs& args, const Signal& dy) {
  return args.channel_last && has_whole_taps(args, kLags) && 2 * args.length >= kRuns * kTokens &&
         is_plain(args, args.x, 1 << 21) && is_plain(args, dy, 1 << 21);
}

void small_forward(const Gpu& gpu, const ConvArgs& args) {
  dispatch_small(args, args.y, [&](const auto& call) { launch_forward(gpu, args, call); });
}

Partials small_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const int64_t parts = args.batch * ceil_div(args.length, kRuns * kTokens);
  const Partials partials = Partials::allocate(gpu, args, parts);
  dispatch_small(args, grads.dx,
                 [&](const auto& call) { launch_backward(gpu, args, grads, partials, call); });
  return partials;
}

}  // namespace paddle_ops
