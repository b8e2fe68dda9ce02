// All the row norms are one formula, with some of its terms absent:
//
//   s = x_gate·x + residual      n = (s − mean)·rstd      y = gate·((weight + offset)·n + bias)
//
// The adaptive norms' scale and shift are a weight and a bias that differ between samples, as their
// gates do. The gated RMS norm has a gate for each row, whose activation multiplies y, or else x.
#pragma once

#include "common/maths.h"

namespace paddle_ops {

struct GateActivation {
  bool is_sigmoid = false;  // or SiLU
  bool before_norm = false;

  // Each takes z and its sigmoid.
  template <typename Real>
  PADDLE_OPS_INLINE Real value(Real z, Real s) const {
    return (is_sigmoid ? 1 : z) * s;
  }

  template <typename Real>
  PADDLE_OPS_INLINE Real slope(Real z, Real s) const {
    return (is_sigmoid ? 0 : s) + value(z, s) * (1 - s);
  }
};

// What forward keeps of a row. The mean is split into `pivot`, a value near it, and a remainder,
// so that a large mean costs no precision.
template <typename Real>
struct RowStatistics {
  Real pivot;
  Real rstd;
  Real remainder;  // (pivot − mean)·rstd

  // From the means of s − pivot and of its square. RMS norms pass zero for the first two.
  PADDLE_OPS_INLINE static RowStatistics from(Real pivot, Real first, Real second, Real epsilon) {
    const Real variance = second - first * first;
    const Real rstd = inverse_sqrt((variance < 0 ? 0 : variance) + epsilon);
    return {pivot, rstd, first == 0 ? 0 : -first * rstd};
  }

  template <typename Values>
  PADDLE_OPS_INLINE Values normalise(const Values& s) const {
    return (s - pivot) * rstd + remainder;
  }
};

// The means of s and s² give the variance if the mean is small beside the spread, as it nearly
// always is. Otherwise the subtraction cancels, and the row must be measured again about its mean.
PADDLE_OPS_INLINE bool variance_cancels(float mean, float mean_square) {
  return !(2 * mean * mean <= mean_square);
}

// With g the gradient of n, that of s is rstd·(g − mean(g) − n·mean(g·n)). RMS norms drop mean(g).
template <typename Real>
struct GradientMeans {
  Real of_g;
  Real of_g_times_n;

  template <typename Values>
  PADDLE_OPS_INLINE Values input_gradient(const Values& g, const Values& n, Real rstd) const {
    return (g - n * of_g_times_n - of_g) * rstd;
  }
};

}  // namespace paddle_ops
