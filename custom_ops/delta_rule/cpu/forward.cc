// Forward on the CPU, token by token. Threads share out the value heads of the sequences.

#include "delta_rule/cpu/head.h"

namespace paddle_ops {
namespace {

template <typename Real>
void forward_head(const DeltaRuleForward& args, int sequence, int head) {
  const Span span = Span::of(args, sequence);
  const int width = args.value_dim;
  Normalized<Real> q(args, args.q, span, head / args.group(), args.scale);
  Normalized<Real> k(args, args.k, span, head / args.group(), 1);
  TokenRows<Real> v(args.v, span, head, width), o(span.length, width);
  const Gates<Real> gates(args, span, head);
  const int64_t start = args.state_offset(sequence, span.first, head);

  for (int column = 0; start >= 0 && column < width; column += kSliceColumns) {
    StateSlice<Real> state((args.initial_state + (start + column)).as<Real>(), args.key_dim,
                           width - column, width);
    const auto keep = [&](int64_t offset) {
      if (args.final_state && offset >= 0)
        state.store(args.final_state.as<Real>() + offset + column);
    };
    for (int64_t t = 0; t < span.length; ++t) {
      const Real decay = gates.decay[t], beta = gates.beta[t], *value = v[t] + column;
      const SliceRow<Real> recalled = state.read(k[t]);
      const auto written =
          slice_row<Real>([&](int c) { return beta * (value[c] - decay * recalled[c]); });
      const SliceRow<Real> out = state.update(decay, k[t], written, q[t]);
      std::copy(out.begin(), out.end(), o[t] + column);
      if (args.slot_for_each_token) keep(args.state_offset(sequence, span.first + t, head));
    }
    if (!args.slot_for_each_token) keep(start);
  }
  for (int64_t t = 0; t < span.length; ++t) {
    narrow(args.o + ((span.first + t) * args.value_heads + head) * width, o[t], width);
  }
}

}  // namespace

void run_cpu(const DeltaRuleForward& args) {
  clear_tail(args, args.o, args.value_heads * args.value_dim);
  const int64_t work = (args.tokens / std::max(args.sequences, 1) + 1) * args.state_size();
  dispatch_real(args.v.dtype, [&](auto tag) {
    parallel_for(int64_t{args.sequences} * args.value_heads, work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        forward_head<typename decltype(tag)::type>(args, i / args.value_heads,
                                                   i % args.value_heads);
      }
    });
  });
}

}  // namespace paddle_ops
