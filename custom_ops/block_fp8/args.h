// The steps on e4m3fn codes that have a float32 scale for each block.
#pragma once

#include "block_fp8/formulas.h"
#include "common/gemm/problem.h"

namespace paddle_ops {

constexpr int kScaleBlock = 128;  // the side of the products' blocks

// [matrices, row blocks, column blocks], in any strides.
struct Scales {
  float* data;
  int64_t matrix_stride, row_stride, column_stride;

  PADDLE_OPS_INLINE float& at(int64_t matrix, int64_t row, int64_t column) const {
    return data[matrix * matrix_stride + row * row_stride + column * column_stride];
  }
};

// A stack of matrices, and its codes. Those that are written are contiguous.
struct Blocks {
  int64_t matrices, rows, columns;
  int64_t block_rows, block_columns;  // no more than the matrix has
  Matrices values, codes;
  Scales scales;

  PADDLE_OPS_INLINE int64_t blocks_down() const { return ceil_div(rows, block_rows); }
  PADDLE_OPS_INLINE int64_t blocks_across() const { return ceil_div(columns, block_columns); }

  PADDLE_OPS_INLINE static int64_t offset(const Matrices& of, int64_t matrix, int64_t row) {
    return matrix * of.group_stride + row * of.row_stride;
  }
};

struct Quantize : Blocks {
  bool power_of_two;
  // Only for the `segments` kernel. If given, row r goes to each of the rows positions[r, :copies]
  // that is not −1.
  const int* positions = nullptr;
  int copies = 1;
};

struct Dequantize : Blocks {};

// lhs has blocks of 1 × 128, and rhs, which is [G, N, K], of 128 × 128.
struct Fp8Gemm : GroupedGemm {
  Scales lhs_scales, rhs_scales;
};

// `call` lends Paddle's matmul.
class Call;
void fp8_gemm_cpu(const Fp8Gemm& gemm, Call& call);
void run_cpu(const Quantize& step);
void run_cpu(const Dequantize& step);

void fp8_gemm_general(const Fp8Gemm& gemm, const Gpu& gpu);
void fp8_gemm_wgmma(const Fp8Gemm& gemm, const Gpu& gpu);
void run_gpu(const Quantize& step, const Gpu& gpu);
void run_gpu(const Dequantize& step, const Gpu& gpu);

// On Hopper: the product by [gate; up], SwiGLU, and the quantisation of that, into gemm.out.
void fp8_gated_gemm(const Fp8Gemm& gemm, float limit, const Scales& out_scales, const Gpu& gpu);

}  // namespace paddle_ops
