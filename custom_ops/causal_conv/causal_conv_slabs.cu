// Short rows of any length, with dilation or many taps. They pass through shared memory as vectors,
// and there each lane walks along a row of its own, a round of tokens at a time.
#include "causal_conv/pieces.cuh"
#include "causal_conv/slab.cuh"

namespace paddle_ops {
namespace {

constexpr int kMostWarps = 8, kTokensPerWarp = 80;

constexpr int round_length(int lags) { return lags == kFewLags ? 6 : lags; }

template <int A, int B>
__device__ __forceinline__ Floats<A + B> join(const Floats<A>& a, const Floats<B>& b) {
  return Floats<A + B>::from([&](int i) { return i < A ? a[i] : b[i - A]; });
}

template <int N, int M>
__device__ __forceinline__ Floats<N> slice(const Floats<M>& values, int start) {
  return Floats<N>::from([&](int i) { return values[start + i]; });
}

// The sums of all but the first kLags − 1 inputs' tokens.
template <int M, int kLags, int N = M - (kLags - 1)>
__device__ __forceinline__ Floats<N> convolve(const Filter& filter, const Taps<kLags>& taps,
                                              const Floats<M>& x) {
  auto z = Floats<N>::filled(taps.bias);
  for_each_tap<N, kLags>(filter,
                         [&](int i, int lag) { z[i] += taps.at[lag] * x[M - N + i - lag]; });
  return z;
}

template <typename T, int kLags>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    slabs_forward_kernel(const __grid_constant__ ConvArgs args,
                         const __grid_constant__ Slabs slabs) {
  constexpr int N = round_length(kLags), kHalo = kLags - 1;
  const Slab<T, 1> slab{args, slabs};
  const auto walk = [&](const auto& taps, auto line, auto, int tokens) {
    Floats<kHalo> before = {};
    if (blockDim.x > kWarpSize) {
      if (slab.skipped > 0) {
        before = line.template read<kHalo>(slab.skipped - kHalo, [](int) { return true; });
      }
      __syncthreads();
    }
    const int end = min(slab.skipped + slabs.segment, tokens);
#pragma unroll 1
    for (int at = slab.skipped; at < end; at += N) {
      const auto exists = [left = end - at](int i) { return i == 0 || i < left; };
      const auto x = join(before, line.template read<N>(at, exists));
      line.write(at, exists, activate(args, convolve(args, taps, x)));
      before = slice<kHalo>(x, N);
    }
  };
  slab.template for_each_line<kLags>(args.x, args.x, args.y, walk);
}

// Adds up the block's warps, which make one part.
template <typename T, int kLags>
__device__ __forceinline__ void write_part(const Slab<T, 2>& slab, const Taps<kLags>& dtaps,
                                           const Partials& partials) {
  const auto of_thread = reinterpret_cast<Taps<kLags>*>(slab.memory());
  __syncthreads();
  of_thread[threadIdx.x] = dtaps;
  __syncthreads();
  if (threadIdx.x >= slab.channels) return;
  Taps<kLags> total = dtaps;
#pragma unroll 1
  for (int thread = threadIdx.x + kWarpSize; thread < blockDim.x; thread += kWarpSize) {
    total = {total.at + of_thread[thread].at, total.bias + of_thread[thread].bias};
  }
  partials.store(slab.args, slab.group, slab.channel(), total);
}

// Walks back in time, with segments counted from the line's end. Each works out anew the dz that
// its dx needs from the one after it.
template <typename T, int kLags>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, kLags == kWideLags ? 2 : 3)
    slabs_backward_kernel(const __grid_constant__ ConvArgs args,
                          const __grid_constant__ ConvGradients grads,
                          const __grid_constant__ Slabs slabs, Partials partials) {
  constexpr int N = round_length(kLags), kHalo = kLags - 1;
  const Slab<T, 2> slab{args, slabs};
  Taps<kLags> dtaps = {};
  const auto exists_from = [](int start) { return [=](int i) { return start >= -i; }; };
  const auto walk = [&](const auto& taps, auto inputs, auto gradients, int tokens) {
    const auto dz_of = [&](const auto& dy, const auto& x) {
      return args.silu ? times_silu_derivative(dy, convolve(args, taps, x)) : dy;
    };
    const int end = tokens - slab.skipped, begin = max(end - slabs.segment, 0);
    auto x_after = inputs.template read<kHalo>(end - kHalo, exists_from(end - kHalo));
    Floats<kHalo> dz_after = {};
    if (blockDim.x > kWarpSize) {
      if (slab.skipped > 0) {
        const auto all = [](int) { return true; };
        dz_after = dz_of(gradients.template read<kHalo>(end, all),
                         join(x_after, inputs.template read<kHalo>(end, all)));
      }
      __syncthreads();
    }
#pragma unroll 1
    for (int at = end - N; at + N > begin; at -= N) {
      const auto x = join(inputs.template read<N>(at - kHalo, exists_from(at - kHalo)), x_after);
      const auto dz = join(dz_of(gradients.template read<N>(at, exists_from(at)), x), dz_after);
#pragma unroll
      for (int k = 0; k < N * kLags; ++k) {
        const int i = k / kLags, lag = k % kLags;
        dtaps.at[lag] += dz[i] * x[kHalo + i - lag];  // dropped past the width
        if (lag == 0) dtaps.bias += dz[i];
      }
      auto dx = slice<N>(dz, 0) * taps.at[0];
      for_each_tap<N, kLags>(args, [&](int i, int lag) {
        if (lag > 0) dx[i] += taps.at[lag] * dz[i + lag];
      });
      gradients.write(at, exists_from(at), dx);
      x_after = slice<kHalo>(x, 0), dz_after = slice<kHalo>(dz, 0);
    }
  };
  slab.template for_each_line<kLags>(args.x, grads.dy, grads.dx, walk);
  write_part(slab, dtaps, partials);
}

struct Plan {
  Slabs slabs;
  Launch launch;
};

// Blocks of few batch rows keep the card's accesses close together in memory. Rows are shared among
// more warps where the card would otherwise be left partly empty.
Plan plan_slabs(const Gpu& gpu, const ConvArgs& args, int inputs, int wanted_rows) {
  const int length = args.length, lines = args.dilation, lags = lags_for(args);
  const int busy_warps = gpu.sm_count * 16;
  const int fewest_warps = ceil_div(length, kTokensPerWarp);
  const int rows = rows_per_group(args, wanted_rows, busy_warps * kSlabRows / fewest_warps);
  const int64_t per_batch_row = ceil_div(args.channels, kSlabRows);
  const int64_t blocks = per_batch_row * ceil_div(args.batch, rows);
  const int warps = std::clamp<int64_t>(busy_warps / blocks, fewest_warps, kMostWarps);
  const int longest_line = ceil_div(length, lines);
  const int segment = round_up(ceil_div(longest_line, warps), round_length(lags));
  const int threads = ceil_div(longest_line, segment) * kWarpSize;

  const bool padded = length % (2 * kSlabVector) == 0;
  const int pitch_bytes = 2 * (length + padded * kSlabVector);
  const Divisor padded_every = padded ? length / kSlabVector : INT32_MAX;
  const int in_line = length / lines, long_lines = length % lines;
  const Slabs slabs{per_batch_row, padded_every, pitch_bytes, rows, in_line, long_lines, segment};
  const size_t sums_bytes = inputs > 1 ? threads * (lags + 1) * sizeof(float) : 0;
  const size_t bytes = std::max<size_t>(inputs * kSlabRows * pitch_bytes, sums_bytes);
  return {slabs, {dim3(blocks), dim3(threads), bytes}};
}

// Against the kernel that would take the call otherwise. Slabs start slowly, leave lanes idle
// without channels and rounds part empty in short lines, and meet bank conflicts at even lengths.
bool slabs_win(const ConvArgs& args, bool backward) {
  const int64_t length = args.length, elements = args.batch * args.channels * length;
  const bool dilated = args.dilation > 1, medium = elements >= 1 << 21, large = elements >= 1 << 24;
  if (length < 8 || length > kMostWarps * kTokensPerWarp || args.dilation > 8) return false;
  if (dilated && args.width > kFewLags) return args.channels >= 8 && (length <= 48 || medium);
  if (length > 320 || 8 * round_up(args.channels, kSlabRows) > 9 * args.channels) return false;
  if (!dilated && length % std::max(kSlabVector, lags_for(args)) == 0) return false;
  if (length <= 96) return medium;
  if (!dilated) return backward ? medium : large;
  return large && args.dilation <= 4 && (backward || length % kSlabVector != 0);
}

// Calls f(Tag<T>, lags).
template <typename F>
void dispatch_slabs(const ConvArgs& args, F&& f) {
  dispatch_float(args.x.dtype, [&](auto tag) {
    if constexpr (sizeof(typename decltype(tag)::type) == 2) {
      dispatch_int<kFewLags, kMostLags, kWideLags>(lags_for(args),
                                                   [&](auto lags) { f(tag, lags); });
    }
  });
}

}  // namespace

