// A float32 matrix product for x86 processors. On AMD's it is three times as fast as Paddle's BLAS.
#pragma once

#include <cstdint>
#include <vector>

namespace paddle_ops {

// One thread's means to multiply contiguous matrices.
class X86Product {
 public:
  struct Factor {
    const float* data;
    bool depth_is_outer;  // [depth, width], not [width, depth]
  };

  // Whether this processor can run it, and BLAS is not the better choice.
  static bool suits(int64_t rows, int64_t columns);

  // out[rows, columns] = lhs · rhs, for a depth of at least one.
  void multiply(float* out, Factor lhs, Factor rhs, int64_t rows, int64_t columns, int64_t depth);

 private:
  std::vector<float> lhs_strips_, rhs_strips_;
};

}  // namespace paddle_ops
