// The router on the CPU. Threads share out the tokens.

#include <numeric>

#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "moe/args.h"

namespace paddle_ops {
namespace {

constexpr int kCostOfScore = 16;  // in elements of a memory-bound kernel

template <typename Real>
Scorer<Real> scorer_for(const Router& router, const Real* logits) {
  if (router.scoring != Scoring::kSoftmax) return {router.scoring};
  const Real largest = *std::max_element(logits, logits + router.experts);
  if (router.is_plain) return {router.scoring, largest};
  const auto term = [&](int64_t i) { return std::exp(logits[i] - largest); };
  return {router.scoring, largest, Real(sum_over<Real>(router.experts, term))};
}

// Fills `order` with the positions of the ranks, the `count` best first.
template <typename Integer>
void sort_best(std::vector<int>& order, const std::vector<Integer>& ranks, int count) {
  order.resize(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int a, int b) {
    return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b;
  });
}

template <typename Real>
void route(const Route& step, int64_t begin, int64_t end) {
  const std::vector<Real> bias = widened<Real>(step.bias, step.experts);
  const Weighting<Real> weighting{step.renormalize, Real(step.scale)};
  const int group_size = step.experts / step.groups;
  std::vector<Rank<Real>> ranks(step.experts), group_ranks(step.groups);
  std::vector<int> order;
  Staging<Real> staging;
  for (int64_t token = begin; token < end; ++token) {
    const Real* logits = staging.read(step.logits + token * step.experts, step.experts);
    const Scorer<Real> score = scorer_for(step, logits);
    for (int e = 0; e < step.experts; ++e)
      ranks[e] = rank_of(step.is_plain ? logits[e] : score(logits[e]) + bias[e]);
    if (step.top_groups < step.groups) {
      for (int g = 0; g < step.groups; ++g) {
        group_ranks[g] = rank_of_group<Real>(&ranks[g * group_size], group_size);
      }
      sort_best(order, group_ranks, step.top_groups);
      for (int i = step.top_groups; i < step.groups; ++i) {
        std::fill_n(&ranks[order[i] * group_size], group_size,
                    step.masks_with_zero ? rank_of<Real>(0) : 0);
      }
    }
    sort_best(order, ranks, step.k);
    std::copy_n(order.begin(), step.k, step.ids + token * step.k);
    Real *weights = step.weights.as<Real>() + token * step.k, sum = 0;
    for (int j = 0; j < step.k; ++j) sum += weights[j] = score(logits[order[j]]);
    for (int j = 0; j < step.k; ++j) weights[j] = weighting.weight(weights[j], sum);
  }
}

template <typename Real>
void plain_backward(const RouteBackward& step, int64_t begin, int64_t end) {
  const Weighting<Real> weighting{true, Real(step.scale)};
  for (int64_t token = begin; token < end; ++token) {
    const Real *weights = step.weights.as<Real>() + token * step.k,
               *dweights = step.dweights.as<Real>() + token * step.k;
    const Real dot = sum_over<Real>(step.k, [&](int j) { return weights[j] * dweights[j]; });
    const Buffer dlogits = step.dlogits + token * step.experts;
    memset(dlogits.data, 0, step.experts * size_of(dlogits.dtype));
    for (int j = 0; j < step.k; ++j) {
      const Real gradient = weighting.logit_gradient(weights[j], dweights[j], dot);
      narrow(dlogits + step.ids[token * step.k + j], &gradient, 1);
    }
  }
}

template <typename Real>
void route_backward(const RouteBackward& step, int64_t begin, int64_t end) {
  const Weighting<Real> weighting{step.renormalize, Real(step.scale)};
  Staging<Real> staging, results;
  for (int64_t token = begin; token < end; ++token) {
    const Real* logits = staging.read(step.logits + token * step.experts, step.experts);
    const Real* dweights = step.dweights.as<Real>() + token * step.k;
    const int* ids = step.ids + token * step.k;
    const Scorer<Real> score = scorer_for(step, logits);
    Real sum = 0, dot = 0;
    for (int j = 0; j < step.k; ++j) {
      const Real own = score(logits[ids[j]]);
      sum += own, dot += dweights[j] * own;
    }
    const Buffer out = step.dlogits + token * step.experts;
    Real* dlogits = results.target(out, step.experts);
    const bool through_total = step.scoring == Scoring::kSoftmax && !step.renormalize;
    for (int e = 0; e < step.experts; ++e) {
      dlogits[e] = through_total ? -score(logits[e]) * dot * weighting.scale : 0;
    }
    for (int j = 0; j < step.k; ++j) {
      dlogits[ids[j]] +=
          weighting.score_gradient(dweights[j], dot, sum) * score.slope(logits[ids[j]]);
    }
    results.commit(out, step.experts);
  }
}

}  // namespace

void run_cpu(const Route& step) {
  run_on_threads(step.tokens, kCostOfScore * step.experts, [&](int64_t begin, int64_t end) {
    dispatch_real(step.logits.dtype,
                  [&](auto tag) { route<typename decltype(tag)::type>(step, begin, end); });
  });
}

void run_cpu(const RouteBackward& step) {
  run_on_threads(step.tokens, kCostOfScore * step.experts, [&](int64_t begin, int64_t end) {
    dispatch_real(step.logits.dtype, [&](auto tag) {
      using Real = typename decltype(tag)::type;
      (step.is_plain ? plain_backward<Real> : route_backward<Real>)(step, begin, end);
    });
  });
}

}  // namespace paddle_ops
