#include "grouped_gemm/products.h"

#include "common/checks.h"

namespace paddle_ops {
namespace {

void expect_sizes(const Shape& sizes, int64_t rows, bool may_leave_rows) {
  double total = 0;  // cannot wrap round
  for (size_t group = 0; group < sizes.size(); ++group) {
    if (sizes[group] < 0) {
      fail<ValueError>("batch_sizes must not be negative, but batch_sizes[", group, "] is ",
                       sizes[group]);
    }
    total += sizes[group];
  }
  if (total == rows || (may_leave_rows && total < rows)) return;
  fail<ValueError>("batch_sizes must sum to ", may_leave_rows ? "at most " : "", rows,
                   ", the rows of lhs, but sum to ",
                   total < 0x1p53 ? to_text(static_cast<int64_t>(total)) : to_text(total));
}

}  // namespace

int64_t group_count(const Call& call) {
  const Operand& tensor = call["batch_sizes"];
  return tensor ? tensor.dim(0) : call.integers("batch_sizes").size();
}

void expect_batch_sizes(const Call& call, int64_t rows) {
  const Operand& sizes = call["batch_sizes"];
  expect_index(sizes);
  expect_rank(sizes, 1, 1, "[G]");
  if (!sizes) expect_sizes(call.integers("batch_sizes"), rows, false);
}

// An axis of one element may have any stride: it gets that of a contiguous tensor.
Matrices matrices_of(Call& call, const Operand& tensor) {
  const Operand rows = tensor.strides.back() == 1 ? tensor : call.contiguous(tensor);
  Matrices result{rows, rows.dim(-2) > 1 ? rows.stride(-2) : rows.dim(-1)};
  if (rows.rank() == 3) {
    result.group_stride = rows.dim(0) > 1 ? rows.stride(0) : rows.dim(1) * result.row_stride;
  }
  return result;
}

Products::Products(Call& call, int64_t rows, const Operand& sizes)
    : call_(call), groups_{sizes ? sizes.dim(0) : group_count(call), rows} {
  const Operand& tensor = sizes ? sizes : call["batch_sizes"];
  if (!tensor) {
    groups_.host_sizes = call.integers("batch_sizes").data();
  } else if (tensor.on_gpu) {
    groups_.device_sizes = call.contiguous(tensor);
  } else {
    for (int64_t group = 0; group < groups_.count; ++group) {
      sizes_read_.push_back(tensor.index_at(group * tensor.strides[0]));
    }
    expect_sizes(sizes_read_, rows, true);
    groups_.host_sizes = sizes_read_.data();
  }
}

void Products::multiply(const Operand& out, Form form, const Operand& lhs, const Operand& rhs,
                        const Operand& bias) {
  if (!out.data) return;
  if (groups_.count == 0 || groups_.rows == 0) return call_.zero(out);
  if (form != Form::kTransposedLhs && is_transposed(rhs)) {
    const Form other = form == Form::kPlain ? Form::kTransposedRhs : Form::kPlain;
    return multiply(out, other, lhs, rhs.transposed(1, 2), bias);
  }
  const GroupedGemm gemm{form,
                         groups_,
                         lhs.dim(1),
                         out.dim(-1),
                         matrices_of(call_, lhs),
                         matrices_of(call_, rhs),
                         call_.contiguous(bias),
                         out};
  if (!call_.on_gpu()) {
    grouped_gemm_cpu(gemm, call_);
  } else if constexpr (kWithCuda) {
    grouped_gemm_gpu(gemm, call_.gpu());
  }
}

void Products::sum_rows(const Operand& out, const Operand& values) {
  if (!out.data) return;
  if (groups_.rows == 0) return call_.zero(out);
  const GroupSum sum{groups_, values.dim(1), matrices_of(call_, values), out};
  if (!call_.on_gpu()) {
    group_sum_cpu(sum);
  } else if constexpr (kWithCuda) {
    group_sum_gpu(sum, call_.gpu());
  }
}

}  // namespace paddle_ops
