// Which GPU kernels the experts take. The router, the sort and the moves of rows have one each.
#pragma once

#include "common/kernel_choice.h"
#include "moe/args.h"

namespace paddle_ops {

// `general` gathers rows, multiplies them as batched_gemm does, and activates them, in turn.
enum class ExpertsKernel { kGeneral, kFused, kFewTokens };
constexpr KernelNames<3> kExpertsForwardKernels{"moe_forward", {"general", "fused", "few_tokens"}};
constexpr KernelNames<3> kExpertsBackwardKernels{"moe_backward", {"general", "fused", nullptr}};

struct ExpertsProblem : ExpertWeights {
  int64_t tokens, k;
  bool records;
};

constexpr int kMostFewChoices = 64;

inline bool can_run(ExpertsKernel kernel, const ExpertsProblem& problem, const Device& device) {
  if (kernel == ExpertsKernel::kGeneral) return true;
  for (const Matrices& weight : {problem.gate, problem.up, problem.down}) {
    if (!can_map(weight) || weight.group_stride <= 0) return false;
  }
  if (!is_half(problem.gate.dtype) || problem.hidden % 8 != 0 || problem.width % 8 != 0)
    return false;
  if (kernel == ExpertsKernel::kFused) return device.hopper;
  return !problem.records && problem.tokens * problem.k <= kMostFewChoices;
}

// few_tokens saves about 12 µs of launches, but reads an expert again for each token that shares
// it.
inline bool prefers_few_tokens(const ExpertsProblem& problem, const Device& device) {
  const double choices = problem.tokens * problem.k;
  const double shared = choices * (choices - problem.k) / (2 * problem.experts);
  return shared * 6 * problem.hidden * problem.width <= 12 * device.peak_bytes_per_microsecond;
}

inline ExpertsKernel select(const ExpertsProblem& problem, const Device& device) {
  const auto runs = [&](ExpertsKernel kernel) { return can_run(kernel, problem, device); };
  if (runs(ExpertsKernel::kFewTokens) && prefers_few_tokens(problem, device))
    return ExpertsKernel::kFewTokens;
  return runs(ExpertsKernel::kFused) ? ExpertsKernel::kFused : ExpertsKernel::kGeneral;
}

}  // namespace paddle_ops
