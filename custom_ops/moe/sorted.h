// A call's choices, sorted by expert, and the moves of rows between the two orders.
#pragma once

#include "common/checks.h"
#include "common/run.h"
#include "grouped_gemm/products.h"
#include "moe/args.h"

namespace paddle_ops {

inline void expect_experts(const char* name, int64_t experts) {
  if (experts >= 1 && experts <= kMostExperts) return;
  fail<ValueError>(name, " must give 1 to ", kMostExperts, " experts, but gives ", experts);
}

// Of the call's x and ids.
inline void expect_tokens_and_ids(const Call& call) {
  const Operand &x = call["x"], &ids = call.required("ids");
  expect_float(x);
  expect_rank(x, 2, 2, "[T, H]");
  expect_index(ids);
  expect_rank(ids, 2, 2, "[T, k]");
  expect_shape(ids, {x.dim(0), ids.dim(1)}, "with a row for each token of x");
  if (ids.numel() <= kLongestAxis && x.dim(1) <= kLongestAxis) return;
  fail<ValueError>("T * k and H must be at most ", kLongestAxis, ", but x has shape ", x.shape,
                   " and ids ", ids.shape);
}

// The same for the weights and the limit of a call of experts.
inline void expect_routing(const Call& call) {
  expect_tokens_and_ids(call);
  expect_dtype_or_float32(call.required("weights"), call["x"]);
  expect_shape(call["weights"], call["ids"].shape, "like ids");
  if (!(call.number("limit", INFINITY) > 0)) {
    fail<ValueError>("limit must be positive, but is ", call.number("limit"));
  }
}

// A copy, unless the fast kernels can read the rows where they are.
inline Matrices aligned_rows(Call& call, const Operand& by_token) {
  const Matrices given = matrices_of(call, by_token);
  if (can_map(given)) return given;
  const Operand copy = call.temporary(by_token.shape, by_token.dtype);
  call.copy(copy, by_token);
  return matrices_of(call, copy);
}

// `rows` is [M, H], or [2, M, H] for two to be added.
inline Combine describe_combine(Call& call, const Operand& out, const Operand& rows,
                                const Operand& positions, const Operand& weights) {
  return {positions.dim(0),
          positions.dim(1),
          rows.dim(-1),
          rows.dim(-2),
          matrices_of(call, rows),
          call.contiguous(positions),
          call.contiguous(weights),
          out,
          rows.rank() == 3 ? 2 : 1};
}

inline void combine(Call& call, const Operand& out, const Operand& rows, const Operand& positions,
                    const Operand& weights = {}) {
  if (out.data) run(call, describe_combine(call, out, rows, positions, weights));
}

struct SortedChoices {
  Operand sizes, positions, tokens, row_weights;

  // Sorts the call's ids. With `weights`, it brings them into the order of the rows too.
  SortedChoices(Call& call, int64_t experts, const Operand& weights = {})
      : SortedChoices(call, call.temporary({experts}, DType::kInt32),
                      call.temporary(call["ids"].shape, DType::kInt32), weights) {}

  SortedChoices(Call& call, const Operand& sizes, const Operand& positions, const Operand& weights)
      : sizes(sizes), positions(positions), tokens(call.temporary({rows()}, DType::kInt32)) {
    if (weights) row_weights = call.temporary({rows()}, accumulator_of(call["x"].dtype));
    run(call, Sort{int(rows()), int(positions.dim(1)), int(sizes.dim(0)),
                   call.contiguous(call["ids"]), call.contiguous(weights), sizes.as<int>(),
                   positions.as<int>(), tokens.as<int>(), row_weights});
  }

  int64_t rows() const { return positions.numel(); }

  void gather(Call& call, const Operand& out, const Operand& from) const {
    if (out.data)
      run(call, Gather{rows(), from.dim(1), positions.dim(1), tokens.as<int>(), positions.as<int>(),
                       matrices_of(call, from), out});
  }

  // The same into a temporary.
  Operand gathered(Call& call, const Operand& from) const {
    const Operand out = call.temporary({rows(), from.dim(1)}, from.dtype);
    gather(call, out, from);
    return out;
  }
};

}  // namespace paddle_ops
