#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "row_norm/args.h"
#include "row_norm/formulas.h"

namespace paddle_ops {
namespace {

// Parameter gradients are summed in parts that depend on the shape alone, not on the threads.
constexpr int64_t kLeastRowsInAPart = 32;
constexpr int64_t kMostParts = 64;

// One thread's view of a weight, bias or gate. It is read again only when the sample changes.
template <typename Real>
class Modulation {
 public:
  Modulation(const Rows& rows, int64_t width, Real otherwise)
      : rows_(rows), width_(width), filler_(rows ? 0 : width, otherwise), values_(filler_.data()) {}

  const Real* of(int64_t sample) {
    if (rows_ && sample != sample_) values_ = staging_.read(rows_.row(sample), width_);
    sample_ = sample;
    return values_;
  }

 private:
  Rows rows_;
  int64_t width_;
  int64_t sample_ = -1;
  std::vector<Real> filler_;
  const Real* values_;
  Staging<Real> staging_;
};

template <typename Real>
struct Affine {
  Modulation<Real> weight, bias, gate, x_gate;

  explicit Affine(const RowNorm& norm)
      : weight(norm.weight, norm.width, 0),
        bias(norm.bias, norm.width, 0),
        gate(norm.gate, norm.width, 1),
        x_gate(norm.x_gate, norm.width, 1) {}
};

// One thread's means to apply the activation of row_gate.
template <typename Real>
class RowGate {
 public:
  explicit RowGate(const RowNorm& norm) : norm_(norm), gated_(norm.row_gate ? norm.width : 0) {}

  // Returns the values times the activation, if it belongs at this point.
  const Real* apply(bool before_norm, int64_t row, const Real* values) {
    const GateActivation activation = norm_.activation;
    if (!norm_.row_gate || activation.before_norm != before_norm) return values;
    const Real* z = z_ = staging_.read(norm_.row_gate.row(row), norm_.width);
    Real* gated = gated_.data();
#pragma omp simd
    for (int64_t i = 0; i < norm_.width; ++i)
      gated[i] = values[i] * activation.value(z[i], sigmoid(z[i]));
    return gated;
  }

  const Real* inputs() const { return z_; }

 private:
  const RowNorm& norm_;
  Staging<Real> staging_;
  const Real* z_ = nullptr;
  std::vector<Real> gated_;
};

template <typename Real>
RowStatistics<Real> statistics_of(const Real* s, const RowNormForward& args) {
  const auto mean = [&](auto term) {
    return static_cast<Real>(sum_over<Real>(args.width, term) / args.width);
  };
  const Real pivot = args.center ? mean([=](int64_t i) { return s[i]; }) : 0;
  const Real first = args.center ? mean([=](int64_t i) { return s[i] - pivot; }) : 0;
  const Real second = mean([=](int64_t i) { return (s[i] - pivot) * (s[i] - pivot); });
  return RowStatistics<Real>::from(pivot, first, second, args.epsilon);
}

template <typename Real>
void forward_rows(const RowNormForward& args, int64_t begin, int64_t end) {
  const int64_t width = args.width;
  const Real offset = args.weight_offset;
  Affine<Real> affine(args);
  RowGate<Real> row_gate(args);
  Staging<Real> x_row, residual_row, sum_row, y_row;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t sample = args.sample_of(row);
    const Real* s = row_gate.apply(true, row, x_row.read(args.x.row(row), width));
    if (args.residual) {
      const Real* residual = residual_row.read(args.residual.row(row), width);
      const Real* x_gate = affine.x_gate.of(sample);
      Real* sum = sum_row.target(args.sum.row(row), width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sum[i] = x_gate[i] * s[i] + residual[i];
      sum_row.commit(args.sum.row(row), width);
      s = sum_row.read(args.sum.row(row), width);  // as rounded
    }
    const RowStatistics<Real> statistics = statistics_of(s, args);
    if (args.statistics) args.keep(row, statistics);

    const Real *weight = affine.weight.of(sample), *bias = affine.bias.of(sample),
               *gate = row_gate.apply(false, row, affine.gate.of(sample));
    Real* y = y_row.target(args.y.row(row), width);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      y[i] = gate[i] * ((weight[i] + offset) * statistics.normalise(s[i]) + bias[i]);
    }
    if (args.writes_fp8) {
      narrow_fp8(args.y.row<uint8_t>(row), y, width, args.fp8);
    } else {
      y_row.commit(args.y.row(row), width);
    }
  }
}

// One thread's backward work. Every parameter's gradient follows from Σ dy·n and Σ dy, but for
// x_gate's, which is Σ ds·x.
template <typename Real>
class Backward {
 public:
  explicit Backward(const RowNormBackward& args) : args_(args), affine_(args), row_gate_(args) {}

  static int64_t length_of_sums(const RowNormBackward& args) {
    return (args.x ? 3 : 2) * args.width;
  }

