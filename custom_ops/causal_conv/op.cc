// Two operators: the convolution in all its forms, and the decoding step.

#include <unordered_set>

#include "causal_conv/args.h"
#include "common/checks.h"
#include "common/padding.h"

namespace paddle_ops {
namespace {

void check_filter(const Call& call, int64_t channels) {
  const Operand& weight = call.required("weight");
  expect_parameters(call, {"weight", "bias"}, call["x"]);
  if (weight.rank() != 2 || weight.dim(0) != channels || weight.dim(1) < 1) {
    fail<ValueError>("weight must have shape [", channels, ", W], with W >= 1 taps for each",
                     " channel of x, but has ", weight.shape);
  }
  expect_shape(call["bias"], {channels}, "like the channels of x");
  call.choice("activation", {"None", "silu", "swish"});
  expect_at_least(call, "dilation", 1);
  const int64_t dilation = call.integer("dilation");
  if (dilation >= INT32_MAX || weight.dim(1) >= INT32_MAX) {
    fail<ValueError>("dilation and the width of weight must be less than ", INT32_MAX, ", but are ",
                     dilation, " and ", weight.dim(1));
  }
}

int64_t reach_of(const Call& call) {
  const int64_t width = call["weight"].dim(1);
  return width < 0 ? -1 : (width - 1) * call.integer("dilation");
}

// Unlike call.contiguous(), this copies no shapes where nothing is to be done.
Buffer flat(Call& call, const char* name) {
  const Operand& tensor = call[name];
  if (!tensor || tensor.is_contiguous()) return tensor;
  return call.contiguous(tensor);
}

void describe_filter(Call& call, Filter& filter) {
  filter.weight = flat(call, "weight");
  filter.bias = flat(call, "bias");
  filter.width = call["weight"].dim(1);
  filter.dilation = filter.width > 1 ? call.integer("dilation") : 1;
  filter.silu = call.has("activation");
}

// Which of a tensor's axes are batch, channels and time. -1 stands for one that it lacks.
struct Axes {
  int batch, channel, time;

  int64_t size(const Operand& tensor, int axis) const { return axis < 0 ? 1 : tensor.dim(axis); }

  // The stride of an axis of one element is arbitrary, and must not spoil alignment.
  Signal signal(const Operand& tensor) const {
    if (!tensor) return {};
    const auto stride = [&](int axis) { return size(tensor, axis) == 1 ? 0 : tensor.stride(axis); };
    return {tensor, stride(batch), stride(channel), stride(time)};
  }
};

constexpr Axes kChannelFirst{0, 1, 2}, kChannelLast{0, 2, 1}, kPacked{-1, 1, 0},
    kOneToken{0, 1, -1};

namespace convolution {

// The sizes of a call. In shape inference any may be -1.
struct Problem {
  enum Kind { kRows, kVarlen, kStatesOnly } kind;
  Axes axes;
  int64_t batch, channels, length, sequences, state_length;
  // x's middle axis is the contiguous one, and so will y's be. A call that records has been given
  // x transposed instead, with the option `swapped`.
  bool middle_contiguous;

  static Kind kind_of(const Call& call) {
    return static_cast<Kind>(call.choice("kind", {"None", "varlen", "states"}));
  }

  explicit Problem(const Call& call) : kind(kind_of(call)), axes(kPacked) {
    if (kind == kRows) {
      const bool given_last = call.choice("data_format", {"NCL", "NLC"}) == 1;
      axes = given_last != call.flag("swapped") ? kChannelLast : kChannelFirst;
    }
    const Operand& x = call["x"];
    batch = axes.size(x, axes.batch);
    channels = x.dim(axes.channel);
    length = x.dim(axes.time);
    sequences = kind == kRows ? batch : std::max<int64_t>(call["cu_seqlens"].dim(0) - 1, -1);
    state_length = kind == kStatesOnly ? call.integer("state_len") : reach_of(call);
    middle_contiguous =
        !call.records() && x.strides.size() == 3 && x.strides[1] == 1 && x.strides[2] != 1;
  }

