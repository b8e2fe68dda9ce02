// The batched_gemm operator: its checks, and its gradients as further products.
#include <algorithm>

#include "common/checks.h"
#include "grouped_gemm/products.h"

namespace paddle_ops {
namespace {

Form form_of(const Call& call) {
  const bool trans_lhs = call.flag("trans_lhs"), trans_rhs = call.flag("trans_rhs");
  if (trans_lhs && trans_rhs) {
    fail<ValueError>("at most one of trans_lhs and trans_rhs may be True, but both are");
  }
  return trans_lhs ? Form::kTransposedLhs : trans_rhs ? Form::kTransposedRhs : Form::kPlain;
}

int64_t column_count(const Call& call) {
  return call.required("rhs").dim(form_of(call) == Form::kTransposedRhs ? -2 : -1);
}

DType result_dtype(const Call& call) {
  const DType own = call["lhs"].dtype;
  if (!call.has("out_dtype") || call.text("out_dtype") == name_of(own)) return own;
  if (call.text("out_dtype") == name_of(DType::kFloat32)) return DType::kFloat32;
  fail<TypeError>("out_dtype must be ", own, ", like lhs",
                  own == DType::kFloat32 ? "" : ", or float32", ", but is ",
                  call.text("out_dtype"));
}

void check(const Call& call) {
  const Operand &lhs = call.required("lhs"), &rhs = call.required("rhs"), &bias = call["bias"];
  const Form form = form_of(call);
  expect_float(lhs);
  expect_dtype(rhs, lhs.dtype, "like lhs");
  expect_dtype_or_float32(bias, lhs);
  result_dtype(call);
  expect_rank(lhs, 2, 2, "[M, K]");

  expect_batch_sizes(call, lhs.dim(0));
  const int64_t groups = group_count(call), m = lhs.dim(0), k = lhs.dim(1);
  if (form == Form::kTransposedLhs) {
    expect_rank(rhs, 2, 2, "[M, N] with trans_lhs");
    expect_shape(rhs, {m, rhs.dim(1)}, "with the rows of lhs");
    if (bias) fail<ValueError>("bias must be None with trans_lhs, but has shape ", bias.shape);
  } else {
    const bool plain = form == Form::kPlain;
    expect_rank(rhs, 3, 3, plain ? "[G, K, N]" : "[G, N, K] with trans_rhs");
    const int64_t n = column_count(call);
    expect_shape(rhs, {groups, plain ? k : n, plain ? n : k},
                 "to match the length of batch_sizes and the last axis of lhs");
    expect_shape(bias, {groups, n}, "one row of the result for each group");
  }
  if (std::max({groups, m, k, column_count(call)}) > kLongestAxis) {
    fail<ValueError>("G, M, K and N must be at most ", kLongestAxis, ", but are ",
                     Shape{groups, m, k, column_count(call)});
  }
}

void declare(Call& call) {
  const Operand& lhs = call["lhs"];
  const int64_t n = column_count(call);
  const bool stacked = form_of(call) == Form::kTransposedLhs;
  call.declare("out", stacked ? Shape{group_count(call), lhs.dim(1), n} : Shape{lhs.dim(0), n},
               result_dtype(call));
}

void forward(Call& call) {
  Products(call, call["lhs"].dim(0))
      .multiply(call["out"], form_of(call), call["lhs"], call["rhs"], call["bias"]);
}

// Tensor cores take operands of one dtype. The CPU kernel widens each operand by itself.
Operand as_operand(Call& call, const Operand& gradient) {
  const DType dtype = call["lhs"].dtype;
  if constexpr (kWithCuda) {
    if (call.on_gpu() && gradient.dtype != dtype) {
      const Operand rounded = call.temporary(gradient.shape, dtype);
      round_gpu(rounded, call.contiguous(gradient).as<float>(), gradient.numel(), call.gpu());
      return rounded;
    }
  }
  return gradient;
}

void backward(Call& call) {
  const Operand &lhs = call["lhs"], &rhs = call["rhs"];
  const Operand dlhs = call.new_gradient("lhs", lhs.shape);
  const Operand drhs = call.new_gradient("rhs", rhs.shape);
  const Operand dbias = call.new_gradient("bias", {group_count(call), column_count(call)});
  const Operand& incoming = call.gradient_of("out");
  if (!incoming.data) {
    for (const Operand* gradient : {&dlhs, &drhs, &dbias}) call.zero(*gradient);
    return;
  }

  Products products(call, lhs.dim(0));
  products.sum_rows(dbias, incoming);
  if (!dlhs && !drhs) return;
  const Operand dout = as_operand(call, incoming);
  switch (form_of(call)) {
    case Form::kPlain:
      products.multiply(dlhs, Form::kTransposedRhs, dout, rhs);
      products.multiply(drhs, Form::kTransposedLhs, lhs, dout);
      break;
    case Form::kTransposedRhs:
      products.multiply(dlhs, Form::kPlain, dout, rhs);
      products.multiply(drhs, Form::kTransposedLhs, dout, lhs);
      break;
    case Form::kTransposedLhs:
      products.multiply(dlhs, Form::kTransposedRhs, rhs, dout);
      products.multiply(drhs, Form::kPlain, lhs, dout);
      break;
  }
}

}  // namespace

std::vector<Operator> family_operators() {
  return {{"batched_gemm",
           {{"lhs", kDifferentiable | kSaved | kMatrix, "rhs"},
            {"rhs", kDifferentiable | kSaved | kMatrix, "lhs"},
            {"batch_sizes", kSaved | kOrOption | kOrOnHost},
            {"bias", kDifferentiable | kParameter}},
           {{"out", kDifferentiable}},
           check,
           declare,
           forward,
           backward}};
}

}  // namespace paddle_ops
