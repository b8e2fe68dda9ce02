// The tensors of an elementwise call, which have one shape and any strides, as rows of one width.
#pragma once

#include <initializer_list>

#include "common/divisor.h"
#include "common/dtype.h"

namespace paddle_ops {

struct Operand;

struct Map {
  static constexpr int kMaxTensors = 5;
  static constexpr int kMaxRank = 9;  // Paddle's limit

  struct Tensor : Buffer {
    int64_t step;  // from one column to the next; 1 in outputs
    int64_t strides[kMaxRank];
  };

  int64_t rows;
  int64_t width;
  // The axes that rows are counted over, outermost first, merged where every tensor allows.
  int rank;
  LongDivisor sizes[kMaxRank];
  Tensor tensors[kMaxTensors];  // the inputs, then the outputs

  // Where a row begins in each of the first N tensors, in elements.
  template <int N>
  PADDLE_OPS_INLINE void locate(int64_t row, int64_t (&offsets)[N]) const {
    for (int t = 0; t < N; ++t) offsets[t] = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t position = sizes[axis].take_from(row);
      for (int t = 0; t < N; ++t) offsets[t] += position * tensors[t].strides[axis];
    }
    for (int t = 0; t < N; ++t) offsets[t] += row * tensors[t].strides[0];
  }
};

// Inputs are broadcast to the outputs' shape, which is not empty and has a last stride of 1.
Map plan_map(std::initializer_list<const Operand*> inputs,
             std::initializer_list<const Operand*> outputs);

}  // namespace paddle_ops
