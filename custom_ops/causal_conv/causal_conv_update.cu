// Decoding: a few new tokens against a state that is updated in place.
#include <array>

#include "causal_conv/kernels.cuh"
#include "causal_conv/sequence.h"

namespace paddle_ops {
namespace {

constexpr int kLags = kFewLags, kHalo = kLags - 1;
constexpr int kStepThreads = 256;
constexpr int kMostSteps = 64;  // past this, tokens are better spread over threads

// A vector is a window of kLags columns that one access moves.
enum class State { kWindow, kVector, kRing };

// A thread has one channel of one row, and the whole window in registers.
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

constexpr int kPair = 2;

// Of a pair of windows, the elements that one access moves.
template <typename T>
__host__ __device__ constexpr int window_access(int columns) {
  return columns == kLags ? kVectorLength<T> : kPair;
}

// The usual case: one token and four taps. A thread moves two adjacent channels' windows together.
// A branch on P, the parameters' type, would make their loads wait for the windows.
template <typename T, typename P, int kColumns>
__global__ void __launch_bounds__(kStepThreads)
    token_kernel(const __grid_constant__ UpdateArgs args) {
  constexpr int kAccess = window_access<T>(kColumns), kAccesses = kPair * kColumns / kAccess;
  using Windows = std::array<Packed<T, kAccess>, kAccesses>;
  using Element = Packed<T, 1>;
  const unsigned row = blockIdx.y, channel = (blockIdx.x * kStepThreads + threadIdx.x) * kPair;
  if (channel >= args.channels) return;
  __builtin_assume(!args.counts);
  const StateSlot slot = StateSlot::of(args, row);
  const bool exists = slot.exists(args);
  T* state = args.state.as<T>() + slot.index * args.state.batch_stride + channel * kColumns;

  Windows windows;
#pragma unroll
  for (int i = 0; i < kAccesses; ++i) windows[i] = load_if<kAccess>(exists, state + i * kAccess);
  const auto x = load<kPair>(args.x.as<T>() + row * args.x.batch_stride + channel);
  const auto taps = widen(load<kPair * kLags>(args.weight.as<P>() + channel * kLags));
  auto z = widen(load_if<kPair>(bool(args.bias), args.bias.as<P>() + channel));

  const auto token = bit_cast<std::array<Element, kPair>>(x);
  const auto before = bit_cast<std::array<Element, kPair * kColumns>>(windows);
  std::array<Element, kPair * kColumns> after;
#pragma unroll
  for (int i = 0; i < kPair; ++i) {
    const int end = (i + 1) * kColumns;
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      const Element input = lag == 0 ? token[i] : before[end - lag];
      z[i] += taps[i * kLags + kHalo - lag] * widen(input)[0];
      if (lag < kColumns) after[end - 1 - lag] = input;
    }
  }
  store(args.y.as<T>() + row * args.y.batch_stride + channel,
        narrow<T>(exists ? activate(args, z) : Floats<kPair>{}));
#pragma unroll
  for (int i = 0; i < kAccesses; ++i) {
    if (exists) store(state + i * kAccess, bit_cast<Windows>(after)[i]);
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

template <typename T>
bool suits_pairs(const UpdateArgs& args) {
  const int64_t columns = args.state_length;
  const auto holds = [](const Signal& signal, int64_t per_channel, int access) {
    return signal.channel_stride == per_channel && signal.batch_stride % access == 0 &&
           is_aligned(signal.data, access * sizeof(T));
  };
  return args.length == 1 && !args.counts && (columns == kHalo || columns == kLags) &&
         args.channels % kPair == 0 && args.channels < INT32_MAX / kLags &&
         has_whole_taps(args, kLags) && is_aligned(args.bias.data, kPair * sizeof(float)) &&
         holds(args.x, 1, kPair) && holds(args.y, 1, kPair) && args.state.time_stride == 1 &&
         holds(args.state, columns, window_access<T>(columns));
}

template <typename T>
void launch_in_registers(const Gpu& gpu, const UpdateArgs& args) {
  const auto run = [&](auto kernel, int64_t threads) {
    launch(kernel, gpu, {dim3(ceil_div(threads, kStepThreads), args.batch), dim3(kStepThreads)},
           args);
  };
  if (suits_pairs<T>(args)) {
    return dispatch_int<kHalo, kLags>(args.state_length, [&](auto columns) {
      run(args.weight.dtype == DType::kFloat32 ? token_kernel<T, float, columns()>
                                               : token_kernel<T, T, columns()>,
          args.channels / kPair);
    });
  }
  run(args.counts                                ? step_kernel<T, State::kRing>
      : is_vector(args.state, args.state_length) ? step_kernel<T, State::kVector>
                                                 : step_kernel<T, State::kWindow>,
      args.channels);
}

}  // namespace

void conv_update_gpu(const Gpu& gpu, const UpdateArgs& args) {
  if (fits_in_registers(args)) {
    return dispatch_float(args.x.dtype, [&](auto tag) {
      launch_in_registers<typename decltype(tag)::type>(gpu, args);
    });
  }
  const Space tokens{args.batch, args.channels, args.length, false};
  const Space lines{args.batch, args.channels, 1, false};
  launch(outputs_kernel, gpu, tokens.launch(), args, tokens);
  launch(states_kernel, gpu, lines.launch(), args, lines);
}

}  // namespace paddle_ops
