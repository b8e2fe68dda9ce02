// From tensors to the steps of args.h.
#pragma once

#include "block_fp8/select.h"
#include "common/run.h"
#include "grouped_gemm/products.h"

namespace paddle_ops {

// A tensor with two axes or more, as [matrices, rows, columns].
inline Operand as_stack(Call& call, const Operand& tensor) {
  return call.reshaped(
      tensor, {product(tensor.dims(0, tensor.rank() - 2)), tensor.dim(-2), tensor.dim(-1)});
}

inline Scales scales_of(Call& call, const Operand& tensor) {
  const Operand stack = as_stack(call, tensor);
  return {stack.as<float>(), stack.stride(0), stack.stride(1), stack.stride(2)};
}

inline Blocks describe_blocks(Call& call, Operand values, Operand codes, Operand scales,
                              int64_t block_rows, int64_t block_columns) {
  const auto stack = [&](Operand& tensor) {  // with blocks of one row, all are one matrix
    tensor = block_rows > 1
                 ? as_stack(call, tensor)
                 : call.reshaped(tensor, {1, tensor.numel() / tensor.dim(-1), tensor.dim(-1)});
  };
  stack(values), stack(codes), stack(scales);
  return {values.dim(0),
          values.dim(1),
          values.dim(2),
          std::min(block_rows, values.dim(1)),
          std::min(block_columns, values.dim(2)),
          matrices_of(call, values),
          matrices_of(call, codes),
          scales_of(call, scales)};
}

// A matrix or a stack of them, and its scales.
struct Quantized {
  Operand codes, scales;

  // Temporaries for a product's lhs, with a row of scales for each of its rows.
  static Quantized rows(Call& call, int64_t rows, int64_t columns) {
    return {call.temporary({rows, columns}, DType::kUInt8),
            call.temporary({rows, ceil_div(columns, kScaleBlock)}, DType::kFloat32)};
  }

  Quantize of(Call& call, const Operand& values) const {
    return {describe_blocks(call, values, codes, scales, 1, kScaleBlock)};
  }
};

inline Fp8Gemm describe_gemm(Call& call, const Groups& groups, const Operand& out,
                             const Quantized& lhs, const Quantized& rhs) {
  return {{Form::kTransposedRhs,
           groups,
           lhs.codes.dim(1),
           rhs.codes.dim(1),
           matrices_of(call, lhs.codes),
           matrices_of(call, rhs.codes),
           {},
           out},
          scales_of(call, lhs.scales),
          scales_of(call, rhs.scales)};
}

inline void multiply(Call& call, const Groups& groups, const Operand& out, const Quantized& lhs,
                     const Quantized& rhs) {
  if (!out.data || !rhs.codes.data) return call.zero(out);
  const Fp8Gemm gemm = describe_gemm(call, groups, out, lhs, rhs);
  if (!call.on_gpu()) {
    fp8_gemm_cpu(gemm, call);
  } else if (takes_fast_kernel(kFp8GemmKernels, can_take_wgmma(gemm, call.gpu()))) {
    if constexpr (kWithSm90a) fp8_gemm_wgmma(gemm, call.gpu());
  } else if constexpr (kWithCuda) {
    fp8_gemm_general(gemm, call.gpu());
  }
}

}  // namespace paddle_ops