bool slabs_take(const ConvArgs& args, const Signal& other, bool backward) {
  const auto holds_slabs = [&](const Signal& signal) {
    return is_aligned(signal.data, 16) && signal.channel_stride == args.length &&
           signal.batch_stride % kSlabVector == 0;
  };
  return size_of(args.x.dtype) == 2 && args.width <= kWideLags && slabs_win(args, backward) &&
         args.channels * args.length % kSlabVector == 0 && holds_slabs(args.x) &&
         holds_slabs(other);
}

void slabs_forward(const Gpu& gpu, const ConvArgs& args) {
  const Plan plan = plan_slabs(gpu, args, 1, args.width > kMostLags ? 2 : 1);
  dispatch_slabs(args, [&](auto tag, auto lags) {
    launch(slabs_forward_kernel<typename decltype(tag)::type, lags()>, gpu, plan.launch, args,
           plan.slabs);
  });
}

// A group has enough tokens to keep the scratch of its sums under a tenth of x.
Partials slabs_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const int wanted_rows = std::max<int64_t>(ceil_div(24 * (args.width + 1), args.length), 2);
  const Plan plan = plan_slabs(gpu, args, 2, wanted_rows);
  const int64_t parts = ceil_div(args.batch, plan.slabs.group_rows);
  const Partials partials = Partials::allocate(gpu, args, parts + head_parts(args));
  dispatch_slabs(args, [&](auto tag, auto lags) {
    launch(slabs_backward_kernel<typename decltype(tag)::type, lags()>, gpu, plan.launch, args,
           grads, plan.slabs, partials);
  });
  return partials;
}

}  // namespace paddle_ops
