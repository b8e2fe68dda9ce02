// From Engram's tensors and options to its launchers.

#include "engram/args.h"
#include "engram/checks.h"
#include "engram/lookup.h"

namespace paddle_ops {
namespace {

constexpr const char* kStatistics[] = {"alpha", "rrms_h", "rrms_k", "rrms_v"};

// As [tokens, branches, width]. With one branch, it serves them all.
Rows rows_of(Call& call, const Operand& tensor, int64_t branches, int64_t width) {
  if (!tensor.data) return {tensor};
  if (tensor.is_contiguous()) {
    return {tensor, branches * width, branches > 1 ? width : 0, (tensor + tensor.numel()).data};
  }
  const Operand rows = call.as_rows(tensor, {tensor.numel() / (branches * width), branches, width});
  int64_t span = width;
  for (int axis : {0, 1}) span += std::max<int64_t>((rows.shape[axis] - 1) * rows.strides[axis], 0);
  return {rows, rows.strides[0], branches > 1 ? rows.strides[1] : 0, (rows + span).data};
}

Buffer packed(Call& call, const Operand& tensor) {
  if (!tensor || tensor.is_contiguous()) return tensor;
  return call.contiguous(tensor);
}

// What decoding shares with whole sequences. h has `token_axes` axes in front of its branches.
void describe_gate_and_taps(GateConv& args, Call& call, int token_axes, const Operand& state) {
  const Operand &h = call["h"], &w_k = call["rms_w_k"], &conv_w = call["conv_w"];
  args.batch = h.shape[0];
  args.length = token_axes == 2 ? h.shape[1] : 1;
  args.branches = h.rank() > token_axes + 1 ? h.shape[token_axes] : 1;
  args.width = h.shape.back();
  args.taps = conv_w ? conv_w.shape[0] : 0;
  args.dilation = call.integer("dilation");
  args.epsilon = call.number("epsilon");
  args.conv_epsilon = call.number("conv_epsilon", args.epsilon);
  args.signed_sqrt = call.text("gate") == std::string_view("signed_sqrt");
  args.h = rows_of(call, h, args.branches, args.width);
  args.w_h = packed(call, call["rms_w_h"]);
  args.w_k = w_k ? packed(call, w_k) : args.w_h;
  args.w_v = packed(call, call["rms_w_v"]);
  args.conv_w = packed(call, conv_w);
  args.initial_state = packed(call, state);
  args.initial_rows = args.initial_state ? state.shape[1] : 0;
}

void describe_sequences(GateConv& args, Call& call) {
  describe_gate_and_taps(args, call, 2, call["initial_state"]);
  args.k = rows_of(call, call["k"], args.branches, args.width);
  args.v = rows_of(call, call["v"], 1, args.width);
  args.seq_idx = packed(call, call["seq_idx"]);
  args.alpha = packed(call, call["alpha"]);
  if (!args.alpha) return;
  args.rrms_h = packed(call, call["rrms_h"]);
  args.rrms_k = packed(call, call["rrms_k"]);
  args.rrms_v = packed(call, call["rrms_v"]);
}

void declare_gate_conv(Call& call) {
  const Operand& h = call["h"];
  call.declare("y", h.shape, h.dtype);
  const bool returns_saved = call.flag("return_saved");
  if (returns_saved) call.declare("vhat", h.shape, h.dtype);
  if (returns_saved || call.records()) {
    const Shape shape = h.dims(0, h.rank() - 1);
    for (const char* name : kStatistics) call.declare(name, shape, accumulator_of(h.dtype));
  }
  if (call.flag("return_state")) {
    Shape shape = h.shape;
    shape[1] = reach_of(call);
    call.declare("state", shape, h.dtype);
  }
}

void run_gate_conv(Call& call) {
  GateConvForward args;
  describe_sequences(args, call);
  if (args.batch == 0 || args.channels() == 0) {
    for (const char* name : kStatistics) call.zero(call[name]);
    return;
  }
  args.y = call["y"];
  args.vhat = call["vhat"];
  args.final_state = call["state"];
  args.final_rows = args.final_state ? args.reach() : 0;
  if (!call.on_gpu()) {
    gate_conv_forward_cpu(args);
  } else if constexpr (kWithCuda) {
    gate_conv_forward_gpu(args, call.gpu());
  }
}

// gradient(name) gives the memory for an input's gradient, or an absent tensor.
template <typename F>
void write_gradients(Call& call, const Operand& dy, F&& gradient) {
  const Operand dh = gradient("h"), dk = gradient("k"), dv = gradient("v");
  const Operand dw_h = gradient("rms_w_h"), dw_k = gradient("rms_w_k");
  const Operand dw_v = gradient("rms_w_v"), dconv_w = gradient("conv_w");
  if (!dy.data) {
    for (const Operand* empty_sum : {&dh, &dk, &dv, &dw_h, &dw_k, &dw_v, &dconv_w})
      call.zero(*empty_sum);
    return;
  }
  GateConvBackward args;
  describe_sequences(args, call);
  args.dy = rows_of(call, dy, args.branches, args.width);
  args.dh = dh, args.dk = dk, args.dv = dv;
  args.dw_h = dw_h, args.dw_k = dw_k, args.dw_v = dw_v, args.dconv_w = dconv_w;
  args.tied_weights = !call["rms_w_k"];
  if (!call.on_gpu()) {
    gate_conv_backward_cpu(args);
  } else if constexpr (kWithCuda) {
    gate_conv_backward_gpu(args, call.gpu());
  }
}

void differentiate_gate_conv(Call& call) {
  write_gradients(call, call.gradient_of("y"),
                  [&](const char* name) { return call.new_gradient(name, call[name].shape); });
}

void declare_backward(Call& call) {
  const DType dtype = call["h"].dtype;
  for (const std::string name : {"h", "k", "v"}) call.declare("d" + name, call[name].shape, dtype);
  for (const std::string name : {"rms_w_h", "rms_w_k", "rms_w_v", "conv_w"}) {
    if (call[name]) call.declare("d" + name, call[name].shape, accumulator_of(dtype));
  }
}

void run_backward(Call& call) {
  write_gradients(call, call["dy"], [&](const std::string& name) { return call["d" + name]; });
}

void declare_decode(Call& call) {
  const Operand &h = call["h"], &state = call["conv_state"];
  call.declare("y", h.shape, h.dtype);
  int64_t rows = state.shape[1];
  if (call.has("max_conv_len")) {
    rows = call.integer("max_conv_len");
  } else if (rows >= 0) {
    const int64_t reach = reach_of(call);
    rows = reach < 0 ? -1 : std::max(rows, reach);
  }
  if (rows == state.shape[1]) return call.declare("new_state", state.shape, h.dtype);
  Shape shape = state.shape;
  shape[1] = rows;
  call.declare("new_state", shape, h.dtype);
}

void run_decode(Call& call) {
  const Operand &y = call["y"], &new_state = call["new_state"], &e = call["e"];
  if (!y.data) return;
  Decode args;
  describe_gate_and_taps(args, call, 1, call["conv_state"]);
  args.y = y;
  args.final_state = new_state;
  args.final_rows = new_state.shape[1];
  args.memory_width = e.shape[1];
  args.e = rows_of(call, e, 1, args.memory_width);
  args.k_matrix = rows_of(call, call["w_k"], args.branches, args.width);
  args.v_matrix = rows_of(call, call["w_v"], 1, args.width);
  if (!call.on_gpu()) {
    decode_cpu(args);
  } else if constexpr (kWithCuda) {
    decode_gpu(args, call.gpu());
  }
}

void declare_hash(Call& call) {
  const Shape& sizes = call["table_sizes"].shape;
  const Operand& token_ids = call["token_ids"];
  const int64_t tables = sizes[0] < 0 || sizes[1] < 0 ? -1 : product(sizes);
  call.declare("rows", {token_ids.dim(0), token_ids.dim(1), tables}, DType::kInt64);
}

NgramHash describe_hash(Call& call) {
  NgramHash args;
  args.batch = call["token_ids"].dim(0), args.length = call["token_ids"].dim(1);
  args.orders = call["table_sizes"].dim(0), args.heads = call["table_sizes"].dim(1);
  args.pad_id = call.integer("pad_id");
  args.token_ids = packed(call, call["token_ids"]);
  args.seq_idx = packed(call, call["seq_idx"]);
  args.history = packed(call, call["history"]);
  args.multipliers = packed(call, call["multipliers"]).as<int64_t>();
  args.table_sizes = packed(call, call["table_sizes"]).as<int64_t>();
  args.rows = call["rows"].as<int64_t>();
  return args;
}

void hash(Call& call, const NgramHash& args) {
  if (!args.rows && !args.next_history) return;
  if (!call.on_gpu()) {
    check_hash_values(args);
    ngram_hash_cpu(args);
  } else if constexpr (kWithCuda) {
    ngram_hash_gpu(args, call.gpu());
  }
}

void run_hash(Call& call) { hash(call, describe_hash(call)); }

void declare_layer_hash(Call& call) {
  declare_hash(call);
  if (!call.flag("return_history")) return;
  call.declare("next_history", {call["token_ids"].dim(0), call["table_sizes"].dim(0)},
               DType::kInt64);
}

void run_layer_hash(Call& call) {
  NgramHash args = describe_hash(call);
  args.token_map = packed(call, call["token_map"]);
  args.vocabulary = args.token_map ? call["token_map"].numel() : 0;
  args.stops_at_pad = call.flag("stop_at_pad");
  args.next_history = call["next_history"].as<int64_t>();
  hash(call, args);
}

// Appends slots of these names that share their traits.
std::vector<Slot> with(std::vector<Slot> slots, std::initializer_list<const char*> names,
                       unsigned traits = 0) {
  for (const char* name : names) slots.push_back({name, traits});
  return slots;
}

}  // namespace

std::vector<Operator> family_operators() {
  const auto with_parameters = [](std::vector<Slot> slots, unsigned traits) {
    return with(slots, {"rms_w_h", "rms_w_k", "rms_w_v", "conv_w"}, kParameter | traits);
  };
  const auto with_statistics = [](std::vector<Slot> slots, unsigned traits) {
    for (const char* name : kStatistics) slots.push_back({name, traits});
    return slots;
  };

  constexpr unsigned kKept = kDifferentiable | kSaved;
  auto forward_inputs = with_parameters(with({}, {"h", "k", "v"}, kActivation | kKept), kKept);
  forward_inputs.push_back({"seq_idx", kSaved});
  forward_inputs.push_back({"initial_state", kActivation | kSaved | kRefusesGradient});
  const auto forward_outputs =
      with_statistics({{"y", kDifferentiable}, {"state"}, {"vhat"}}, kSaved);

  auto backward_inputs = with({}, {"h", "k", "v", "dy", "vhat", "initial_state"}, kActivation);
  backward_inputs = with(with_statistics(with_parameters(backward_inputs, 0), 0), {"seq_idx"});
  const auto gradients =
      with({}, {"dh", "dk", "dv", "drms_w_h", "drms_w_v", "dconv_w", "drms_w_k"});

  auto decode_inputs = with({}, {"e", "w_k", "w_v"}, kMatrix);
  decode_inputs = with_parameters(with(decode_inputs, {"h", "conv_state"}, kActivation), 0);
  const auto hash_inputs =
      with({}, {"token_ids", "multipliers", "table_sizes", "seq_idx", "history"});

  std::vector<Operator> operators{
      {"engram_gate_conv", forward_inputs, forward_outputs, check_gate_conv, declare_gate_conv,
       run_gate_conv, differentiate_gate_conv},
      {"engram_backward", backward_inputs, gradients, check_gate_conv_backward, declare_backward,
       run_backward},
      {"engram_decode",
       decode_inputs,
       {{"y"}, {"new_state"}},
       check_decode,
       declare_decode,
       run_decode},
      {"engram_hash", hash_inputs, {{"rows"}}, check_hash, declare_hash, run_hash},
      {"engram_layer_hash",
       with(hash_inputs, {"token_map"}),
       {{"rows"}, {"next_history"}},
       check_layer_hash,
       declare_layer_hash,
       run_layer_hash},
  };
  for (const Operator& op : table_operators()) operators.push_back(op);
  return operators;
}

}  // namespace paddle_ops
