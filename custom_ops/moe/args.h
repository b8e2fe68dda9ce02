// The steps of a mixture of experts. A choice is one of a token's k experts, numbered t · k + j.
// Sorted by expert, each choice has a row. Buffers are contiguous.
#pragma once

#include "common/gemm/problem.h"
#include "moe/formulas.h"

namespace paddle_ops {

constexpr int kMostExperts = 4096;  // a warp keeps a word for each in shared memory

struct Router {
  int64_t tokens;
  int experts, k;
  Scoring scoring;
  bool renormalize;
  double scale;
  Buffer logits;
  int* ids;
  // The weights are a softmax of the chosen logits alone: no other expert needs a score, and
  // backward needs only the weights.
  bool is_plain;
  Buffer weights;
};

struct Route : Router {
  Buffer bias;  // may be absent
  int groups, top_groups;
  bool masks_with_zero;  // the other groups' experts compete with that value, instead of not at all
};

struct RouteBackward : Router {
  Buffer dweights, dlogits;
};

// A stable counting sort. Choices of no expert take the last rows.
struct Sort {
  int choices, k, experts;
  Buffer ids;
  Buffer weights;  // may be absent, and row_weights with it
  int* sizes;      // of each expert
  int* positions;  // each choice's row, or −1
  int* tokens;     // each row's token, or −1
  Buffer row_weights;
};

// out[row] = from[tokens[row]], or zero.
struct Gather {
  int64_t rows, width, k;
  const int *tokens, *positions;
  Matrices from;
  Buffer out;
};

// out[t] = Σ_j weights[t, j] · rows[positions[t, j]], over the positions that lie in rows.
struct Combine {
  int64_t tokens, k, width, row_count;
  Matrices rows;
  Buffer positions;
  Buffer weights;  // ones if absent
  Buffer out;      // in the dtype of rows
  // With two, a second matrix of rows is added, which lies rows.group_stride further on.
  int parts = 1;
};

// Either gradient may be absent.
struct CombineBackward : Combine {
  Matrices dout;
  Buffer drows, dweights;
};

// The two inputs of the activation, or their gradients.
struct GatedRows {
  Buffer gate, up;
  int64_t stride;
};

// activated = SwiGLU(inner).
struct Activate {
  int64_t rows, width;
  double limit;
  GatedRows inner;  // the fused kernel writes it, unless it is absent
  Buffer activated;
};

// With d = dy · downᵀ and a row's weight w: dinner = w · d · SwiGLU′, and activated = w · SwiGLU.
// The gradient of w is d · SwiGLU, so the experts' outputs need not be kept.
struct ActivateBackward : Activate {
  Buffer row_weights;
  Buffer dactivated;  // d; the fused kernel computes it
  GatedRows dinner;
  Buffer dots;  // [rows, parts], whose rows sum to the gradient of w
  int parts;
};

// dweights[choice] = Σ dots[positions[choice]], or zero.
struct SumDots {
  int64_t choices;
  const int* positions;
  Buffer dots;
  int parts;
  Buffer dweights;
};

void run_cpu(const Route& step);
void run_cpu(const RouteBackward& step);
void run_cpu(const Sort& step);
void run_cpu(const Gather& step);
void run_cpu(const Combine& step);
void run_cpu(const CombineBackward& step);
void run_cpu(const Activate& step);
void run_cpu(const ActivateBackward& step);
void run_cpu(const SumDots& step);

void run_gpu(const Route& step, const Gpu& gpu);
void run_gpu(const RouteBackward& step, const Gpu& gpu);
void run_gpu(const Sort& step, const Gpu& gpu);
void run_gpu(const Gather& step, const Gpu& gpu);
void run_gpu(const Combine& step, const Gpu& gpu);
void run_gpu(const CombineBackward& step, const Gpu& gpu);
void run_gpu(const Activate& step, const Gpu& gpu);
void run_gpu(const ActivateBackward& step, const Gpu& gpu);
void run_gpu(const SumDots& step, const Gpu& gpu);

// The experts' weights as they lie in memory. A transposed one has its input axis last.
struct ExpertWeights {
  int experts, hidden, width;
  Matrices gate, up, down;
  bool first_is_transposed, down_is_transposed;
};

// All of forward, with no sort.
struct FewTokens : ExpertWeights {
  int tokens, k;
  float limit;
  Matrices x;
  Buffer ids, weights, y;
};

void run_gpu(const FewTokens& step, const Gpu& gpu);

// Hopper's fused products.

constexpr int kColumnsInDot = 128;

// gemm.rhs is the gate's weight. With `tokens`, gemm.lhs has a row for each token, and is gathered.
void project_up_fused(const GroupedGemm& gemm, const Matrices& up, const int* tokens,
                      const Activate& activate, const Gpu& gpu);
void project_down_backward_fused(const GroupedGemm& gemm, const int* tokens,
                                 const ActivateBackward& activate, const Gpu& gpu);
// Gathers gemm.rhs. If `transposed`, the result is [G, N, K].
void weight_gradient_fused(const GroupedGemm& gemm, const int* tokens, bool transposed,
                           const Gpu& gpu);

}  // namespace paddle_ops
