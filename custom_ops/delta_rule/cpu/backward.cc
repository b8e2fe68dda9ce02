// Backward on the CPU, by the four walks of formulas.h. Threads share out the key heads of the
// sequences, so that one thread adds up a key's gradient over its value heads.

#include "delta_rule/cpu/head.h"

namespace paddle_ops {
namespace {

constexpr int kTokensToAnchor = 16;  // after so many, dg is measured anew

template <typename Real>
struct Keys {
  Normalized<Real> q, k;
  TokenRows<Real> dq, dk;  // of the normalized ones
};

template <typename Real>
class ValueHead {
  using Row = SliceRow<Real>;

 public:
  ValueHead(const DeltaRuleBackward& args, Keys<Real>& keys, int sequence, int head)
      : args_(args),
        keys_(keys),
        span_(Span::of(args, sequence)),
        head_(head),
        state_offset_((int64_t{sequence} * args.value_heads + head) * args.state_size()),
        gates_(args, span_, head),
        v_(args.v, span_, head, args.value_dim),
        dout_(args.dout, span_, head, args.value_dim),
        r_(span_.length, args.value_dim),
        w_(span_.length, args.value_dim),
        dg_(span_.length) {}

  void walk_columns(int column) {
    const auto slice = [&](Buffer state) {
      return StateSlice<Real>(state_at(state, column), args_.key_dim, args_.value_dim - column,
                              args_.value_dim);
    };
    StateSlice<Real> state = slice(args_.initial_state), gradient = slice(args_.dfinal_state);
    std::vector<StateSlice<Real>> anchors;
    std::vector<Row> from_earlier(span_.length);  // the part of o that earlier tokens give
    for (int64_t t = 0; t < span_.length; ++t) {
      if (t % kTokensToAnchor == 0) anchors.push_back(state);
      const Row recalled = state.read(keys_.k[t]), asked = state.read(keys_.q[t]);
      Real* r = r_[t] + column;
      for (int c = 0; c < kSliceColumns; ++c) r[c] = v_[t][column + c] - decay(t) * recalled[c];
      const Real overwritten = beta(t) * k_dot_q(t);
      from_earlier[t] =
          slice_row<Real>([&](int c) { return decay(t) * (asked[c] - overwritten * recalled[c]); });
      state.update(decay(t), keys_.k[t], scaled(r, beta(t)), keys_.q[t]);
    }

    Row dg = gradient.inner(state);
    for (int64_t t = span_.length - 1; t >= 0; --t) {
      const Real *dout = dout_[t] + column, *v = v_[t] + column;
      const Row from_later = scaled(gradient.read(keys_.k[t]).data(), decay(t + 1));
      const Row w = gradient.update(decay(t + 1), keys_.q[t], scaled(dout, 1), keys_.k[t]);
      std::copy(w.begin(), w.end(), w_[t] + column);
      gradient.update(1, keys_.k[t], scaled(w.data(), -beta(t)), keys_.k[t]);
      if (t % kTokensToAnchor == 0) {
        dg = scaled(gradient.inner(anchors[t / kTokensToAnchor]).data(), decay(t));
      } else {
        dg = slice_row<Real>([&](int c) {
          return dg[c] + from_earlier[t][c] * dout[c] - beta(t) * from_later[c] * v[c];
        });
      }
      dg_[t] += sum_over<Real>(kSliceColumns, [&](int c) { return dg[c]; });
    }
    if (args_.dinitial_state) gradient.store(state_at(args_.dinitial_state, column), decay(0));
  }

  void walk_rows(int row) {
    const auto slice = [&](Buffer state) {
      return StateSlice<Real>(state_at(state, row * args_.value_dim), args_.value_dim,
                              args_.key_dim - row, 1, args_.value_dim);
    };
    const auto add = [&](Real* sums, const Row& terms, Real factor) {
      for (int c = 0; c < kSliceColumns; ++c) sums[row + c] += factor * terms[c];
    };
    StateSlice<Real> state = slice(args_.initial_state), gradient = slice(args_.dfinal_state);
    for (int64_t t = 0; t < span_.length; ++t) {
      add(keys_.dk[t], state.read(w_[t]), -beta(t) * decay(t));
      add(keys_.dq[t], state.update(decay(t), r_[t], scaled(keys_.k[t] + row, beta(t)), dout_[t]),
          1);
    }
    for (int64_t t = span_.length - 1; t >= 0; --t) {
      add(keys_.dk[t], gradient.update(decay(t + 1), dout_[t], scaled(keys_.q[t] + row, 1), r_[t]),
          beta(t));
      gradient.update(1, w_[t], scaled(keys_.k[t] + row, -beta(t)), w_[t]);
    }
  }

