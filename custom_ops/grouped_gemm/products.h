// Grouped products of tensors, on either place. Other families build on it too.
#pragma once

#include "common/call.h"
#include "grouped_gemm/args.h"

namespace paddle_ops {

// The kernels count rows, columns and groups in 32 bits.
constexpr int64_t kLongestAxis = int64_t{1} << 30;

// Of the call's "batch_sizes": a list, or a tensor that may leave rows over.
int64_t group_count(const Call& call);
void expect_batch_sizes(const Call& call, int64_t rows);

// Whether a stack of matrices lies in memory as the stack of their transposes.
inline bool is_transposed(const Operand& stack) {
  return stack.strides[2] != 1 && stack.strides[1] == 1 && stack.shape[2] > 1;
}

// A view where the last stride is 1, and otherwise a copy.
Matrices matrices_of(Call& call, const Operand& tensor);

// The products of one call, which share their groups.
class Products {
 public:
  // Without `sizes`, the call's "batch_sizes".
  Products(Call& call, int64_t rows, const Operand& sizes = {});
  Products(const Products&) = delete;

  const Groups& groups() const { return groups_; }

  // Each does nothing if `out` is absent.
  void multiply(const Operand& out, Form form, const Operand& lhs, const Operand& rhs,
                const Operand& bias = {});
  void sum_rows(const Operand& out, const Operand& values);

 private:
  Call& call_;
  Groups groups_;
  Shape sizes_read_;
};

}  // namespace paddle_ops
