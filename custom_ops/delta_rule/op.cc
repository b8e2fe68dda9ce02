// The gated delta rule's two operators: whole sequences, and the update of a state in place.

#include <unordered_map>

#include "common/checks.h"
#include "common/run.h"
#include "delta_rule/args.h"

namespace paddle_ops {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;

// Sizes may be unknown while a graph is traced.
Shape state_shape(const Call& call) {
  const Operand &q = call["q"], &v = call["v"], &bounds = call["cu_seqlens"];
  return {bounds ? std::max<int64_t>(bounds.dim(0) - 1, -1) : q.dim(0), v.dim(2), q.dim(3),
          v.dim(3)};
}

void check_tokens(const Call& call) {
  const Operand &q = call["q"], &k = call.required("k"), &v = call.required("v");
  expect_float(q);
  expect_rank(q, 4, 4, "[B, T, H, K]");
  expect_dtype(k, q.dtype, "like q");
  expect_shape(k, q.shape, "like q");
  expect_dtype(v, q.dtype, "like q");
  expect_rank(v, 4, 4, "[B, T, HV, V]");
  expect_shape(v, {q.dim(0), q.dim(1), v.dim(2), v.dim(3)}, "with the tokens of q");
  if (q.dim(2) < 1 || v.dim(2) < 1 || v.dim(2) % q.dim(2) != 0) {
    fail<ValueError>("v must have a multiple of the ", q.dim(2), " heads of q, but has ", v.dim(2));
  }
  for (const Operand* tensor : {&q, &v}) {
    if (tensor->dim(3) >= 1 && tensor->dim(3) <= kLongestHead) continue;
    fail<ValueError>(tensor->name, " must have heads of 1 to ", kLongestHead,
                     " columns, but has shape ", tensor->shape);
  }
  for (const char* name : {"g", "beta"}) {
    expect_dtype_or_float32(call.required(name), v);
    expect_shape(call[name], v.dims(0, 3), "one for each token and head of v");
  }
  if (q.dim(0) * std::max<int64_t>(q.dim(1), 1) > kMostTokens) {
    fail<ValueError>("B * T must be at most ", kMostTokens, ", but q has shape ", q.shape);
  }
  if (call.has("scale")) expect_finite(call, "scale");
  call.flag("normalize");
}

void check_rule(const Call& call) {
  check_tokens(call);
  if (const Operand& bounds = call["cu_seqlens"]) {
    expect_index(bounds);
    if (bounds.rank() != 1 || bounds.dim(0) < 1 || bounds.dim(0) > kMostTokens) {
      fail<ValueError>("cu_seqlens must have shape [N + 1], but has ", bounds.shape);
    }
    if (call["q"].dim(0) != 1) {
      fail<ValueError>("with cu_seqlens, B must be 1, but q has shape ", call["q"].shape);
    }
  }
  expect_dtype(call["initial_state"], accumulator_of(call["q"].dtype), "as states are");
  expect_shape(call["initial_state"], state_shape(call), "[N, HV, K, V]");
}

void declare_rule(Call& call) {
  call.declare("o", call["v"].shape, call["v"].dtype);
  if (!call.flag("output_final_state")) return;
  call.declare("final_state", state_shape(call), accumulator_of(call["v"].dtype));
}

Heads heads_of(Call& call, const Operand& tensor) {
  if (!tensor.data) return {tensor};
  const int64_t tokens = tensor.dim(0) * tensor.dim(1), heads = tensor.dim(2),
                width = tensor.dim(3);
  const Operand rows = call.as_rows(tensor, {tokens, heads, width});
  const int64_t head_stride = heads > 1 ? rows.stride(1) : width;
  const int64_t span = (heads - 1) * head_stride + width;
  const Heads given{rows, tokens > 1 ? rows.stride(0) : span, head_stride};
  const bool aligned = is_aligned(rows.data, 16) && (given.token_stride | head_stride) % 8 == 0;
  const bool nested =
      head_stride >= 0 && span <= given.token_stride && given.token_stride < 1 << 30;
  if (!call.on_gpu() || width % 8 != 0 || (aligned && nested)) return given;
  const Operand copy = call.temporary(rows.shape, rows.dtype);
  call.copy(copy, rows);
  return {copy, heads * width, width};
}

DeltaRule describe(Call& call) {
  const Operand &q = call["q"], &v = call["v"];
  return {int(q.dim(0) * q.dim(1)),
          int(q.dim(0)),
          int(q.dim(2)),
          int(v.dim(2)),
          int(q.dim(3)),
          int(v.dim(3)),
          heads_of(call, q),
          heads_of(call, call["k"]),
          heads_of(call, v),
          call.contiguous(call["g"]),
          call.contiguous(call["beta"]),
          call.number("scale", 1 / std::sqrt(q.dim(3))),
          call.flag("normalize")};
}

DeltaRule describe_sequences(Call& call) {
  DeltaRule args = describe(call);
  args.sequences = state_shape(call)[0];
  args.cu_seqlens = call.contiguous(call["cu_seqlens"]);
  args.initial_state = call.contiguous(call["initial_state"]);
  if (args.cu_seqlens && !call.on_gpu()) {
    expect_cu_seqlens(args.cu_seqlens, args.sequences, args.tokens, "q");
  }
  return args;
}

void forward_rule(Call& call) {
  DeltaRuleForward args{describe_sequences(call), call["o"], call["final_state"]};
  args.by_token = call.flag("by_token");
  args.state_stride = args.value_heads * args.state_size();
  args.slot_count = args.sequences;
  run(call, args);
}

void backward_rule(Call& call) {
  DeltaRuleBackward args{describe_sequences(call)};
  Operand dout = call.gradient_of("o");
  if (!dout) call.zero(dout = call.temporary(call["v"].shape, call["v"].dtype));
  args.dout = heads_of(call, dout);
  if (call.flag("output_final_state")) {
    args.dfinal_state = call.contiguous(call.gradient_of("final_state"));
  }
  // The kernels write all five, so one that is not wanted goes to a temporary.
  const auto gradient = [&](const char* name) {
    const Operand wanted = call.new_gradient(name, call[name].shape);
    return wanted ? wanted : call.temporary(call[name].shape, call[name].dtype);
  };
  args.dq = gradient("q"), args.dk = gradient("k"), args.dv = gradient("v");
  args.dg = gradient("g"), args.dbeta = gradient("beta");
  args.dinitial_state = call.new_gradient("initial_state", call["initial_state"].shape);
  run(call, args);
}

void check_update(const Call& call) {
  check_tokens(call);
  const Operand &q = call["q"], &v = call["v"];
  const Operand &state = call.required("state"), &slots = call["state_indices"];
  expect_dtype(state, accumulator_of(q.dtype), "as states are");
  expect_rank(state, 4, 4, "[N, HV, K, V]");
  expect_shape(state, {slots ? state.dim(0) : q.dim(0), v.dim(2), q.dim(3), v.dim(3)},
               slots ? "[slots, HV, K, V]" : "[B, HV, K, V]");
  expect_index(slots);
  expect_rank(slots, 1, 2, "[B] or [B, T]");
  expect_shape(slots, q.dims(0, std::max(slots.rank(), 1)), "[B] or [B, T]");
}

void declare_update(Call& call) { call.declare("o", call["v"].shape, call["v"].dtype); }

void expect_own_slots(const DeltaRuleForward& args, int64_t count) {
  std::unordered_map<int64_t, int64_t> owners;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = args.slots.index_at(i), row = i / (count / args.sequences);
    if (slot < 0 || slot >= args.slot_count || owners.emplace(slot, row).first->second == row)
      continue;
    fail<ValueError>("state_indices must give each row slots of its own, but rows ", owners[slot],
                     " and ", row, " both have ", slot);
  }
}

