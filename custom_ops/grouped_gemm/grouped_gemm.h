// Matrix products over consecutive groups of rows.
#pragma once

#include "common/gpu.h"

namespace paddle_ops {

class Call;

enum class Form {
  kPlain,          // [M, K] · [G, K, N] → [M, N]
  kTransposedRhs,  // [M, K] · [G, N, K]ᵀ → [M, N]
  kTransposedLhs,  // [M, K]ᵀ · [M, N] → [G, K, N]
};

// How the M rows are divided. Rows past the last group belong to none.
struct Groups {
  int64_t count = 0;
  int64_t rows = 0;
  // One of the two. Sizes on the host have been checked; those on the device may hold anything.
  const int64_t* host_sizes = nullptr;
  Buffer device_sizes;
};

// One matrix, or one for each group. Elements of a row are adjacent.
struct Matrices : Buffer {
  int64_t row_stride = 0;
  int64_t group_stride = 0;
};

// No size is zero, except that K may be in the first two forms.
struct GroupedGemm {
  Form form = Form::kPlain;
  Groups groups;
  int64_t k = 0;
  int64_t n = 0;
  Matrices lhs, rhs;
  Buffer bias;  // [G, N], contiguous; may be absent
  Buffer out;   // contiguous
  // With a transposed lhs, on the GPU: if not zero, groups are cut into pieces of so many rows and
  // a shorter one, and out has a matrix for each piece.
  int64_t piece_rows = 0;
};

// out[g] = the sum of group g's rows: the gradient of a bias.
struct GroupSum {
  Groups groups;
  int64_t columns = 0;
  Matrices values;
  Buffer out;
};

// `call` lends Paddle's matmul.
void grouped_gemm_cpu(const GroupedGemm& gemm, Call& call);
void group_sum_cpu(const GroupSum& sum);

void grouped_gemm_gpu(const GroupedGemm& gemm, const Gpu& gpu);
void group_sum_gpu(const GroupSum& sum, const Gpu& gpu);
// Rounds an incoming float32 gradient to the operands' dtype.
void round_gpu(Buffer to, const float* from, int64_t count, const Gpu& gpu);

}  // namespace paddle_ops
