// Channels are contiguous, and the filter has up to kWideLags taps. A thread keeps one channel's in
// registers, and takes a round of as many tokens at a time, along a line of every δ-th token.
#include "causal_conv/run_feeds.cuh"

namespace paddle_ops {
namespace {

constexpr int kBlocks = 4;  // on each SM; more would spill

// A worker is a thread for each channel. Each takes an equal share of the rounds of all lines.
struct Shares {
  int64_t workers;
  unsigned rounds, per_worker;
  Divisor per_line, phases;  // lines that interleave: the dilation, or the length if that is less
};

// The part of a share that lies in one line.
struct Run {
  unsigned row, start;
  int before, available;  // tokens of the line, before the run's first and from it on
  int count;              // tokens of its own

  template <typename T>
  __device__ __forceinline__ Tokens<T> in(const ConvArgs& args, const Signal& signal,
                                          int64_t channel) const {
    return {signal.as<T>() + signal.offset(row, channel, start),
            static_cast<int>(signal.time_stride * args.dilation * sizeof(T))};
  }
};

template <typename F>
__device__ __forceinline__ void for_each_run(const ConvArgs& args, const Shares& shares,
                                             unsigned worker, F&& f) {
  unsigned round = worker * shares.per_worker;
  const unsigned end = min(round + shares.per_worker, shares.rounds);
  while (round < end) {
    const unsigned line = round / shares.per_line, first = round % shares.per_line;
    const unsigned phase = line % shares.phases;
    const int rounds = min(shares.per_line.value - first, end - round), before = first * kRound;
    const int in_line = (static_cast<unsigned>(args.length) - phase - 1) / shares.phases + 1;
    const Run run{line / shares.phases, phase + before * shares.phases.value, before,
                  in_line - before, min(in_line - before, rounds * kRound)};
    if (run.count > 0) f(run);
    round += rounds;
  }
}

// The inputs of a round, and of the one before it.
struct History {
  Round older, newer;

  __device__ __forceinline__ float back(int i, int lag) const {
    return i >= lag ? newer[i - lag] : older[kRound + i - lag];
  }

