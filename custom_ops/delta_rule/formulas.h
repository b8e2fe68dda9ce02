// The gated delta rule. For each value head, with a state S of [K, V]:
//
//   S ← exp(g)·S      r = v − Sᵀk      S ← S + k ⊗ β·r      o = Sᵀq
//
// where q has been multiplied by `scale`, and q and k by their inverse norms if that is asked for.
//
// Token by token, backward needs no state of each token. With D the gradient of S, going back:
//
//   D ← D + q ⊗ do      w = Dᵀk      D ← exp(g)·(D − k ⊗ β·w)      dv = β·w      dβ = w·r
//
// The columns of S and D are independent in those two walks. Once r and w are known, so are the
// rows, and two more walks give dq = S·do and dk = β·(D·r − S·w). Last, dg = ⟨D, S⟩, which each
// column carries back, and measures anew every few tokens so that rounding cannot add up:
//
//   dg[t] = dg[t + 1] + do·Sᵀ(q − β·(k·q)·k) − β·v·Dᵀk      S and D before this token's terms
//
// That is o·do − dv·v without the two large terms that cancel, so it stays exact as decay grows.
#pragma once

#include "common/maths.h"

namespace paddle_ops {

template <typename Real>
PADDLE_OPS_INLINE Real inverse_norm(Real sum_of_squares, bool normalize) {
  return normalize ? inverse_sqrt(sum_of_squares + Real(1e-6)) : 1;
}

// The gradient of x, where `direct` is what it would be if the norm were a constant, and `dot` is
// x · direct.
template <typename Real>
PADDLE_OPS_INLINE Real through_norm(Real direct, Real x, Real dot, Real inverse, bool normalize) {
  return normalize ? direct - x * (dot * inverse * inverse) : direct;
}

}  // namespace paddle_ops
