// Backward over rows of a few thousand tokens. A block loads a whole row at once and ends with
// it, so the card's accesses sweep through memory in order. That is 3-4% faster than warps that
// each walk along a row.
#include "causal_conv/window.cuh"
#include "common/cuda/straight_code.cuh"

namespace paddle_ops {
namespace {

constexpr int N = 8;          // 16-bit elements in a vector
constexpr int kInFlight = 4;  // vectors of each input, for a thread
constexpr int kMostThreads = 256;

template <typename T, Rows kRows>
__global__ void __launch_bounds__(kMostThreads, 3)
    whole_rows_backward_kernel(const __grid_constant__ ConvArgs args,
                               const __grid_constant__ ConvGradients grads, const Links* links,
                               Divisor channels, Partials partials) {
  constexpr int kLags = kFewLags, kHalo = kLags - 1;
  // What each vector sends to the one before it, and then each thread's sums.
  extern __shared__ float4 vectors[];
  const auto sent = reinterpret_cast<Packed<float, kLags>*>(vectors);
  float* sums = reinterpret_cast<float*>(sent + kInFlight * blockDim.x + 1);

  // Each row is one piece. Knowing that, the compiler drops most of the work of finding it.
  __builtin_assume(blockDim.y == 1 && threadIdx.y == 0 && blockDim.x <= kMostThreads);
  const Piece row(args, {gridDim.x, {}, channels, 0, 1});
  const T *x = settled(row.in<T>(args.x)), *dy = settled(row.in<T>(grads.dy));
  const int last = (row.end - 1u) / N;
  const auto index = [](int i) -> int { return i * blockDim.x + threadIdx.x; };
  const auto inside = [&](int i) { return index(i) <= last; };
  Window<T, N, kLags, kRows> windows[kInFlight];
  Packed<T, N> dys[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int offset = min(index(i), last) * N;
    windows[i] = windows->at(x, row.in(args, links), row, offset, true);
    dys[i] = load<N>(dy + offset);
  }
  const auto taps = load_taps<T, kLags>(args, row.channel);
  if (threadIdx.x == 0) sent[last + 1] = {};

  Taps<kLags> dtaps = {};
  Floats<N> dxs[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (!inside(i)) break;
    const auto dinput = windows[i].backward(args, taps, dys[i], dtaps, true);
    sent[index(i)] = narrow<float>(Floats<kLags>::from([&](int j) { return dinput[j]; }));
    dxs[i] = Floats<N>::from([&](int j) { return dinput[kHalo + j]; });
  }
#pragma unroll
  for (int lag = 0; lag < kLags; ++lag) sums[index(lag)] = dtaps.at[lag];
  sums[index(kLags)] = dtaps.bias;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (!grads.dx || !inside(i)) break;
    const auto received = widen(sent[index(i) + 1]);
#pragma unroll
    for (int j = 0; j < kHalo; ++j) dxs[i][N - kHalo + j] += received[j];
    store(row.in<T>(grads.dx) + index(i) * N, narrow<T>(dxs[i]));
  }

  // A warp adds up each tap's gradient, and the bias's.
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int lag = same_in_warp(threadIdx.x / kWarpSize); lag <= kLags;
       lag += blockDim.x / kWarpSize) {
    float total = 0;
#pragma unroll 1
    for (int thread = lane; thread < blockDim.x; thread += kWarpSize) {
      total += sums[lag * blockDim.x + thread];
    }
    total = warp_sum(total);
    if (lane == 0 && lag == kLags) partials.bias(args, row.part, row.channel) = total;
    if (lane == 0 && lag < args.width) partials.tap(args, row.part, row.channel, lag) = total;
  }
}

int64_t threads_for(const ConvArgs& args) {
  return round_up(ceil_div(args.length, kInFlight * N), kWarpSize);
}

}  // namespace

// A row must keep two thirds of a block busy, or all of a lone warp. Small calls, ragged rows, more
// taps and float32 are slower here.
bool whole_rows_take(const ConvArgs& args) {
  const int64_t threads = threads_for(args), room = threads * kInFlight * N;
  const int64_t elements = args.batch * args.channels * args.length;
  const bool pays = threads == kWarpSize ? args.length == room && elements >= 1 << 24
                                         : 3 * args.length >= 2 * room && elements >= 1 << 21;
  return pays && threads <= kMostThreads && args.length % N == 0 && args.width <= kFewLags &&
         size_of(args.x.dtype) == 2;
}

Partials whole_rows_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const Links* links = make_links(gpu, args, head_length(args));
  const Partials partials = Partials::allocate(gpu, args, args.batch + head_parts(args));
  const int threads = threads_for(args);
  const size_t floats = (kInFlight * threads + 1) * kFewLags + (kFewLags + 1) * threads;
  const Launch shape{dim3(args.batch * args.channels), dim3(threads), floats * sizeof(float)};
  dispatch_float(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) == 2) {
      launch(links ? whole_rows_backward_kernel<T, Rows::kLinked>
                   : whole_rows_backward_kernel<T, Rows::kWhole>,
             gpu, shape, args, grads, links, args.channels, partials);
    }
  });
  return partials;
}

}  // namespace paddle_ops
