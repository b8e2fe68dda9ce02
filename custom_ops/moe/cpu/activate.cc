// The experts' activation on the CPU. Threads share out the rows.

#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "moe/args.h"

namespace paddle_ops {
namespace {

template <typename Real>
void activate(const Activate& step) {
  parallel_for(step.rows, 3 * step.width, [&](int64_t begin, int64_t end) {
    const int64_t width = step.width;
    const Real limit = step.limit;
    Staging<Real> gates, ups, results;
    for (int64_t row = begin; row < end; ++row) {
      const Real* gate = gates.read(step.inner.gate + row * step.inner.stride, width);
      const Real* up = ups.read(step.inner.up + row * step.inner.stride, width);
      Real* out = results.target(step.activated + row * width, width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] = SwiGlu<Real>(gate[i], up[i], limit).value;
      results.commit(step.activated + row * width, width);
    }
  });
}

template <typename Real>
void activate_backward(const ActivateBackward& step) {
  parallel_for(step.rows, 6 * step.width, [&](int64_t begin, int64_t end) {
    const int64_t width = step.width;
    const Real limit = step.limit;
    Staging<Real> gates, ups, incoming, dgates, dups, results;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t at = row * step.inner.stride;
      const Real *gate = gates.read(step.inner.gate + at, width),
                 *up = ups.read(step.inner.up + at, width);
      const Real* d = incoming.read(step.dactivated + row * width, width);
      const Real weight = step.row_weights.as<Real>()[row];
      Real *dgate = dgates.target(step.dinner.gate + at, width),
           *dup = dups.target(step.dinner.up + at, width);
      Real* out = results.target(step.activated + row * width, width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const SwiGlu<Real> glu(gate[i], up[i], limit);
        dgate[i] = weight * d[i] * glu.gate_slope;
        dup[i] = weight * d[i] * glu.up_slope;
        out[i] = glu.value;
      }
      step.dots.as<Real>()[row] = sum_over<Real>(width, [&](int64_t i) { return out[i] * d[i]; });
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] *= weight;
      dgates.commit(step.dinner.gate + at, width);
      dups.commit(step.dinner.up + at, width);
      results.commit(step.activated + row * width, width);
    }
  });
}

}  // namespace

void run_cpu(const Activate& step) {
  dispatch_real(step.activated.dtype,
                [&](auto tag) { activate<typename decltype(tag)::type>(step); });
}

void run_cpu(const ActivateBackward& step) {
  dispatch_real(step.activated.dtype,
                [&](auto tag) { activate_backward<typename decltype(tag)::type>(step); });
}

// On the CPU a row's dot product has one part.
void run_cpu(const SumDots& step) {
  const std::vector<double> dots = widened<double>(step.dots, step.choices);
  std::vector<double> dweights(step.choices);
  for (int64_t choice = 0; choice < step.choices; ++choice) {
    if (step.positions[choice] >= 0) dweights[choice] = dots[step.positions[choice]];
  }
  narrow(step.dweights, dweights.data(), step.choices);
}

}  // namespace paddle_ops