void forward_update(Call& call) {
  if (!call["o"].data) return;
  const Operand &given = call["state"], &slots = call["state_indices"];
  const bool in_place =
      given.dim(0) == 0 || (given.sliced(0, 0, 1).is_contiguous() && given.stride(0) >= 0);
  const Operand state = in_place ? given : call.contiguous(given);
  DeltaRuleForward args{
      describe(call),         call["o"],         state,       true, state.stride(0),
      call.contiguous(slots), slots.rank() == 2, state.dim(0)};
  args.initial_state = state;
  if (slots && !call.on_gpu()) expect_own_slots(args, slots.numel());
  run(call, args);
  if (!in_place) call.copy(given, state);
}

}  // namespace

std::vector<Operator> family_operators() {
  constexpr unsigned kKept = kDifferentiable | kSaved;
  return {{"gated_delta_rule",
           {{"q", kKept | kActivation},
            {"k", kKept | kActivation},
            {"v", kKept | kActivation},
            {"g", kKept | kAccumulator},
            {"beta", kKept | kAccumulator},
            {"initial_state", kKept},
            {"cu_seqlens", kSaved}},
           {{"o", kDifferentiable}, {"final_state", kDifferentiable}},
           check_rule,
           declare_rule,
           forward_rule,
           backward_rule},
          {"gated_delta_rule_update",
           {{"q", kActivation},
            {"k", kActivation},
            {"v", kActivation},
            {"g", kAccumulator},
            {"beta", kAccumulator},
            {"state", kUpdated},
            {"state_indices"}},
           {{"o"}},
           check_update,
           declare_update,
           forward_update}};
}

}  // namespace paddle_ops
