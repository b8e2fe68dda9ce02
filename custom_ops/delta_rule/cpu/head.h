// What the CPU kernels work on: one head of one sequence, widened, and slices of its state.
#pragma once

#include <array>

#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "delta_rule/args.h"
#include "delta_rule/formulas.h"

namespace paddle_ops {

constexpr int kSliceColumns = 32;  // a slice of 256 rows then fits the first cache

struct Span {
  int64_t first, length;

  static Span of(const DeltaRule& args, int sequence) {
    const auto bound = [&](int64_t i) {
      return args.cu_seqlens ? args.cu_seqlens.index_at(i) : i * (args.tokens / args.sequences);
    };
    return {bound(sequence), bound(sequence + 1) - bound(sequence)};
  }
};

// Zeroes the tokens after the last sequence.
inline void clear_tail(const DeltaRule& args, Buffer tensor, int64_t width) {
  const int64_t end = args.cu_seqlens ? args.cu_seqlens.index_at(args.sequences) : args.tokens;
  if (end == args.tokens) return;
  memset((tensor + end * width).data, 0, (args.tokens - end) * width * size_of(tensor.dtype));
}

// A row for each token, padded with zeros to whole slices.
template <typename Real>
class TokenRows {
 public:
  TokenRows(int64_t tokens, int width)
      : stride_(round_up(width, kSliceColumns)), values_(tokens * stride_) {}

  TokenRows(const Heads& from, Span span, int head, int width) : TokenRows(span.length, width) {
    for (int64_t t = 0; t < span.length; ++t) {
      widen((*this)[t], from + from.offset(span.first + t, head), width);
    }
  }

  Real* operator[](int64_t token) { return values_.data() + token * stride_; }

 private:
  int64_t stride_;
  std::vector<Real> values_;
};

// q or k, as the rule takes it.
template <typename Real>
struct Normalized : TokenRows<Real> {
  std::vector<Real> inverse_norms;

  Normalized(const DeltaRule& args, const Heads& from, Span span, int head, Real scale)
      : TokenRows<Real>(from, span, head, args.key_dim), inverse_norms(span.length) {
    for (int64_t t = 0; t < span.length; ++t) {
      Real* row = (*this)[t];
      const Real squares = sum_over<Real>(args.key_dim, [&](int i) { return row[i] * row[i]; });
      inverse_norms[t] = inverse_norm(squares, args.normalize);
      for (int i = 0; i < args.key_dim; ++i) row[i] *= inverse_norms[t] * scale;
    }
  }
};

template <typename Real>
struct Gates {
  std::vector<Real> decay, beta;

  Gates(const DeltaRule& args, Span span, int head) : decay(span.length), beta(span.length) {
    const int64_t first = span.first * args.value_heads + head;
    widen(decay.data(), args.g + first, span.length, args.value_heads);
    widen(beta.data(), args.beta + first, span.length, args.value_heads);
    for (Real& value : decay) value = std::exp(value);
  }
};

template <typename Real>
using SliceRow = std::array<Real, kSliceColumns>;

// slice_row<Real>([&](int column) { return ...; })
template <typename Real, typename F>
PADDLE_OPS_INLINE SliceRow<Real> slice_row(F element) {
  SliceRow<Real> row;
#pragma omp simd
  for (int c = 0; c < kSliceColumns; ++c) row[c] = element(c);
  return row;
}

// Some columns of a state, or of its transpose.
template <typename Real>
class StateSlice {
 public:
  // `state` may be null, for zeros. Only `columns` of the slice exist.
  StateSlice(const Real* state, int rows, int columns, int row_stride, int column_stride = 1)
      : rows_(rows), columns_(std::min(columns, kSliceColumns)), row_stride_(row_stride) {
    for (int i = 0; state && i < rows; ++i) {
      for (int c = 0; c < columns_; ++c) rows_[i][c] = state[i * row_stride + c * column_stride];
    }
  }

  void store(Real* state, Real factor = 1) const {
    for (size_t i = 0; i < rows_.size(); ++i) {
      for (int c = 0; c < columns_; ++c) state[i * row_stride_ + c] = rows_[i][c] * factor;
    }
  }

  // Sᵀx.
  SliceRow<Real> read(const Real* x) const {
    Lanes sums[kRuns] = {};
    for (const SliceRow<Real>& row : rows_) {
      const Real factor = *x++;
      for (int i = 0; i < kRuns; ++i) sums[i] += factor * lanes_of(row)[i];
    }
    return row_of(sums);
  }

  // S ← decay·S + x ⊗ y, and then returns Sᵀz.
  SliceRow<Real> update(Real decay, const Real* x, const SliceRow<Real>& y, const Real* z) {
    Lanes sums[kRuns] = {}, added[kRuns];
    for (int i = 0; i < kRuns; ++i) added[i] = lanes_of(y)[i];
    for (SliceRow<Real>& row : rows_) {
      const Real written = *x++, asked = *z++;
      for (int i = 0; i < kRuns; ++i) {
        const Lanes updated = decay * lanes_of(row)[i] + written * added[i];
        reinterpret_cast<Lanes*>(row.data())[i] = updated;
        sums[i] += asked * updated;
      }
    }
    return row_of(sums);
  }

  // Each column's inner product with the other's.
  SliceRow<Real> inner(const StateSlice& other) const {
    SliceRow<Real> sums{};
    for (size_t i = 0; i < rows_.size(); ++i) {
      for (int c = 0; c < kSliceColumns; ++c) sums[c] += rows_[i][c] * other.rows_[i][c];
    }
    return sums;
  }

 private:
  // g++ leaves these loops scalar unless it is given vectors.
  typedef Real Lanes __attribute__((vector_size(32), aligned(sizeof(Real)), may_alias));
  static constexpr int kRuns = sizeof(SliceRow<Real>) / sizeof(Lanes);

  static const Lanes* lanes_of(const SliceRow<Real>& row) {
    return reinterpret_cast<const Lanes*>(row.data());
  }

  static SliceRow<Real> row_of(const Lanes (&lanes)[kRuns]) {
    SliceRow<Real> row;
    for (int i = 0; i < kRuns; ++i) reinterpret_cast<Lanes*>(row.data())[i] = lanes[i];
    return row;
  }

  std::vector<SliceRow<Real>> rows_;
  int columns_, row_stride_;
};

}  // namespace paddle_ops
