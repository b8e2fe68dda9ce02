// Short rows at any alignment and dilation. A warp takes one channel in several batch rows, lane i
// holding tokens i, i + 32, and so on. Taps are shifted reads of the row in shared memory.
#include "causal_conv/pieces.cuh"

namespace paddle_ops {
namespace {

// Tokens a lane. Rows of just over 128 or 256 tokens fill these well.
constexpr int kFewest = 5, kMost = 10;

// A warp's row in shared memory, between two rows of zeros.
template <int E>
class SharedRow {
 public:
  static constexpr int kTokens = E * kWarpSize;

  __device__ __forceinline__ explicit SharedRow(const Filter& filter)
      : width_(filter.width), dilation_(min(filter.dilation, int64_t{kTokens})) {
    __shared__ float memory[kThreads / kWarpSize][3][kTokens];
    own_ = memory[threadIdx.y][1] + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kTokens; i += kWarpSize) own_[i - kTokens] = own_[i + kTokens] = 0;
  }

  // Calls f(i, lag, value) with the values that lie `lag` taps before (−1) or after (+1) each own.
  template <int kDirection, typename F>
  __device__ __forceinline__ void for_each_tap(const Floats<E>& values, F&& f) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < E; ++i) own_[i * kWarpSize] = values[i];
    __syncwarp();
#pragma unroll
    for (int lag = 0; lag < kFewLags; ++lag) {
      if (lag > 0 && lag >= width_) break;
      const float* moved = own_ + kDirection * min(lag * dilation_, kTokens);
#pragma unroll
      for (int i = 0; i < E; ++i) f(i, lag, lag == 0 ? values[i] : moved[i * kWarpSize]);
    }
  }

  __device__ __forceinline__ Floats<E> convolve(const Taps<kFewLags>& taps,
                                                const Floats<E>& x) const {
    auto z = Floats<E>::filled(taps.bias);
    for_each_tap<-1>(x, [&](int i, int lag, float input) { z[i] += taps.at[lag] * input; });
    return z;
  }

 private:
  float* own_;
  int width_, dilation_;
};

// One lane's tokens of a signal, from row to row.
template <typename T, int E>
struct Walk {
  T* at;
  int64_t step;
  int left;  // tokens from the lane's first to the row's end

  __device__ __forceinline__ Walk(const Piece& piece, const Signal& signal)
      : at(piece.in<T>(signal) + threadIdx.x),
        step(signal.batch_stride),
        left(piece.end - threadIdx.x) {}

  // Gives zeros past the row's end.
  __device__ __forceinline__ void read_next(Scalars<T, E>& loaded) {
#pragma unroll
    for (int i = 0; i < E; ++i) {
      loaded.of[i] = Scalar<T>::load_if(i * kWarpSize < left, at + i * kWarpSize);
    }
    at += step;
  }

  __device__ __forceinline__ void write_next(const Floats<E>& values) {
#pragma unroll
    for (int i = 0; i < E; ++i) {
      if (i * kWarpSize < left) store_one(at + i * kWarpSize, values[i]);
    }
    at += step;
  }
};

template <typename T, int E>
__global__ void __launch_bounds__(kThreads)
    short_forward_kernel(const __grid_constant__ ConvArgs args, Pieces pieces) {
  constexpr int kInFlight = 2 * kMost / E;  // rows
  const Piece piece(args, pieces);
  if (!piece.exists) return;
  const SharedRow<E> shared(args);
  Walk<T, E> x(piece, args.x), y(piece, args.y);
  Taps<kFewLags> taps;
  for (int left = piece.rows; left > 0; left -= kInFlight) {
    Scalars<T, E> inputs[kInFlight];
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      if (row >= left) x.left = 0;
      x.read_next(inputs[row]);
    }
    if (left == piece.rows) taps = load_taps<T, kFewLags>(args, piece.channel);
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      if (row >= left) break;
      y.write_next(activate(args, shared.convolve(taps, inputs[row].values())));
    }
  }
}

// Each shifted read of dz serves both dx and the tap's own gradient.
template <typename T, int E>
__global__ void __launch_bounds__(kThreads)
    short_backward_kernel(const __grid_constant__ ConvArgs args,
                          const __grid_constant__ ConvGradients grads, Pieces pieces,
                          Partials partials) {
  constexpr int kInFlight = kMost / E;  // rows
  const Piece piece(args, pieces);
  if (!piece.exists) return;
  const SharedRow<E> shared(args);
  Walk<T, E> x(piece, args.x), dy(piece, grads.dy), dx(piece, grads.dx);
  Taps<kFewLags> taps, dtaps = {};
  for (int left = piece.rows; left > 0; left -= kInFlight) {
    Scalars<T, E> xs[kInFlight], dys[kInFlight];
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      if (row >= left) x.left = 0;
      dy.left = x.left;
      x.read_next(xs[row]);
      dy.read_next(dys[row]);
    }
    if (left == piece.rows) taps = load_taps<T, kFewLags>(args, piece.channel);
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      if (row >= left) break;
      const Floats<E> inputs = xs[row].values();
      Floats<E> dz = dys[row].values(), dinputs = {};
      if (args.silu) dz = times_silu_derivative(dz, shared.convolve(taps, inputs));
      dtaps.bias += sum(dz);
      shared.template for_each_tap<1>(dz, [&](int i, int lag, float later) {
        dinputs[i] += taps.at[lag] * later;
        dtaps.at[lag] += inputs[i] * later;
      });
      if (grads.dx) dx.write_next(dinputs);
    }
  }
  dtaps = team_sum(dtaps);
  if (threadIdx.x == 0) partials.store(args, piece.part, piece.channel, dtaps);
}

// More rows a warp repay its start, and fewer leave a shorter tail of blocks.
Pieces group_rows(const Gpu& gpu, const ConvArgs& args, int wanted) {
  return Pieces::of(args, 1, args.length, rows_per_group(args, wanted, gpu.sm_count * 64));
}

// Calls f(Tag<T>, tokens a lane).
template <typename F>
void dispatch_short(const ConvArgs& args, F&& f) {
  dispatch_float(args.x.dtype, [&](auto tag) {
    dispatch_int<kFewest, kMost>(args.length <= kFewest * kWarpSize ? kFewest : kMost,
                                 [&](auto tokens) { f(tag, tokens); });
  });
}

}  // namespace

// In rows under 8 tokens a warp is nearly all idle.
bool short_takes(const ConvArgs& args) {
  return args.width <= kFewLags && args.length >= 8 && args.length <= kMost * kWarpSize;
}

void short_forward(const Gpu& gpu, const ConvArgs& args) {
  const Pieces pieces = group_rows(gpu, args, 8);
  dispatch_short(args, [&](auto tag, auto tokens) {
    using T = typename decltype(tag)::type;
    launch(short_forward_kernel<T, tokens()>, gpu, pieces.launch(kWarpSize, kThreads), args,
           pieces);
  });
}

Partials short_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const Pieces pieces = group_rows(gpu, args, 16);
  const Partials partials = Partials::allocate(gpu, args, pieces.parts() + head_parts(args));
  dispatch_short(args, [&](auto tag, auto tokens) {
    using T = typename decltype(tag)::type;
    launch(short_backward_kernel<T, tokens()>, gpu, pieces.launch(kWarpSize, kThreads), args, grads,
           pieces, partials);
  });
  return partials;
}

}  // namespace paddle_ops
