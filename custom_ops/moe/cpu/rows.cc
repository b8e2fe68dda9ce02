// The sort on the CPU, and the moves of rows between the tokens' order and the experts'.

#include <numeric>
#include <utility>

#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "moe/args.h"

namespace paddle_ops {
namespace {

// The choice's row, or −1.
int64_t row_of(const Combine& step, int64_t choice) {
  const int64_t row = step.positions.index_at(choice);
  return row >= 0 && row < step.row_count ? row : -1;
}

template <typename Real>
void add_scaled(Real* sums, const Real* values, Real factor, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
}

template <typename Real>
void combine(const Combine& step) {
  const std::vector<Real> weights = widened<Real>(step.weights, step.tokens * step.k, 1);
  parallel_for(step.tokens, step.k * step.width, [&](int64_t begin, int64_t end) {
    Staging<Real> rows, results;
    for (int64_t token = begin; token < end; ++token) {
      Real* sums = results.target(step.out + token * step.width, step.width);
      std::fill_n(sums, step.width, 0);
      for (int64_t choice = token * step.k; choice < (token + 1) * step.k; ++choice) {
        const int64_t row = row_of(step, choice);
        for (int part = 0; row >= 0 && part < step.parts; ++part) {
          const Buffer from =
              step.rows + (part * step.rows.group_stride + row * step.rows.row_stride);
          add_scaled(sums, rows.read(from, step.width), weights[choice], step.width);
        }
      }
      results.commit(step.out + token * step.width, step.width);
    }
  });
}

template <typename Real>
void combine_backward(const CombineBackward& step) {
  const int64_t choices = step.tokens * step.k, width = step.width;
  const std::vector<Real> weights = widened<Real>(step.weights, choices);
  // The choices of each row as a linked list, since positions may repeat.
  std::vector<int> first(step.row_count, -1), next(choices);
  for (int choice = choices - 1; choice >= 0; --choice) {
    const int64_t row = row_of(step, choice);
    if (row >= 0) next[choice] = std::exchange(first[row], choice);
  }
  parallel_for(step.row_count, 3 * width, [&](int64_t begin, int64_t end) {
    Staging<Real> rows, incoming, results;
    for (int64_t row = begin; row < end; ++row) {
      Real* sums = results.target(step.drows + row * width, width);
      std::fill_n(sums, width, 0);
      for (int choice = first[row]; choice >= 0; choice = next[choice]) {
        const Real* dout = incoming.read(step.dout + choice / step.k * step.dout.row_stride, width);
        add_scaled(sums, dout, weights[choice], width);
        if (!step.dweights) continue;
        const Real* values = rows.read(step.rows + row * step.rows.row_stride, width);
        const double dot = sum_over<Real>(width, [&](int64_t i) { return values[i] * dout[i]; });
        narrow(step.dweights + choice, &dot, 1);
      }
      results.commit(step.drows + row * width, width);
    }
  });
}

}  // namespace

void run_cpu(const Sort& step) {
  const auto bucket = [&](int choice) {
    const int64_t id = step.ids.index_at(choice);
    return id >= 0 && id < step.experts ? id : step.experts;
  };
  std::vector<int> next(step.experts + 1);
  for (int choice = 0; choice < step.choices; ++choice) ++next[bucket(choice)];
  std::copy_n(next.begin(), step.experts, step.sizes);
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);

  const std::vector<double> weights =
      widened<double>(step.weights, step.weights ? step.choices : 0);
  std::vector<double> row_weights(weights.size());
  for (int choice = 0; choice < step.choices; ++choice) {
    const bool chosen = bucket(choice) < step.experts;
    const int row = next[bucket(choice)]++;
    step.positions[choice] = chosen ? row : -1;
    step.tokens[row] = chosen ? choice / step.k : -1;
    if (step.weights) row_weights[row] = weights[choice];
  }
  if (step.weights) narrow(step.row_weights, row_weights.data(), step.choices);
}

void run_cpu(const Gather& step) {
  const int64_t bytes = step.width * size_of(step.out.dtype);
  run_on_threads(step.rows, step.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      void* to = (step.out + row * step.width).data;
      const int token = step.tokens[row];
      token < 0 ? memset(to, 0, bytes)
                : memcpy(to, (step.from + token * step.from.row_stride).data, bytes);
    }
  });
}

void run_cpu(const Combine& step) {
  dispatch_real(step.rows.dtype, [&](auto tag) { combine<typename decltype(tag)::type>(step); });
}

void run_cpu(const CombineBackward& step) {
  dispatch_real(step.rows.dtype,
                [&](auto tag) { combine_backward<typename decltype(tag)::type>(step); });
}

}  // namespace paddle_ops
