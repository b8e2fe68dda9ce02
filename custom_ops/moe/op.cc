// The operators of a mixture of experts: route, experts, dispatch and combine.

#include "moe/experts.h"
#include "moe/sorted.h"

namespace paddle_ops {
namespace {

namespace route {

Scoring scoring_of(const Call& call) {
  return Scoring(call.choice("scoring", {"softmax", "sigmoid", "sqrtsoftplus"}));
}

int64_t top_groups(const Call& call) {
  return call.integer(call.has("top_groups") ? "top_groups" : "num_groups");
}

void check(const Call& call) {
  const Operand& logits = call["logits"];
  expect_float(logits);
  expect_rank(logits, 2, 2, "[T, E]");
  const int64_t experts = logits.dim(1), k = call.integer("k"), groups = call.integer("num_groups");
  expect_experts("logits", experts);
  expect_float(call["bias"]);
  expect_shape(call["bias"], {experts}, "like the last axis of logits");
  scoring_of(call);
  call.flag("renormalize"), call.flag("mask_with_zero");
  expect_finite(call, "scale");
  if (groups < 1 || experts % groups != 0) {
    fail<ValueError>("num_groups must divide the ", experts, " experts, but is ", groups);
  }
  if (top_groups(call) < 1 || top_groups(call) > groups) {
    fail<ValueError>("top_groups must be from 1 to num_groups, ", groups, ", but is ",
                     top_groups(call));
  }
  if (const int64_t offered = experts / groups * top_groups(call); k < 1 || k > offered) {
    fail<ValueError>("k must be from 1 to the ", offered, " experts to choose from, but is ", k);
  }
}

void declare(Call& call) {
  const Shape shape{call["logits"].dim(0), call.integer("k")};
  call.declare("weights", shape, accumulator_of(call["logits"].dtype));
  call.declare("ids", shape, DType::kInt32);
}

// The plain form is an operator of its own, since it saves other tensors.
bool is_plain(const Call& call) { return call.op().outputs[0].traits & kSaved; }

Router describe(Call& call) {
  const Operand &logits = call["logits"], &ids = call["ids"];
  const int experts = is_plain(call) ? call.integer("experts") : logits.dim(1);
  return {ids.dim(0),
          experts,
          int(ids.dim(1)),
          scoring_of(call),
          call.flag("renormalize"),
          call.number("scale"),
          logits.data ? Buffer(call.contiguous(logits)) : Buffer(logits),
          ids.as<int>(),
          is_plain(call),
          call["weights"]};
}

void forward(Call& call) {
  run(call, Route{describe(call), call.contiguous(call["bias"]), int(call.integer("num_groups")),
                  int(top_groups(call)), call.flag("mask_with_zero")});
}

void backward(Call& call) {
  const Router router = describe(call);
  const Operand dlogits = call.new_gradient("logits", {router.tokens, router.experts});
  const Operand& dweights = call.gradient_of("weights");
  if (!dweights.data || !dlogits) return call.zero(dlogits);
  run(call, RouteBackward{router, call.contiguous(dweights), dlogits});
}

}  // namespace route

namespace experts {

void check(const Call& call) {
  expect_routing(call);
  const Operand &x = call["x"], &gate_up = call.required("gate_up"), &down = call.required("down");
  for (const char* name : {"gate_up", "up", "down"}) expect_dtype(call[name], x.dtype, "like x");
  expect_rank(down, 3, 3, "[E, I, H]");
  const int64_t count = down.dim(0), width = down.dim(1), hidden = x.dim(1);
  expect_experts("down", count);
  expect_shape(down, {count, width, hidden}, "[E, I, H] with the last axis of x");
  expect_shape(gate_up, {count, hidden, call["up"] ? width : 2 * width},
               call["up"] ? "[E, H, I] to match down" : "[E, H, 2I] to match down");
  expect_shape(call["up"], gate_up.shape, "like the gate's weight");
  if (2 * width > kLongestAxis) {
    fail<ValueError>("2I must be at most ", kLongestAxis, ", but down has shape ", down.shape);
  }
}

// While a graph is traced, T may be unknown.
int64_t choices(const Operand& ids) { return ids.dim(0) < 0 || ids.dim(1) < 0 ? -1 : ids.numel(); }

void declare(Call& call) {
  const Operand& x = call["x"];
  call.declare("y", x.shape, x.dtype);
  if (call.records())
    call.declare("inner", {choices(call["ids"]), 2 * call["down"].dim(1)}, x.dtype);
}

}  // namespace experts

namespace dispatch {

void check(const Call& call) {
  expect_tokens_and_ids(call);
  expect_experts("num_experts", call.integer("num_experts"));
}

void declare(Call& call) {
  const Operand &x = call["x"], &ids = call["ids"];
  call.declare("rows", {experts::choices(ids), x.dim(1)}, x.dtype);
  call.declare("sizes", {call.integer("num_experts")}, DType::kInt32);
  call.declare("positions", ids.shape, DType::kInt32);
}

void forward(Call& call) {
  SortedChoices(call, call["sizes"], call["positions"], {}).gather(call, call["rows"], call["x"]);
}

void backward(Call& call) {
  const Operand &drows = call.gradient_of("rows"), &positions = call["positions"];
  if (!drows) return;
  combine(call, call.new_gradient("x", {positions.dim(0), drows.dim(1)}), drows, positions);
}

}  // namespace dispatch

namespace combining {

void check(const Call& call) {
  const Operand &rows = call["rows"], &positions = call.required("positions");
  expect_float(rows);
  expect_rank(rows, 2, 2, "[M, H]");
  expect_index(positions);
  expect_rank(positions, 2, 2, "[T, k]");
  expect_dtype_or_float32(call.required("weights"), rows);
  expect_shape(call["weights"], positions.shape, "like positions");
  if (positions.numel() > kLongestAxis) {
    fail<ValueError>("T * k must be at most ", kLongestAxis, ", but positions has shape ",
                     positions.shape);
  }
}

void declare(Call& call) {
  call.declare("y", {call["positions"].dim(0), call["rows"].dim(1)}, call["rows"].dtype);
}

void forward(Call& call) {
  combine(call, call["y"], call["rows"], call["positions"], call["weights"]);
}

void backward(Call& call) {
  const Operand &rows = call["rows"], &weights = call["weights"], &dy = call.gradient_of("y");
  const Operand drows = call.new_gradient("rows", rows.shape);
  const Operand dweights = call.new_gradient("weights", weights.shape);
  call.zero(dweights);
  if (!dy.data) return call.zero(drows);
  run(call, CombineBackward{describe_combine(call, {}, rows, call["positions"], weights),
                            matrices_of(call, dy), drows, dweights});
}

}  // namespace combining
}  // namespace

std::vector<Operator> family_operators() {
  constexpr unsigned kKept = kDifferentiable | kSaved;
  const Slot y{"y", kDifferentiable}, weights{"weights", kKept | kAccumulator};
  return {
      {"moe_route",
       {{"logits", kKept}, {"bias"}},
       {{"weights", kDifferentiable}, {"ids", kSaved}},
       route::check,
       route::declare,
       route::forward,
       route::backward},
      {"moe_route_plain",
       {{"logits", kDifferentiable}, {"bias"}},
       {{"weights", kKept}, {"ids", kSaved}},
       route::check,
       route::declare,
       route::forward,
       route::backward},
      {"moe_experts",
       {{"x", kKept | kMatrix},
        {"gate_up", kKept | kMatrix},
        {"up", kKept | kMatrix},
        {"down", kKept | kMatrix},
        {"ids", kSaved},
        weights},
       {y, {"inner", kSaved}},
       experts::check,
       experts::declare,
       experts_forward,
       experts_backward},
      {"moe_dispatch",
       {{"x", kDifferentiable}, {"ids"}},
       {{"rows", kDifferentiable}, {"sizes"}, {"positions", kSaved}},
       dispatch::check,
       dispatch::declare,
       dispatch::forward,
       dispatch::backward},
      {"moe_combine",
       {{"rows", kKept | kActivation}, {"positions", kSaved}, weights},
       {y},
       combining::check,
       combining::declare,
       combining::forward,
       combining::backward},
  };
}

}  // namespace paddle_ops