  // Writes the input gradients of these rows of a sample, and sets `sums` to their sums.
  void run_rows(int64_t sample, int64_t begin, int64_t end, Real* sums) {
    const int64_t width = args_.width;
    const Real offset = args_.weight_offset;
    const Real *weight = affine_.weight.of(sample), *gate = affine_.gate.of(sample);
    std::fill_n(sums, length_of_sums(args_), 0);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = args_.row_of(sample, index);
      const RowStatistics<Real> statistics = args_.kept<Real>(row);
      const Real *given_s = s_.read(args_.s.row(row), width),
                 *given_dy = dy_.read(args_.dy.row(row), width);
      const Real *s = row_gate_.apply(true, row, given_s),
                 *dy = row_gate_.apply(false, row, given_dy);
      const auto n = [=](int64_t i) { return statistics.normalise(s[i]); };
      const auto g = [=](int64_t i) { return dy[i] * gate[i] * (weight[i] + offset); };
      const auto mean = [=](auto term) {
        return static_cast<Real>(sum_over<Real>(width, term) / width);
      };
      const GradientMeans<Real> means{args_.center ? mean(g) : 0,
                                      mean([=](int64_t i) { return g(i) * n(i); })};

      Real* dx = out_.target(args_.dx.row(row), width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const Real normalised = n(i), incoming = dy[i];
        dx[i] = means.input_gradient(g(i), normalised, statistics.rstd);
        sums[i] += incoming * normalised;
        sums[width + i] += incoming;
      }
      if (args_.dsum) {
        const Real* dsum = dy_.read(args_.dsum.row(row), width);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) dx[i] += dsum[i];
      }
      if (args_.dresidual) narrow(args_.dresidual.row(row), dx, width);
      if (args_.x_gate) pass_x_gate(sample, row, dx, sums + 2 * width);
      if (args_.row_gate && args_.activation.before_norm) {
        write_row_gate_gradient(row, [=](int64_t i) { return dx[i] * given_s[i]; });
        std::copy_n(row_gate_.apply(true, row, dx), width, dx);
      } else if (args_.row_gate) {
        write_row_gate_gradient(
            row, [=](int64_t i) { return given_dy[i] * (weight[i] + offset) * n(i); });
      }
      out_.commit(args_.dx.row(row), width);
    }
  }

  void write_parameter_gradients(int64_t sample, const Real* sums) {
    const int64_t width = args_.width;
    const Real offset = args_.weight_offset;
    const Real *weight = affine_.weight.of(sample), *bias = affine_.bias.of(sample),
               *gate = affine_.gate.of(sample);
    const auto write = [&](const Rows& to, auto element) {
      if (!to) return;
      Real* values = out_.target(to.row(sample), width);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) values[i] = element(i);
      out_.commit(to.row(sample), width);
    };
    write(args_.dweight, [=](int64_t i) { return gate[i] * sums[i]; });
    write(args_.dbias, [=](int64_t i) { return gate[i] * sums[width + i]; });
    if (args_.x_gate) return write(args_.dgate, [=](int64_t i) { return sums[2 * width + i]; });
    write(args_.dgate,
          [=](int64_t i) { return (weight[i] + offset) * sums[i] + bias[i] * sums[width + i]; });
  }

 private:
  // Turns the gradient of s into that of x.
  void pass_x_gate(int64_t sample, int64_t row, Real* gradient, Real* sums) {
    const Real *x_gate = affine_.x_gate.of(sample),
               *x = args_.x ? s_.read(args_.x.row(row), args_.width) : nullptr;
    for (int64_t i = 0; x && i < args_.width; ++i) sums[i] += gradient[i] * x[i];
    for (int64_t i = 0; i < args_.width; ++i) gradient[i] *= x_gate[i];
  }

  template <typename F>
  void write_row_gate_gradient(int64_t row, F of_activation) {
    const GateActivation activation = args_.activation;
    const Real* z = row_gate_.inputs();
    Real* dz = other_out_.target(args_.drow_gate.row(row), args_.width);
#pragma omp simd
    for (int64_t i = 0; i < args_.width; ++i)
      dz[i] = of_activation(i) * activation.slope(z[i], sigmoid(z[i]));
    other_out_.commit(args_.drow_gate.row(row), args_.width);
  }

  const RowNormBackward& args_;
  Affine<Real> affine_;
  RowGate<Real> row_gate_;
  Staging<Real> s_, dy_, out_, other_out_;
};

template <typename Real>
void backward(const RowNormBackward& args) {
  const int64_t rows = args.rows_per_sample, samples = args.samples(),
                length = Backward<Real>::length_of_sums(args);
  const int64_t parts =
      std::clamp<int64_t>(rows / kLeastRowsInAPart, 1, ceil_div(kMostParts, samples));
  std::vector<Real> partials(parts > 1 ? samples * parts * length : 0);

  parallel_for(samples * parts, rows / parts * args.width, [&](int64_t begin, int64_t end) {
    Backward<Real> worker(args);
    std::vector<Real> own(parts > 1 ? 0 : length);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t sample = job / parts, part = job % parts;
      Real* sums = parts > 1 ? &partials[job * length] : own.data();
      worker.run_rows(sample, rows * part / parts, rows * (part + 1) / parts, sums);
      if (parts == 1) worker.write_parameter_gradients(sample, sums);
    }
  });
  if (parts == 1) return;

  Backward<Real> worker(args);
  for (int64_t sample = 0; sample < samples; ++sample) {
    Real* sums = &partials[sample * parts * length];
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < length; ++i) sums[i] += sums[part * length + i];
    }
    worker.write_parameter_gradients(sample, sums);
  }
}

}  // namespace

void row_norm_forward_cpu(const RowNormForward& args) {
  dispatch_real(args.x.dtype, [&](auto tag) {
    parallel_for(args.rows, args.width, [&](int64_t begin, int64_t end) {
      forward_rows<typename decltype(tag)::type>(args, begin, end);
    });
  });
}

void row_norm_backward_cpu(const RowNormBackward& args) {
  dispatch_real(args.dy.dtype, [&](auto tag) { backward<typename decltype(tag)::type>(args); });
}

}  // namespace paddle_ops