  void write_gradients() {
    const int width = args_.value_dim;
    for (int64_t t = 0; t < span_.length; ++t) {
      const int64_t at = (span_.first + t) * args_.value_heads + head_;
      Real *w = w_[t], *r = r_[t];
      const double dbeta = sum_over<Real>(width, [&](int i) { return w[i] * r[i]; });
      for (int i = 0; i < width; ++i) w[i] *= beta(t);
      narrow(args_.dv + at * width, w, width);
      narrow(args_.dbeta + at, &dbeta, 1);
      narrow(args_.dg + at, &dg_[t], 1);
    }
  }

 private:
  Real decay(int64_t t) const { return t < span_.length ? gates_.decay[t] : 1; }
  Real beta(int64_t t) const { return gates_.beta[t]; }
  Real k_dot_q(int64_t t) const {
    const Real *k = keys_.k[t], *q = keys_.q[t];
    return sum_over<Real>(args_.key_dim, [&](int i) { return k[i] * q[i]; });
  }
  Real* state_at(Buffer states, int64_t i) const {
    return (states + (state_offset_ + i)).as<Real>();
  }

  static Row scaled(const Real* values, Real factor) {
    return slice_row<Real>([&](int c) { return values[c] * factor; });
  }

  const DeltaRuleBackward& args_;
  Keys<Real>& keys_;
  const Span span_;
  const int head_;
  const int64_t state_offset_;
  const Gates<Real> gates_;
  TokenRows<Real> v_, dout_, r_, w_;
  std::vector<double> dg_;
};

template <typename Real>
void backward_key_head(const DeltaRuleBackward& args, int sequence, int key_head) {
  const Span span = Span::of(args, sequence);
  const int width = args.key_dim;
  Keys<Real> keys{{args, args.q, span, key_head, Real(args.scale)},
                  {args, args.k, span, key_head, 1},
                  {span.length, width},
                  {span.length, width}};
  for (int i = 0; i < args.group(); ++i) {
    ValueHead<Real> head(args, keys, sequence, key_head * args.group() + i);
    for (int column = 0; column < args.value_dim; column += kSliceColumns)
      head.walk_columns(column);
    for (int row = 0; row < width; row += kSliceColumns) head.walk_rows(row);
    head.write_gradients();
  }

  const auto write = [&](Buffer to, const Heads& from, TokenRows<Real>& gradients,
                         const std::vector<Real>& inverse_norms, Real scale) {
    Staging<Real> staging;
    for (int64_t t = 0; t < span.length; ++t) {
      const Real *x = staging.read(from + from.offset(span.first + t, key_head), width),
                 inverse = inverse_norms[t];
      Real* d = gradients[t];
      for (int i = 0; i < width; ++i) d[i] *= inverse * scale;
      const Real dot = sum_over<Real>(width, [&](int i) { return x[i] * d[i]; });
      for (int i = 0; i < width; ++i) d[i] = through_norm(d[i], x[i], dot, inverse, args.normalize);
      narrow(to + ((span.first + t) * args.key_heads + key_head) * width, d, width);
    }
  };
  write(args.dq, args.q, keys.dq, keys.q.inverse_norms, args.scale);
  write(args.dk, args.k, keys.dk, keys.k.inverse_norms, 1);
}

}  // namespace

void run_cpu(const DeltaRuleBackward& args) {
  for (const Buffer& tensor : {args.dq, args.dk})
    clear_tail(args, tensor, args.key_heads * args.key_dim);
  for (const Buffer& tensor : {args.dg, args.dbeta}) clear_tail(args, tensor, args.value_heads);
  clear_tail(args, args.dv, args.value_heads * args.value_dim);
  const int64_t work =
      (args.tokens / std::max(args.sequences, 1) + 1) * args.state_size() * args.group();
  dispatch_real(args.v.dtype, [&](auto tag) {
    parallel_for(int64_t{args.sequences} * args.key_heads, 4 * work,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     backward_key_head<typename decltype(tag)::type>(args, i / args.key_heads,
                                                                     i % args.key_heads);
                   }
                 });
  });
}

}  // namespace paddle_ops