  __device__ __forceinline__ Round convolve(const Filter& filter,
                                            const Taps<kWideLags>& taps) const {
    Round z = Round::filled(taps.bias);
    for_each_tap<kRound, kWideLags>(filter,
                                    [&](int i, int lag) { z[i] += taps.at[lag] * back(i, lag); });
    return z;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocks)
    wide_forward_kernel(const __grid_constant__ ConvArgs args, Shares shares) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t worker = thread / args.channels, channel = thread % args.channels;
  if (worker >= shares.workers) return;
  const auto taps = load_taps<T, kWideLags>(args, channel);
  for_each_run(args, shares, worker, [&](const Run& run) {
    Tokens<T> x = run.in<T>(args, args.x, channel), y = run.in<T>(args, args.y, channel);
    const auto earlier = (x + -kRound).read(run.before);
    auto next = x.read(run.count);
    History inputs{{}, earlier.values()};
    for (int left = run.count; left > 0; left -= kRound, y = y + kRound) {
      inputs = {inputs.newer, next.values()};
      x = x + kRound;
      next = x.read(left - kRound);
      (x + kRound).prefetch(left - 2 * kRound);
      y.write(left, activate(args, inputs.convolve(args, taps)));
    }
  });
}

// A round's dx is complete after the next round, so a run looks that far past its end.
template <typename Feed>
__global__ void __launch_bounds__(kThreads, kBlocks)
    wide_backward_kernel(const __grid_constant__ ConvArgs args,
                         const __grid_constant__ ConvGradients grads, Shares shares,
                         Partials partials) {
  using T = typename Feed::T;
  const int64_t thread = Feed::channel_of(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  const int64_t worker = thread / args.channels, channel = thread % args.channels;
  if (worker >= shares.workers) return;
  const auto taps = load_taps<T, kWideLags>(args, channel);
  Taps<kWideLags> dtaps = {};
  for_each_run(args, shares, worker, [&](const Run& run) {
    Feed feed{run.in<T>(args, args.x, channel), run.in<T>(args, grads.dy, channel),
              run.in<T>(args, grads.dx, channel)};
    const auto earlier = (feed.x + -kRound).read(run.before);
    const int limit = min(run.available, run.count + kRound);
    feed.start(limit);
    History inputs{earlier.values(), {}};
    Round dinputs = {};
    int position = 0;
    for (; position < limit; position += kRound) {
      Round dz;
      feed.read(limit - position, inputs.newer, dz);
      if (args.silu) dz = times_silu_derivative(dz, inputs.convolve(args, taps));
      if (position < run.count) {
        // Token by token, the sums do not wait for each other. Those past the width are dropped.
#pragma unroll
        for (int i = 0; i < kRound; ++i) {
          dtaps.at += Round::from([&](int lag) { return dz[i] * inputs.back(i, lag); });
          dtaps.bias += dz[i];
        }
      }
      inputs.older = inputs.newer;
      if (!grads.dx) continue;
      if (position > 0) {
        for_each_tap<kRound, kWideLags>(args, [&](int i, int lag) {
          if (i < lag) dinputs[kRound + i - lag] += taps.at[lag] * dz[i];
        });
        feed.write(kRound, dinputs);
      }
      dinputs = {};
      for_each_tap<kRound, kWideLags>(args, [&](int i, int lag) {
        if (i >= lag) dinputs[i - lag] += taps.at[lag] * dz[i];
      });
    }
    if (grads.dx) feed.write(run.count - (position - kRound), dinputs);
  });
  partials.store(args, worker, channel, dtaps);
}

// Whole waves of blocks, with enough workers in them that the last is nearly full. Past one
// wave, a worker needs enough tokens to keep the scratch of its sums under a tenth of x.
Shares share_out(const Gpu& gpu, const ConvArgs& args, int64_t most_rounds) {
  const int64_t phases = std::min(args.dilation, args.length);
  const int64_t per_line = ceil_div(ceil_div(args.length, phases), kRound);
  const int64_t rounds = args.batch * phases * per_line;
  const int64_t resident = gpu.sm_count * kBlocks * kThreads;
  const int64_t affordable =
      std::max({resident / args.channels, args.batch * args.length / 384, int64_t{1}});
  const int64_t workers =
      std::min(round_up(8 * args.channels, resident) / args.channels, affordable);
  const int64_t per_worker = std::min(ceil_div(rounds, workers), most_rounds);
  return {ceil_div(rounds, per_worker), static_cast<unsigned>(rounds),
          static_cast<unsigned>(per_worker), per_line, phases};
}

Launch launch_of(const ConvArgs& args, const Shares& shares) {
  return {dim3(ceil_div(shares.workers * args.channels, kThreads)), dim3(kThreads)};
}

// Whether each warp's channels are aligned vectors of 16-bit elements.
bool can_stage(const ConvArgs& args, const Signal& signal) {
  return size_of(signal.dtype) == 2 && args.channels % kWarpSize == 0 &&
         is_aligned(signal.data, 16) && (signal.time_stride | signal.batch_stride) % 8 == 0;
}

}  // namespace

bool wide_takes(const ConvArgs& args, const Signal& other) {
  const int64_t longest =
      std::max({args.channels, std::abs(args.x.time_stride), std::abs(other.time_stride)});
  return args.width <= kWideLags && longest <= INT32_MAX / sizeof(float) / args.dilation;
}

void wide_forward(const Gpu& gpu, const ConvArgs& args) {
  // Warps that write parts of the same 32-byte sector must not drift apart, so their runs are
  // short.
  const bool whole_sectors = args.channels * size_of(args.x.dtype) % 32 == 0;
  const Shares shares = share_out(gpu, args, whole_sectors ? INT32_MAX : 4);
  dispatch_float(args.x.dtype, [&](auto tag) {
    launch(wide_forward_kernel<typename decltype(tag)::type>, gpu, launch_of(args, shares), args,
           shares);
  });
}

Partials wide_backward(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const Shares shares = share_out(gpu, args, INT32_MAX);
  const Partials partials = Partials::allocate(gpu, args, shares.workers);
  const bool staged = gpu.hopper && can_stage(args, args.x) && can_stage(args, grads.dy);
  dispatch_float(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    auto kernel = wide_backward_kernel<DirectFeed<T>>;
    if constexpr (sizeof(T) == 2) {
      if (staged) kernel = wide_backward_kernel<StagedFeed<T>>;
    }
    launch(kernel, gpu, launch_of(args, shares), args, grads, shares, partials);
  });
  return partials;
}

}  // namespace paddle_ops
