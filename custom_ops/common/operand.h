// A tensor as an operator sees it: real strides, any offset, and nothing of Paddle.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/error.h"

namespace paddle_ops {

using Shape = std::vector<int64_t>;

int64_t product(const Shape& shape);
Shape contiguous_strides(const Shape& shape);

// `data` points at element [0, ..., 0], and is null for an absent or empty tensor.
struct Operand : Buffer {
  const char* name = "";
  bool present = false;
  bool on_gpu = false;
  bool wants_gradient = false;
  Shape shape;
  Shape strides;        // in elements; may be zero or negative
  bool pinned = false;  // a kOrOnHost input that the GPU's kernels can read where it is

  explicit operator bool() const { return present; }

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const { return product(shape); }
  // Negative axes count from the end. A missing axis is a ValueError.
  int64_t dim(int axis) const { return shape[checked_axis(axis)]; }
  int64_t stride(int axis) const { return strides[checked_axis(axis)]; }
  // The sizes of axes [first, last).
  Shape dims(int first, int last) const;

  bool is_contiguous() const;
  // The same memory under another shape, if strides can express that.
  std::optional<Operand> view(const Shape& new_shape) const;
  Operand transposed(int axis, int other) const;
  Operand sliced(int axis, int64_t start, int64_t length) const;

 private:
  int checked_axis(int axis) const;
};

}  // namespace paddle_ops
