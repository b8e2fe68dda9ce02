// The router's scores and the experts' activation, with their gradients.
#pragma once

#include <type_traits>

#include "common/maths.h"

namespace paddle_ops {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// Turns one token's logits into scores. It uses the exact exp, since scores are compared.
template <typename Real>
struct Scorer {
  Scoring scoring;
  Real largest = 0, total = 1;  // of a softmax: the largest logit, and Σ exp(logit − largest)

  PADDLE_OPS_INLINE Real operator()(Real logit) const {
    if (scoring == Scoring::kSoftmax) return std::exp(logit - largest) / total;
    if (scoring == Scoring::kSigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt((logit > 0 ? logit : 0) + std::log1p(std::exp(-std::fabs(logit))));
  }

  // A score's derivative by its own logit. A softmax's leaves out the change of the total.
  PADDLE_OPS_INLINE Real slope(Real logit) const {
    const Real score = (*this)(logit);
    if (scoring == Scoring::kSoftmax) return score;
    if (scoring == Scoring::kSigmoid) return score / (1 + std::exp(logit));
    return score == 0 ? 0 : 1 / ((1 + std::exp(-logit)) * 2 * score);
  }
};

// From a token's chosen scores to its weights.
template <typename Real>
struct Weighting {
  bool renormalize;
  Real scale;

  PADDLE_OPS_INLINE Real divisor(Real sum) const { return renormalize ? sum + Real(1e-20) : 1; }
  PADDLE_OPS_INLINE Real weight(Real score, Real sum) const { return score / divisor(sum) * scale; }

  // Where the weights are a softmax of the chosen logits. `dot` is Σ dweight · weight.
  PADDLE_OPS_INLINE Real logit_gradient(Real weight, Real dweight, Real dot) const {
    return scale == 0 ? 0 : weight * (dweight - dot / scale);
  }

  // `dot` is Σ dweight · score.
  PADDLE_OPS_INLINE Real score_gradient(Real dweight, Real dot, Real sum) const {
    return (renormalize ? dweight - dot / divisor(sum) : dweight) / divisor(sum) * scale;
  }
};

template <typename Real>
using Rank = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// An integer that is ordered as the values are. NaN is highest, as in topk, so that it is not
// hidden. No value has rank 0, which marks what cannot be chosen.
template <typename Real>
PADDLE_OPS_INLINE Rank<Real> rank_of(Real value) {
  constexpr Rank<Real> kSign = Rank<Real>{1} << (8 * sizeof(Real) - 1);
  const auto bits = bit_cast<Rank<Real>>(value == 0 ? Real(0) : value);
  return value != value ? ~Rank<Real>{0} : bits & kSign ? ~bits : bits | kSign;
}

template <typename Real>
PADDLE_OPS_INLINE Real value_of(Rank<Real> rank) {
  constexpr Rank<Real> kSign = Rank<Real>{1} << (8 * sizeof(Real) - 1);
  return bit_cast<Real>(rank & kSign ? rank ^ kSign : ~rank);
}

// A group of experts counts as the sum of its two best.
template <typename Real>
PADDLE_OPS_INLINE Rank<Real> rank_of_group(const Rank<Real>* ranks, int size) {
  Rank<Real> best = 0, second = 0;
  for (int i = 0; i < size; ++i) {
    const Rank<Real> lower = ranks[i] < best ? ranks[i] : best;
    best = ranks[i] < best ? best : ranks[i];
    second = lower < second ? second : lower;
  }
  return size == 1 ? best : rank_of(value_of<Real>(best) + value_of<Real>(second));
}

// SiLU(gate) · up, with gate capped at the limit and up clamped to ± it. NaN passes through.
template <typename Real>
struct SwiGlu {
  Real value, gate_slope, up_slope;

  PADDLE_OPS_INLINE SwiGlu(Real gate, Real up, Real limit) {
    const bool capped = gate > limit, clamped = std::fabs(up) > limit;
    const Real g = capped ? limit : gate, u = clamped ? std::copysign(limit, up) : up;
    const Real s = sigmoid(g), activated = g * s;
    value = activated * u;
    gate_slope = capped ? 0 : (s + activated * (1 - s)) * u;
    up_slope = clamped ? 0 : activated;
  }
};

}  // namespace paddle_ops
