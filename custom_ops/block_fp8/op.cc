// The operators on block-scaled fp8: to it and from it, the grouped product, and the experts.

#include "block_fp8/select.h"
#include "block_fp8/steps.h"
#include "common/fp8_arguments.h"
#include "moe/sorted.h"

namespace paddle_ops {
namespace {

constexpr int64_t kWholeAxis = INT64_MAX;  // what None in a block stands for

// Sizes may be unknown while a graph is traced.
Shape scales_shape(Shape shape, int64_t block_rows, int64_t block_columns) {
  const auto count = [](int64_t& size, int64_t block) {
    size = size > 0 ? (size - 1) / block + 1 : size;
  };
  count(shape[shape.size() - 2], block_rows), count(shape.back(), block_columns);
  return shape;
}

void expect_quantized(const Call& call, const char* name, const char* scales_name,
                      int64_t block_rows, int64_t block_columns = kScaleBlock) {
  const Operand &codes = call.required(name), &scales = call.required(scales_name);
  if (codes.dtype != DType::kFloat8E4M3 && codes.dtype != DType::kUInt8) {
    fail<TypeError>(name, " must be float8_e4m3fn, or uint8 that holds it, but is ", codes.dtype);
  }
  expect_dtype(scales, DType::kFloat32, "as scales are");
  expect_shape(scales, scales_shape(codes.shape, block_rows, block_columns), "one for each block");
}

DType float_dtype(const Call& call, const char* option) {
  constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
  return kDTypes[call.choice(option, {"float16", "bfloat16", "float32"})];
}

int64_t block_side(const Call& call, const char* option) {
  if (!call.has(option)) return kWholeAxis;
  expect_at_least(call, option, 1);
  return call.integer(option);
}

int64_t block_rows(const Call& call) { return block_side(call, "block[0]"); }
int64_t block_columns(const Call& call) { return block_side(call, "block[1]"); }

void check_quantize(const Call& call) {
  expect_float(call["x"]);
  expect_rank(call["x"], 2, INT32_MAX, "[..., M, K]");
  block_rows(call), block_columns(call), call.flag("power_of_two");
}

void declare_quantize(Call& call) {
  const Shape& shape = call["x"].shape;
  call.declare("codes", shape, fp8_dtype(call, Fp8Format::kE4M3));
  call.declare("scales", scales_shape(shape, block_rows(call), block_columns(call)),
               DType::kFloat32);
}

Blocks blocks_of(Call& call) {
  return describe_blocks(call, call["x"], call["codes"], call["scales"], block_rows(call),
                         block_columns(call));
}

void quantize(Call& call) {
  if (call["x"].data) run(call, Quantize{blocks_of(call), call.flag("power_of_two")});
}

void check_dequantize(const Call& call) {
  expect_rank(call["codes"], 2, INT32_MAX, "[..., M, K]");
  expect_quantized(call, "codes", "scales", block_rows(call), block_columns(call));
  float_dtype(call, "dtype");
}

void declare_dequantize(Call& call) {
  call.declare("x", call["codes"].shape, float_dtype(call, "dtype"));
}

void dequantize(Call& call) {
  if (call["x"].data) run(call, Dequantize{blocks_of(call)});
}

void check_gemm(const Call& call) {
  const Operand &lhs = call["lhs"], &rhs = call.required("rhs");
  expect_rank(lhs, 2, 2, "[M, K]");
  expect_rank(rhs, 3, 3, "[G, N, K]");
  expect_batch_sizes(call, lhs.dim(0));
  expect_shape(rhs, {group_count(call), rhs.dim(1), lhs.dim(1)},
               "to match the length of batch_sizes and the last axis of lhs");
  expect_quantized(call, "lhs", "lhs_scales", 1);
  expect_quantized(call, "rhs", "rhs_scales", kScaleBlock);
  float_dtype(call, "out_dtype");
  if (std::max({rhs.dim(0), lhs.dim(0), lhs.dim(1), rhs.dim(1)}) > kLongestAxis) {
    fail<ValueError>("G, M, K and N must be at most ", kLongestAxis, ", but are ",
                     Shape{rhs.dim(0), lhs.dim(0), lhs.dim(1), rhs.dim(1)});
  }
}

void declare_gemm(Call& call) {
  call.declare("out", {call["lhs"].dim(0), call["rhs"].dim(1)}, float_dtype(call, "out_dtype"));
}

void gemm(Call& call) {
  const Products products(call, call["lhs"].dim(0));
  multiply(call, products.groups(), call["out"], {call["lhs"], call["lhs_scales"]},
           {call["rhs"], call["rhs_scales"]});
}

void check_experts(const Call& call) {
  expect_routing(call);
  const Operand &down = call.required("down"), &gate_up = call.required("gate_up");
  expect_rank(down, 3, 3, "[E, H, I]");
  const int64_t experts = down.dim(0), hidden = call["x"].dim(1), width = down.dim(2);
  expect_experts("down", experts);
  expect_shape(down, {experts, hidden, width}, "[E, H, I] with the last axis of x");
  expect_shape(gate_up, {experts, 2 * width, hidden}, "[E, 2I, H] to match down");
  expect_quantized(call, "gate_up", "gate_up_scales", kScaleBlock);
  expect_quantized(call, "down", "down_scales", kScaleBlock);
  if (2 * width > kLongestAxis) {
    fail<ValueError>("2I must be at most ", kLongestAxis, ", but down has shape ", down.shape);
  }
}

void declare_experts(Call& call) { call.declare("y", call["x"].shape, call["x"].dtype); }

// Sets `activated` to the quantised SwiGLU of each row.
void project_up(Call& call, const SortedChoices& sorted, const Groups& groups,
                const Quantized& activated) {
  const Operand& x = call["x"];
  const int64_t rows = sorted.rows(), width = activated.codes.dim(1);
  const Quantized gate_up{call.as_rows(call["gate_up"], call["gate_up"].shape),
                          call["gate_up_scales"]};
  const Quantized inputs = Quantized::rows(call, rows, x.dim(1));
  const double limit = call.number("limit", INFINITY);
  const bool fuses =
      call.on_gpu() &&
      takes_fast_kernel(kFp8ExpertsKernels, can_fuse_experts(matrices_of(call, gate_up.codes),
                                                             x.dim(1), width, call.gpu()));
  if (!fuses) {
    run(call, inputs.of(call, sorted.gathered(call, x)));
    const Operand inner = call.temporary({rows, 2 * width}, DType::kFloat32);
    const Operand values = call.temporary({rows, width}, DType::kFloat32);
    multiply(call, groups, inner, inputs, gate_up);
    run(call, Activate{rows, width, limit, {inner, inner + width, 2 * width}, values});
    run(call, activated.of(call, values));
    call.release(inner), call.release(values);
  } else if constexpr (kWithSm90a) {
    Quantize scatter = inputs.of(call, x);
    scatter.values = aligned_rows(call, x);
    scatter.positions = sorted.positions.as<int>(), scatter.copies = sorted.positions.dim(1);
    run(call, scatter);
    fp8_gated_gemm(describe_gemm(call, groups, activated.codes, inputs, gate_up), limit,
                   scales_of(call, activated.scales), call.gpu());
  }
  call.release(inputs.codes);
}

void experts(Call& call) {
  const Operand &y = call["y"], &down = call["down"];
  if (!call["ids"].data || !down.data) return call.zero(y);
  const SortedChoices sorted(call, down.dim(0));
  const Products products(call, sorted.rows(), sorted.sizes);
  const Quantized activated = Quantized::rows(call, sorted.rows(), down.dim(2));
  project_up(call, sorted, products.groups(), activated);
  const Operand outputs = call.temporary({sorted.rows(), y.dim(1)}, y.dtype);
  multiply(call, products.groups(), outputs, activated, {down, call["down_scales"]});
  combine(call, y, outputs, sorted.positions, call["weights"]);
}

}  // namespace

std::vector<Operator> family_operators() {
  return {
      {"quantize_fp8",
       {{"x"}},
       {{"codes"}, {"scales"}},
       check_quantize,
       declare_quantize,
       quantize},
      {"dequantize_fp8",
       {{"codes"}, {"scales"}},
       {{"x"}},
       check_dequantize,
       declare_dequantize,
       dequantize},
      {"fp8_batched_gemm",
       {{"lhs"}, {"lhs_scales"}, {"rhs"}, {"rhs_scales"}, {"batch_sizes", kOrOption | kOrOnHost}},
       {{"out"}},
       check_gemm,
       declare_gemm,
       gemm},
      {"fp8_moe_experts",
       {{"x", kActivation},
        {"gate_up"},
        {"gate_up_scales"},
        {"down"},
        {"down_scales"},
        {"ids"},
        {"weights", kAccumulator}},
       {{"y"}},
       check_experts,
       declare_experts,
       experts},
  };
}

}  // namespace paddle_ops
