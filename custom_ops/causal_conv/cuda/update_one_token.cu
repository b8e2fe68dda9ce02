// Decoding one token with four taps, as Mamba and Qwen3-Next do. A thread moves two adjacent
// channels' windows together.

#include <array>

#include "causal_conv/cuda/kernels.cuh"
#include "causal_conv/formulas.h"

namespace paddle_ops {
namespace {

constexpr int kLags = kFewLags, kHalo = kLags - 1;
constexpr int kStepThreads = 128;

// As few bytes as will do: a small call's time goes on fetching its arguments.
template <typename T, typename P>
struct Params {
  T* state;
  const T* x;
  const P *weight, *bias;
  T* y;
  Buffer indices;
  int64_t state_stride, x_stride, y_stride, slots;
  unsigned channels;
  bool silu;
};

// A branch on P, the parameters' type, would make their loads wait for the windows.
template <typename T, typename P, int kColumns>
__global__ void __launch_bounds__(kStepThreads) one_token_kernel(const Params<T, P> args) {
  constexpr int kAccess = window_access(sizeof(T), kColumns),
                kAccesses = kPair * kColumns / kAccess;
  using Windows = std::array<Packed<T, kAccess>, kAccesses>;
  using Element = Packed<T, 1>;
  const unsigned row = blockIdx.y, channel = (blockIdx.x * kStepThreads + threadIdx.x) * kPair;
  if (channel >= args.channels) return;
  const int64_t slot = args.indices ? args.indices.index_at(row) : row;
  const bool exists = slot >= 0 && slot < args.slots;
  T* state = args.state + slot * args.state_stride + channel * kColumns;

  Windows windows;
#pragma unroll
  for (int i = 0; i < kAccesses; ++i)
    windows[i] = load_or_zero<kAccess>(exists, state + i * kAccess);
  const auto x = load<kPair>(args.x + row * args.x_stride + channel);
  const auto taps = widen(load<kPair * kLags>(args.weight + channel * kLags));
  auto z = widen(load_or_zero<kPair>(bool(args.bias), args.bias + channel));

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
  store(args.y + row * args.y_stride + channel, narrow<T>(Floats<kPair>::from([&](int i) {
          return !exists ? 0.f : args.silu ? silu(z[i]) : z[i];
        })));
#pragma unroll
  for (int i = 0; i < kAccesses; ++i) {
    if (exists) store(state + i * kAccess, bit_cast<Windows>(after)[i]);
  }
}

}  // namespace

void one_token_update(const Gpu& gpu, const UpdateArgs& args) {
  const dim3 grid(ceil_div(args.channels / kPair, kStepThreads), args.batch);
  dispatch_float(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto launch_with = [&](auto parameter_tag) {
      using P = typename decltype(parameter_tag)::type;
      const Params<T, P> params{
          args.state.as<T>(),  args.x.as<T>(), args.weight.as<P>(),     args.bias.as<P>(),
          args.y.as<T>(),      args.indices,   args.state.batch_stride, args.x.batch_stride,
          args.y.batch_stride, args.slots,     unsigned(args.channels), args.silu};
      dispatch_int<kHalo, kLags>(args.state_length, [&](auto columns) {
        launch(one_token_kernel<T, P, columns()>, gpu, {grid, dim3(kStepThreads)}, params);
      });
    };
    args.weight.dtype == DType::kFloat32 ? launch_with(Tag<float>()) : launch_with(tag);
  });
}

}  // namespace paddle_ops
