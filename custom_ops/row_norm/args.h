// What the CPU and GPU kernels of all the row norms are given. formulas.h names the terms.
#pragma once

#include "common/fp8.h"
#include "common/gpu.h"
#include "row_norm/formulas.h"

namespace paddle_ops {

// A matrix whose last stride is 1.
struct Rows : Buffer {
  int64_t stride = 0;
  const void* end = nullptr;  // just past the element with the highest address

  PADDLE_OPS_INLINE Buffer row(int64_t i) const { return *this + i * stride; }

  template <typename T>
  PADDLE_OPS_INLINE T* row(int64_t i) const {
    return as<T>() + i * stride;
  }
};

struct RowNorm {
  int64_t rows = 0;
  int64_t width = 0;
  bool center = false;
  // Weight, bias and gate have a row for each sample. A plain norm has one sample.
  bool modulated = false;
  int64_t rows_per_sample = 0;
  Rows weight, bias, gate;
  double weight_offset = 1;  // the whole multiplier where there is no weight
  Buffer statistics;         // a RowStatistics for each row; with a row_gate, only its rstd
  bool adds = false;
  Rows x_gate;  // a row for each sample
  Rows row_gate;
  GateActivation activation;  // of row_gate
  // If not zero, so many samples take turns: they are the groups of a gated norm's columns.
  int64_t interleaved = 0;

  int64_t samples() const { return rows / rows_per_sample; }

  DType parameter_dtype(DType otherwise) const {
    return weight ? weight.dtype : bias ? bias.dtype : otherwise;
  }

  PADDLE_OPS_INLINE bool per_token() const {
    return modulated && rows_per_sample == 1 && !adds && !row_gate;
  }

  PADDLE_OPS_INLINE int64_t sample_of(int64_t row) const {
    if (interleaved) return row % interleaved;
    return !modulated ? 0 : rows_per_sample == 1 ? row : row / rows_per_sample;
  }

  template <typename Real>
  PADDLE_OPS_INLINE void keep(int64_t row, const RowStatistics<Real>& measured) const {
    if (!row_gate) statistics.as<RowStatistics<Real>>()[row] = measured;
    if (row_gate) statistics.as<Real>()[row] = measured.rstd;
  }

  template <typename Real>
  PADDLE_OPS_INLINE RowStatistics<Real> kept(int64_t row) const {
    if (row_gate) return {0, statistics.as<Real>()[row], 0};
    return statistics.as<RowStatistics<Real>>()[row];
  }

  PADDLE_OPS_INLINE int64_t row_of(int64_t sample, int64_t index) const {
    return interleaved ? index * interleaved + sample : sample * rows_per_sample + index;
  }
};

struct RowNormForward : RowNorm {
  double epsilon = 0;
  Rows x, residual;
  Rows y, sum;
  bool writes_fp8 = false;
  Fp8Output fp8;
};

// Each gradient is contiguous, and absent unless it is wanted.
struct RowNormBackward : RowNorm {
  Rows s;  // x, or the fused sum
  Rows dy, dsum;
  Rows dx, dresidual;
  Rows dweight, dbias, dgate;  // the last is that of gate or of x_gate
  Rows x;                      // only for that of x_gate
  Rows drow_gate;
};

void row_norm_forward_cpu(const RowNormForward& args);
void row_norm_backward_cpu(const RowNormBackward& args);
void row_norm_forward_gpu(const RowNormForward& args, const Gpu& gpu);
void row_norm_backward_gpu(const RowNormBackward& args, const Gpu& gpu);

}  // namespace paddle_ops
