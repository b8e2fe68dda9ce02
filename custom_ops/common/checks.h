// Argument checks. Each passes an absent tensor, and names what was expected and what came.
#pragma once

#include "common/call.h"

namespace paddle_ops {

// float16, bfloat16 or float32, and on the CPU float64 too.
inline void expect_float(const Operand& tensor) {
  const DType dtype = tensor.dtype;
  if (!tensor || dtype == DType::kFloat16 || dtype == DType::kBFloat16) return;
  if (dtype == DType::kFloat32 || (dtype == DType::kFloat64 && !tensor.on_gpu)) return;
  fail<TypeError>(tensor.name, " must be ",
                  tensor.on_gpu ? "float16, bfloat16 or float32 on the GPU"
                                : "float16, bfloat16, float32 or float64",
                  ", but is ", dtype);
}

inline void expect_index(const Operand& tensor) {
  if (!tensor || tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64) return;
  fail<TypeError>(tensor.name, " must be int32 or int64, but is ", tensor.dtype);
}

// `why` continues the sentence, as in "like x".
inline void expect_dtype(const Operand& tensor, DType dtype, const char* why) {
  if (!tensor || tensor.dtype == dtype) return;
  fail<TypeError>(tensor.name, " must be ", dtype, ", ", why, ", but is ", tensor.dtype);
}

inline void expect_dtype_or_float32(const Operand& tensor, const Operand& like) {
  if (!tensor || tensor.dtype == like.dtype || tensor.dtype == DType::kFloat32) return;
  fail<TypeError>(tensor.name, " must be ", like.dtype, ", like ", like.name,
                  like.dtype == DType::kFloat32 ? "" : ", or float32", ", but is ", tensor.dtype);
}

// Weights, biases and taps have the activation's dtype or float32, all of one call alike.
inline void expect_parameters(const Call& call, std::initializer_list<const char*> names,
                              const Operand& activation) {
  const Operand* first = nullptr;
  for (const char* name : names) {
    const Operand& parameter = call[name];
    if (!parameter) continue;
    expect_dtype_or_float32(parameter, activation);
    if (!first) first = &parameter;
    if (parameter.dtype != first->dtype) {
      fail<TypeError>(name, " must be ", first->dtype, ", like ", first->name, ", but is ",
                      parameter.dtype);
    }
  }
}

inline void expect_shape(const Operand& tensor, const Shape& shape, const char* why) {
  if (!tensor || tensor.shape == shape) return;
  fail<ValueError>(tensor.name, " must have shape ", shape, ", ", why, ", but has ", tensor.shape);
}

// `axes` spells the accepted shapes out, as in "[B, D] or [B, D, L]".
inline void expect_rank(const Operand& tensor, int least, int most, const char* axes) {
  if (!tensor || (tensor.rank() >= least && tensor.rank() <= most)) return;
  fail<ValueError>(tensor.name, " must have shape ", axes, ", but has ", tensor.shape);
}

inline void expect_finite(const Call& call, const char* option) {
  const double value = call.number(option);
  if (!std::isfinite(value)) fail<ValueError>(option, " must be finite, but is ", value);
}

inline void expect_non_negative(const Call& call, const char* option) {
  expect_finite(call, option);
  const double value = call.number(option);
  if (value < 0) fail<ValueError>(option, " must not be negative, but is ", value);
}

inline void expect_at_least(const Call& call, const char* option, int64_t least) {
  const int64_t value = call.integer(option);
  if (value < least) fail<ValueError>(option, " must be at least ", least, ", but is ", value);
}

// It reads the bounds, so they must be contiguous and on the CPU.
inline void expect_cu_seqlens(Buffer bounds, int64_t sequences, int64_t tokens, const char* of) {
  for (int64_t i = 0, previous = 0; i <= sequences; ++i) {
    const int64_t bound = bounds.index_at(i);
    if (bound < previous || bound > (i == 0 ? 0 : tokens)) {
      fail<ValueError>("cu_seqlens must start at 0 and rise to at most the ", tokens, " tokens of ",
                       of, ", but element ", i, " is ", bound);
    }
    previous = bound;
  }
}

}  // namespace paddle_ops
