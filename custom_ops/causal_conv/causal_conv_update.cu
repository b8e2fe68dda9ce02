// Decoding: a few new tokens against a state that is updated in place.
#include "causal_conv/kernels.cuh"
#include "causal_conv/sequence.h"

namespace paddle_ops {
namespace {

constexpr int kLags = kFewLags, kHalo = kLags - 1;
constexpr int kStepThreads = 256;
constexpr int kMostSteps = 64;  // past this, tokens are better spread over threads

// A vector is a window of kLags columns that one access moves.
enum class State { kWindow, kVector, kRing };

// The usual case. A thread has one channel of one row, and the whole window in registers.
template <typename T, State kState>
__global__ void __launch_bounds__(kStepThreads)
    step_kernel(const __grid_constant__ UpdateArgs args) {
  constexpr bool kRing = kState == State::kRing;
  const unsigned row = blockIdx.y, channel = blockIdx.x * kStepThreads + threadIdx.x;
  if (channel >= args.channels) return;
  if (!kRing) __builtin_assume(!args.counts);
  const StateSlot slot = StateSlot::of(args, row);
  const bool exists = slot.exists(args);
  const int columns = slot.columns, length = args.length;
  const T* x = args.x.as<T>() + args.x.offset(row, channel, 0);
  T* y = args.y.as<T>() + args.y.offset(row, channel, 0);
  T* state = args.state.as<T>() + args.state.offset(slot.index, channel, 0);
  const auto in_state = [&](int column) { return state + column * args.state.time_stride; };

  Scalar<T> window[kLags], next = Scalar<T>::load_if(true, x);
  const auto vector = load_if<kLags>(exists && kState == State::kVector, state);
#pragma unroll
  for (int age = 1; age < kLags && kState != State::kVector; ++age) {
    window[age - 1] = Scalar<T>::load_if(exists && age <= columns, in_state(slot.column(age)));
  }
  const auto taps = load_taps<T, kLags>(args, channel);
#pragma unroll
  for (int age = 1; age < kLags && kState == State::kVector; ++age) {
    window[age - 1] = Scalar<T>::within(vector, kLags - age);
  }

  int column = slot.oldest;
#pragma unroll 1
  for (int left = length; left > 0; --left, y += args.y.time_stride) {
#pragma unroll
    for (int lag = kHalo; lag > 0; --lag) window[lag] = window[lag - 1];
    window[0] = next;
    next = Scalar<T>::load_if(left > 1, x += args.x.time_stride);
    float z = taps.bias;
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      if (lag < args.width) z += taps.at[lag] * window[lag].value();
    }
    store_one(y, !exists ? 0.f : (args.silu ? silu(z) : z));
    if (kRing && exists && columns > 0) {
      window[0].store(in_state(column));
      column = column + 1 < columns ? column + 1 : 0;
    }
  }
  if (kState == State::kVector && exists) {
    store(state, narrow<T>(Floats<kLags>::from([&](int i) { return window[kHalo - i].value(); })));
  }
  const int shifted = kState == State::kWindow && exists ? columns : 0;
#pragma unroll 1
  for (int to = 0; to < shifted - kLags; ++to) {
    const int from = to + length;
    const T* source = from < columns ? in_state(from) : x + (to - columns) * args.x.time_stride;
    Scalar<T>::load_if(true, source).store(in_state(to));
  }
#pragma unroll
  for (int lag = 0; lag < kLags; ++lag) {
    if (lag < shifted) window[lag].store(in_state(columns - 1 - lag));
  }
}

__global__ void outputs_kernel(const __grid_constant__ UpdateArgs args, Space space) {
  space.for_each([&](int64_t row, int64_t channel, int64_t time) {
    const StateSlot slot = StateSlot::of(args, row);
    float z = 0;
    if (slot.exists(args)) {
      if (args.bias) z = load_element(args.bias, channel);
#pragma unroll 1
      for (int lag = 0; lag < args.width; ++lag) {
        z += load_element(args.weight, args.tap_index(channel, lag)) *
             load_element(locate(args, slot, row, channel, time - lag * args.dilation), 0);
      }
    }
    store_element(args.y, args.y.offset(row, channel, time), args.silu ? silu(z) : z);
  });
}

__global__ void states_kernel(const __grid_constant__ UpdateArgs args, Space space) {
  space.for_each([&](int64_t row, int64_t channel, int64_t) {
    const StateSlot slot = StateSlot::of(args, row);
    if (!slot.exists(args)) return;
    for_each_move(args, slot, [&](int64_t column, int64_t position) {
      store_element(args.state, args.state.offset(slot.index, channel, column),
                    load_element(locate(args, slot, row, channel, position), 0));
    });
  });
}

bool is_vector(const Signal& state, int64_t columns) {
  return columns == kLags && state.time_stride == 1 && state.channel_stride % kLags == 0 &&
         state.batch_stride % kLags == 0 && is_aligned(state.data, kLags * size_of(state.dtype));
}

bool fits_in_registers(const UpdateArgs& args) {
  constexpr int64_t kMostRows = 65535, kMostIndex = 1 << 30;
  return args.width <= kLags && args.dilation == 1 && args.length <= kMostSteps &&
         args.state_length <= kMostIndex && args.batch <= kMostRows && args.channels <= kMostIndex;
}

}  // namespace

void conv_update_gpu(const Gpu& gpu, const UpdateArgs& args) {
  if (fits_in_registers(args)) {
    const dim3 grid(ceil_div(args.channels, kStepThreads), args.batch);
    return dispatch_float(args.x.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const auto kernel = args.counts ? step_kernel<T, State::kRing>
                          : is_vector(args.state, args.state_length)
                              ? step_kernel<T, State::kVector>
                              : step_kernel<T, State::kWindow>;
      launch(kernel, gpu, {grid, dim3(kStepThreads)}, args);
    });
  }
  const Space tokens{args.batch, args.channels, args.length, false};
  const Space lines{args.batch, args.channels, 1, false};
  launch(outputs_kernel, gpu, tokens.launch(), args, tokens);
  launch(states_kernel, gpu, lines.launch(), args, lines);
}

}  // namespace paddle_ops
