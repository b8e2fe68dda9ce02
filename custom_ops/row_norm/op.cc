// The operators of the row norms differ only in their tensors. Those that add keep their sum for
// backward, not their inputs.

#include <algorithm>

#include "common/checks.h"
#include "common/fp8_arguments.h"
#include "row_norm/args.h"
#include "row_norm/formulas.h"

namespace paddle_ops {
namespace {

enum class Form { kPlain, kAdd, kAdaptive, kAddAdaptive, kGated };

constexpr bool adds(Form form) { return form == Form::kAdd || form == Form::kAddAdaptive; }
constexpr bool adapts(Form form) { return form == Form::kAdaptive || form == Form::kAddAdaptive; }

constexpr const char* weight_name(Form form) { return adapts(form) ? "scale" : "weight"; }
constexpr const char* bias_name(Form form) { return adapts(form) ? "shift" : "bias"; }
constexpr const char* offset_name(Form form) {
  return adapts(form) ? "scale_offset" : "weight_offset";
}

// How many trailing axes make a row.
int row_rank(const Call& call, Form form) {
  if (adapts(form) || form == Form::kGated) return 1;
  if (call.has("normalized_shape")) return call.integers("normalized_shape").size();
  const Operand& parameter = call["weight"] ? call["weight"] : call["bias"];
  return parameter ? parameter.rank() : 1;
}

void check_parameters(const Call& call, const Operand& x) {
  expect_parameters(call, {"weight", "bias"}, x);
  const int axes = std::clamp(row_rank(call, Form::kPlain), 1, x.rank());
  const Shape row = x.dims(x.rank() - axes, x.rank());
  if (call.has("normalized_shape") && call.integers("normalized_shape") != row) {
    fail<ValueError>("x must end in the normalized_shape ", call.integers("normalized_shape"),
                     ", but has shape ", x.shape);
  }
  const char* why = axes == 1 ? "like the last axis of x" : "like the last axes of x";
  for (const char* name : {"weight", "bias"}) {
    // paddle.nn.LayerNorm keeps its parameters flat.
    const bool flat = call.has("normalized_shape") && call[name].rank() == 1;
    expect_shape(call[name], flat ? Shape{product(row)} : row, why);
  }
}

void check_modulation(const Call& call, const Operand& x) {
  const Operand& scale = call.required("scale");
  call.required("shift");
  if (call.flag("gated")) call.required("gate");
  const Shape per_sample = x.rank() == 3 ? Shape{x.dim(0), 1, x.dim(2)} : x.shape;
  if (scale.shape != x.shape && scale.shape != per_sample) {
    fail<ValueError>("scale must have shape ", x.shape, ", like x",
                     per_sample == x.shape ? "" : ", or " + to_text(per_sample), ", but has ",
                     scale.shape);
  }
  for (const char* name : {"scale", "shift", "gate"}) {
    expect_dtype(call[name], x.dtype, "like x");
    expect_shape(call[name], scale.shape, "like scale");
  }
}

void check_gating(const Call& call, const Operand& x) {
  expect_dtype(call.required("gate"), x.dtype, "like x");
  expect_shape(call["gate"], x.shape, "like x");
  expect_dtype_or_float32(call["weight"], x);
  expect_shape(call["weight"], {x.dim(-1)}, "like the last axis of x");
  call.choice("activation", {"silu", "sigmoid"});
  call.flag("norm_before_gate");
  if (!call.has("group_size")) return;
  if (const int64_t size = call.integer("group_size"); size < 1 || x.dim(-1) % size != 0) {
    fail<ValueError>("group_size must divide the ", x.dim(-1), " columns of x, but is ", size);
  }
}

template <Form kForm>
void check(const Call& call) {
  const Operand& x = call["x"];
  expect_float(x);
  expect_rank(x, 1, INT32_MAX, "[..., D]");
  expect_non_negative(call, "epsilon");
  expect_finite(call, offset_name(kForm));
  if (adds(kForm)) {
    expect_dtype_or_float32(call.required("residual"), x);
    expect_shape(call["residual"], x.shape, "like x");
  }
  if (adapts(kForm)) return check_modulation(call, x);
  if (kForm == Form::kGated) return check_gating(call, x);
  check_parameters(call, x);
  expect_fp8_output(call);
}

template <Form kForm>
void declare(Call& call) {
  const Operand& x = call["x"];
  call.declare("y", x.shape, output_dtype(call, x.dtype));
  if (adds(kForm)) call.declare("sum", x.shape, call["residual"].dtype);
  if (!call.records() && !call.flag("keep_statistics")) return;
  Shape statistics = x.dims(0, x.rank() - row_rank(call, kForm));
  if (call.has("group_size"))
    statistics.push_back(x.dim(-1) < 0 ? -1 : x.dim(-1) / call.integer("group_size"));
  statistics.push_back(kForm == Form::kGated ? 1 : sizeof(RowStatistics<float>) / sizeof(float));
  call.declare("statistics", statistics, accumulator_of(x.dtype));
}

Rows rows_of(Call& call, const Operand& tensor, int64_t width) {
  if (!tensor.data) return {};
  const int64_t rows = tensor.numel() / width;
  if (tensor.is_contiguous()) return {tensor, width, (tensor + rows * width).data};
  const Operand matrix = call.as_rows(tensor, {rows, width});
  const int64_t stride = matrix.strides[0],
                span = std::max<int64_t>((rows - 1) * stride, 0) + width;
  return {matrix, stride, (matrix + span).data};
}

// What forward and backward share. `s` is not empty.
RowNorm describe(Call& call, Form form, const Operand& s) {
  RowNorm norm;
  norm.width = product(s.dims(s.rank() - row_rank(call, form), s.rank()));
  if (call.has("group_size")) norm.width = call.integer("group_size");
  norm.rows = s.numel() / norm.width;
  norm.center = call.flag("center");
  norm.adds = adds(form);
  const Operand& weight = call[weight_name(form)];
  if (form == Form::kGated && weight.numel() > norm.width)
    norm.interleaved = weight.numel() / norm.width;
  norm.modulated = adapts(form) || norm.interleaved;
  norm.rows_per_sample = norm.modulated ? s.numel() / weight.numel() : norm.rows;
  norm.weight = rows_of(call, weight, norm.width);
  if (form == Form::kGated) {
    norm.row_gate = rows_of(call, call["gate"], norm.width);
    norm.activation = {call.text("activation") == "sigmoid", !call.flag("norm_before_gate")};
  } else {
    norm.bias = rows_of(call, call[bias_name(form)], norm.width);
  }
  if (adapts(form)) (norm.adds ? norm.x_gate : norm.gate) = rows_of(call, call["gate"], norm.width);
  if (weight) norm.weight_offset = call.number(offset_name(form));
  norm.statistics = call["statistics"];
  return norm;
}

template <Form kForm>
void forward(Call& call) {
  const Operand& x = call["x"];
  if (x.numel() == 0) return;
  RowNormForward args{describe(call, kForm, x)};
  args.epsilon = call.number("epsilon");
  args.x = rows_of(call, x, args.width);
  args.y = rows_of(call, call["y"], args.width);
  if (adds(kForm)) {
    args.residual = rows_of(call, call["residual"], args.width);
    args.sum = rows_of(call, call["sum"], args.width);
  }
  if (const auto fp8 = fp8_output(call)) args.writes_fp8 = true, args.fp8 = *fp8;

  if (!call.on_gpu()) {
    row_norm_forward_cpu(args);
  } else if constexpr (kWithCuda) {
    row_norm_forward_gpu(args, call.gpu());
  }
}

template <Form kForm>
void backward(Call& call) {
  const Operand& s = call[adds(kForm) ? "sum" : "x"];
  const auto gradient_like_itself = [&](const char* name) {
    return call.new_gradient(name, call[name].shape);
  };
  const Operand dx = call.new_gradient("x", s.shape);
  const Operand dresidual = adds(kForm) ? call.new_gradient("residual", s.shape) : Operand();
  const Operand dweight = gradient_like_itself(weight_name(kForm));
  const Operand dbias = kForm == Form::kGated ? Operand() : gradient_like_itself(bias_name(kForm));
  const Operand dgate =
      adapts(kForm) || kForm == Form::kGated ? gradient_like_itself("gate") : Operand();
  if (s.numel() == 0) {
    for (const Operand* sum_over_nothing : {&dweight, &dbias, &dgate}) call.zero(*sum_over_nothing);
    return;
  }

  RowNormBackward args{describe(call, kForm, s)};
  const auto rows = [&](const Operand& tensor) { return rows_of(call, tensor, args.width); };
  args.s = rows(s);
  args.dy = rows(call.gradient_of("y"));
  if (!args.dy) {
    const Operand zeros = call.temporary({args.width}, call["x"].dtype);
    call.zero(zeros);
    args.dy = {zeros, 0, (zeros + args.width).data};
  }
  if (adds(kForm)) args.dsum = rows(call.gradient_of("sum"));
  args.dx = rows(dx);
  args.dresidual = rows(dresidual);
  args.dweight = rows(dweight);
  args.dbias = rows(dbias);
  (kForm == Form::kGated ? args.drow_gate : args.dgate) = rows(dgate);
  if (args.x_gate && dgate) args.x = rows(call["x"]);

  if (!call.on_gpu()) {
    row_norm_backward_cpu(args);
  } else if constexpr (kWithCuda) {
    row_norm_backward_gpu(args, call.gpu());
  }
}

template <Form kForm>
Operator make_operator(const char* name, std::vector<Slot> inputs, std::vector<Slot> outputs) {
  return {name, inputs, outputs, check<kForm>, declare<kForm>, forward<kForm>, backward<kForm>};
}

}  // namespace

std::vector<Operator> family_operators() {
  constexpr unsigned kKeptActivation = kDifferentiable | kSaved | kActivation;
  constexpr unsigned kKeptParameter = kDifferentiable | kSaved | kParameter;
  const Slot weight{"weight", kKeptParameter}, bias{"bias", kKeptParameter};
  const Slot out_scale{"out_scale", kOrOption};
  const Slot y{"y", kDifferentiable}, statistics{"statistics", kSaved};
  return {
      make_operator<Form::kPlain>("row_norm", {{"x", kKeptActivation}, weight, bias, out_scale},
                                  {y, statistics}),
      make_operator<Form::kAdd>("add_row_norm",
                                {{"x", kDifferentiable | kActivation},
                                 {"residual", kDifferentiable | kAccumulator},
                                 weight,
                                 bias,
                                 out_scale},
                                {y, {"sum", kDifferentiable | kSaved}, statistics}),
      make_operator<Form::kAdaptive>("adaptive_row_norm",
                                     {{"x", kKeptActivation},
                                      {"scale", kKeptActivation},
                                      {"shift", kKeptActivation},
                                      {"gate", kKeptActivation}},
                                     {y, statistics}),
      make_operator<Form::kAddAdaptive>("add_adaptive_row_norm",
                                        {{"x", kKeptActivation, "gate"},
                                         {"residual", kDifferentiable | kAccumulator},
                                         {"scale", kKeptActivation},
                                         {"shift", kKeptActivation},
                                         {"gate", kKeptActivation}},
                                        {y, {"sum", kDifferentiable | kSaved}, statistics}),
      make_operator<Form::kGated>("gated_row_norm",
                                  {{"x", kKeptActivation}, {"gate", kKeptActivation}, weight},
                                  {y, statistics}),
  };
}

}  // namespace paddle_ops