  Shape state_shape() const { return {sequences, channels, state_length}; }
};

void check(const Call& call) {
  const Operand& x = call["x"];
  const Problem::Kind kind = Problem::kind_of(call);
  expect_float(x);
  int channel_axis = 1;
  if (kind == Problem::kRows) {
    const bool given_last = call.choice("data_format", {"NCL", "NLC"}) == 1;
    expect_rank(x, 3, 3, given_last ? "[B, L, D]" : "[B, D, L]");
    channel_axis = given_last != call.flag("swapped") ? 2 : 1;
  } else {
    expect_rank(x, 2, 2, "[tokens, D]");
    const Operand& bounds = call.required("cu_seqlens");
    expect_index(bounds);
    if (bounds.rank() != 1 || bounds.dim(0) < 1) {
      fail<ValueError>("cu_seqlens must have shape [N + 1], but has ", bounds.shape);
    }
  }
  if (kind == Problem::kStatesOnly) return expect_at_least(call, "state_len", 0);

  check_filter(call, x.dim(channel_axis));
  if (!call["seq_idx"] && !call["initial_states"] && !call["final_states_out"]) return;
  const Problem problem(call);
  expect_index(call["seq_idx"]);
  expect_shape(call["seq_idx"], {problem.batch, problem.length}, "one id for each token of x");
  for (const char* name : {"initial_states", "final_states_out"}) {
    if (!call[name]) continue;
    expect_dtype(call[name], x.dtype, "like x");
    expect_shape(call[name], problem.state_shape(),
                 "the last (W - 1) * dilation inputs of each sequence and channel");
  }
}

// No tensor bounds the length of the final states: an option sets it.
void check_state_size(const Problem& problem, DType dtype) {
  const int64_t most = INT64_MAX / size_of(dtype) / std::max<int64_t>(problem.sequences, 1) /
                       std::max<int64_t>(problem.channels, 1);
  if (problem.state_length <= most) return;
  fail<ValueError>(problem.kind == Problem::kStatesOnly ? "state_len" : "(W - 1) * dilation",
                   " is too large: states of shape ", problem.state_shape(),
                   " have more bytes than 64 bits can count");
}

void declare(Call& call) {
  const Problem problem(call);
  const Operand& x = call["x"];
  if (problem.middle_contiguous) {
    call.declare_transposed("y", x.shape, x.dtype);
  } else if (problem.kind != Problem::kStatesOnly) {
    call.declare("y", x.shape, x.dtype);
  }
  if (call.flag("return_final_states") || call["final_states_out"]) {
    check_state_size(problem, x.dtype);
    call.declare("final_states", problem.state_shape(), x.dtype);
  }
  // Backward keeps a copy, since callers go on to overwrite their states.
  if (call.records() && call["initial_states"]) {
    call.declare("history", problem.state_shape(), x.dtype);
  }
}

// The kernels want the same axis contiguous in x and dy as in the result.
Signal tokens_of(Call& call, const Problem& problem, const Operand& tensor) {
  const bool ready = problem.middle_contiguous || tensor.dim(-1) == 1 || tensor.stride(-1) == 1;
  return ready ? problem.axes.signal(tensor) : problem.axes.signal(call.contiguous(tensor));
}

ConvArgs describe(Call& call, const Problem& problem) {
  ConvArgs args;
  if (problem.kind != Problem::kStatesOnly) describe_filter(call, args);
  args.batch = problem.batch;
  args.channels = problem.channels;
  args.length = problem.length;
  args.channel_last = (problem.axes.channel > problem.axes.time) != problem.middle_contiguous;
  args.sequences = problem.sequences;
  args.state_length = problem.state_length;
  args.x = problem.kind == Problem::kStatesOnly ? problem.axes.signal(call["x"])
                                                : tokens_of(call, problem, call["x"]);
  args.cu_seqlens = flat(call, "cu_seqlens");
  args.seq_idx = flat(call, "seq_idx");
  return args;
}

// Null if no row can end in padding.
const int64_t* find_unpadded_lengths(Call& call, const ConvArgs& args) {
  if (!args.seq_idx) return nullptr;
  if constexpr (kWithCuda) {
    if (call.on_gpu())
      return unpadded_lengths_gpu(args.seq_idx, args.batch, args.length, call.gpu());
  }
  int64_t* lengths = call.temporary({args.batch}, DType::kInt64).as<int64_t>();
  for (int64_t row = 0; row < args.batch; ++row) {
    lengths[row] = unpadded_length(args.seq_idx, row, args.length);
  }
  return lengths;
}

void forward(Call& call) {
  const Problem problem(call);
  const Operand& states_out = call["final_states_out"];
  ConvArgs args = describe(call, problem);
  if (args.cu_seqlens && !call.on_gpu())
    expect_cu_seqlens(args.cu_seqlens, args.sequences, args.length, "x");
  args.y = problem.axes.signal(call["y"]);
  args.initial_states = kChannelFirst.signal(call["initial_states"]);
  args.final_states = kChannelFirst.signal(call["final_states"]);
  if (args.final_states) args.unpadded_lengths = find_unpadded_lengths(call, args);

  if (!call.on_gpu()) {
    conv_forward_cpu(args);
  } else if constexpr (kWithCuda) {
    conv_forward_gpu(call.gpu(), args);
  }
  if (call["history"]) call.copy(call["history"], call["initial_states"]);
  if (states_out) call.copy(states_out, call["final_states"]);
}

void backward(Call& call) {
  const Problem problem(call);
  const Operand& x = call["x"];
  ConvArgs args = describe(call, problem);
  args.initial_states = kChannelFirst.signal(call["history"]);

  ConvGradients grads;
  if (const Operand& dy = call.gradient_of("y")) {
    grads.dy = tokens_of(call, problem, dy);
  } else {
    const Operand zeros = call.temporary({x.dim(-1)}, x.dtype);
    call.zero(zeros);
    grads.dy = {zeros, 0, args.channel_last, !args.channel_last};
  }
  grads.dfinal_states = kChannelFirst.signal(call.gradient_of("final_states"));
  if (grads.dfinal_states) args.unpadded_lengths = find_unpadded_lengths(call, args);
  grads.dx = problem.axes.signal(call.new_gradient("x", x.shape));
  grads.dinitial_states =
      kChannelFirst.signal(call.new_gradient("initial_states", problem.state_shape()));
  grads.dweight = call.new_gradient("weight", call["weight"].shape);
  grads.dbias = call.new_gradient("bias", call["bias"].shape);

  if (args.channels == 0) return;
  if (!call.on_gpu()) {
    conv_backward_cpu(args, grads);
  } else if constexpr (kWithCuda) {
    conv_backward_gpu(call.gpu(), args, grads);
  }
}

}  // namespace convolution

namespace update {

void check(const Call& call) {
  const Operand &x = call["x"], &state = call.required("conv_state");
  expect_float(x);
  expect_rank(x, 2, 3, "[B, D] or [B, D, L]");
  check_filter(call, x.dim(1));
  expect_dtype(state, x.dtype, "like x");
  const bool pool = call["conv_state_indices"].present;
  if (state.rank() != 3 || (!pool && state.dim(0) != x.dim(0)) || state.dim(1) != x.dim(1) ||
      state.dim(2) < reach_of(call)) {
    fail<ValueError>("conv_state must have shape [", pool ? "slots" : to_text(x.dim(0)), ", ",
                     x.dim(1), ", S] with S >= (W - 1) * dilation = ", reach_of(call), ", but has ",
                     state.shape);
  }
  for (const char* name : {"cache_seqlens", "conv_state_indices"}) {
    if (!call[name]) continue;
    expect_index(call[name]);
    expect_shape(call[name], {x.dim(0)}, "one for each row of x");
  }
}

void declare(Call& call) { call.declare("y", call["x"].shape, call["x"].dtype); }

void check_slots_on_cpu(const Operand& indices, int64_t slots) {
  std::unordered_set<int64_t> taken(indices.dim(0));
  for (int64_t row = 0; row < indices.dim(0); ++row) {
    const int64_t slot = indices.index_at(row * indices.stride(0));
    if (slot < 0 || slot >= slots || taken.insert(slot).second) continue;
    fail<ValueError>("conv_state_indices must not repeat a slot of conv_state, but element ", row,
                     " names slot ", slot, " again");
  }
}

void forward(Call& call) {
  const Operand& indices = call["conv_state_indices"];
  if (indices && !call.on_gpu()) check_slots_on_cpu(indices, call["conv_state"].dim(0));
  const Operand &x = call["x"], &state = call["conv_state"];
  if (x.numel() == 0) return;
  const Axes axes = x.rank() == 2 ? kOneToken : kChannelFirst;
  UpdateArgs args;
  describe_filter(call, args);
  args.batch = x.dim(0);
  args.channels = x.dim(1);
  args.length = axes.size(x, axes.time);
  args.x = axes.signal(x);
  args.y = axes.signal(call["y"]);
  args.slots = state.dim(0);
  args.state_length = state.dim(2);
  args.state = kChannelFirst.signal(state);
  args.counts = flat(call, "cache_seqlens");
  args.indices = flat(call, "conv_state_indices");

  if (!call.on_gpu()) {
    conv_update_cpu(args);
  } else if constexpr (kWithCuda) {
    conv_update_gpu(call.gpu(), args);
  }
}

}  // namespace update
}  // namespace

std::vector<Operator> family_operators() {
  constexpr unsigned kKeptParameter = kDifferentiable | kSaved | kParameter;
  return {
      {"causal_conv",
       {{"x", kDifferentiable | kSaved | kActivation},
        {"weight", kKeptParameter},
        {"bias", kKeptParameter},
        {"seq_idx", kSaved},
        {"cu_seqlens", kSaved},
        {"initial_states", kDifferentiable | kActivation},
        {"final_states_out", kUpdated}},
       {{"y", kDifferentiable}, {"final_states", kDifferentiable}, {"history", kSaved}},
       convolution::check,
       convolution::declare,
       convolution::forward,
       convolution::backward},
      {"causal_conv_update",
       {{"x", kActivation},
        {"conv_state", kUpdated},
        {"weight", kParameter},
        {"bias", kParameter},
        {"cache_seqlens"},
        {"conv_state_indices"}},
       {{"y"}},
       update::check,
       update::declare,
       update::forward},
  };
}

}  // namespace paddle_ops
