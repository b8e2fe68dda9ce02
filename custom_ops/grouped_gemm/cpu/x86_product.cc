// Blocks of both factors are copied into strips, and a patch of the result stays in registers while
// one strip of each goes by. Every element is summed in the same order, whatever the vectors'
// length.

#include "grouped_gemm/cpu/x86_product.h"

#include <cstring>

#include "common/cpu/parallel.h"

#ifdef __x86_64__

#include <xmmintrin.h>

namespace paddle_ops {
namespace {

using Factor = X86Product::Factor;

constexpr int64_t kBlockDepth = 256, kBlockColumns = 128;

// A patch is two vectors wide. Its sums take 12 of AVX2's 16 registers, and 16 of AVX-512's 32.
struct Avx2 {
  static constexpr int kRows = 6, kColumns = 16;
  using Vector = float __attribute__((vector_size(32), aligned(4), may_alias));
};

struct Avx512 {
  static constexpr int kRows = 8, kColumns = 32;
  using Vector = float __attribute__((vector_size(64), aligned(4), may_alias));
};

// Some rows of lhs, or columns of rhs, over a part of the depth.
struct Block {
  const float* data;
  int64_t stride, width, depth;
  bool depth_is_outer;

  float at(int64_t i, int64_t d) const {
    return data[depth_is_outer ? d * stride + i : i * stride + d];
  }
};

Block block_of(Factor factor, int64_t all_width, int64_t all_depth, int64_t first, int64_t width,
               int64_t done) {
  const int64_t depth = std::min(kBlockDepth, all_depth - done);
  if (factor.depth_is_outer) {
    return {factor.data + done * all_width + first, all_width, width, depth, true};
  }
  return {factor.data + first * all_depth + done, all_depth, width, depth, false};
}

// Aligned, so that no vector straddles two cache lines.
float* room_in(std::vector<float>& memory, int64_t count) {
  memory.resize(std::max<size_t>(memory.size(), count + 16));
  return reinterpret_cast<float*>(round_up(reinterpret_cast<uintptr_t>(memory.data()), 64));
}

// Copies a block into strips of [depth, kStrip], padded with zeros.
template <int kStrip>
void pack_strips(float* to, const Block from) {
  const int64_t whole = from.width / kStrip * kStrip, depth = from.depth;
  int64_t packed_depth = 0;  // of the whole strips
  if (from.depth_is_outer) {
    packed_depth = depth;
    for (int64_t d = 0; d < depth; ++d) {
      for (int64_t first = 0; first < whole; first += kStrip) {
        std::memcpy(to + first * depth + d * kStrip, from.data + d * from.stride + first,
                    4 * kStrip);
      }
    }
  } else if constexpr (kStrip % 4 == 0) {
    packed_depth = depth / 4 * 4;
    for (int64_t first = 0; first < whole; first += 4) {
      float* const strip = to + first / kStrip * kStrip * depth + first % kStrip;
      for (int64_t d = 0; d < packed_depth; d += 4) {
        __m128 square[4];
        for (int i = 0; i < 4; ++i)
          square[i] = _mm_loadu_ps(from.data + (first + i) * from.stride + d);
        _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
        for (int i = 0; i < 4; ++i) _mm_storeu_ps(strip + (d + i) * kStrip, square[i]);
      }
    }
  }
  for (int64_t first = 0; first < from.width; first += kStrip) {
    for (int64_t d = first < whole ? packed_depth : 0; d < depth; ++d) {
      for (int i = 0; i < kStrip; ++i) {
        to[first * depth + d * kStrip + i] = first + i < from.width ? from.at(first + i, d) : 0;
      }
    }
  }
}

// lhs is read an element at a time, so rows can stay rows. They are padded against cache conflicts.
constexpr int64_t kPackedRow = kBlockDepth + 16;

void pack_rows(float* to, const Block from, int rows) {
  for (int row = 0; row < rows; ++row, to += kPackedRow) {
    row < from.width ? std::memcpy(to, from.data + row * from.stride, 4 * from.depth)
                     : std::memset(to, 0, 4 * from.depth);
  }
}

// Sets, or adds to, a whole patch.
template <typename Isa, bool kLhsInRows>
void multiply_strips(float* out, int64_t stride, const float* lhs, const float* rhs, int64_t depth,
                     bool add) {
  using Vector = typename Isa::Vector;
  constexpr int kRowStep = kLhsInRows ? kPackedRow : 1, kDepthStep = kLhsInRows ? 1 : Isa::kRows;
  Vector left[Isa::kRows] = {}, right[Isa::kRows] = {};
#pragma GCC unroll 4
  for (int64_t d = 0; d < depth; ++d, lhs += kDepthStep, rhs += Isa::kColumns) {
    const Vector* line = reinterpret_cast<const Vector*>(rhs);
#pragma GCC unroll 8
    for (int row = 0; row < Isa::kRows; ++row) {
      left[row] += lhs[row * kRowStep] * line[0];
      right[row] += lhs[row * kRowStep] * line[1];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Isa::kRows; ++row) {
    Vector* line = reinterpret_cast<Vector*>(out + row * stride);
    line[0] = add ? line[0] + left[row] : left[row];
    line[1] = add ? line[1] + right[row] : right[row];
  }
}

// The same for a patch of which only rows × columns may be inside the result.
template <typename Isa, bool kLhsInRows>
void multiply_patch(float* out, int64_t stride, int64_t rows, int64_t columns, const float* lhs,
                    const float* rhs, int64_t depth, bool add) {
  if (rows >= Isa::kRows && columns >= Isa::kColumns) {
    return multiply_strips<Isa, kLhsInRows>(out, stride, lhs, rhs, depth, add);
  }
  float patch[Isa::kRows * Isa::kColumns];
  multiply_strips<Isa, kLhsInRows>(patch, Isa::kColumns, lhs, rhs, depth, false);
  for (int row = 0; row < std::min<int64_t>(rows, Isa::kRows); ++row, out += stride) {
    for (int i = 0; i < std::min<int64_t>(columns, Isa::kColumns); ++i) {
      out[i] = (add ? out[i] : 0) + patch[row * Isa::kColumns + i];
    }
  }
}

struct Product {
  float* out;
  Factor lhs, rhs;
  int64_t rows, columns, depth;
  std::vector<float>&lhs_memory, &rhs_memory;

  template <typename Isa, bool kLhsInRows>
  void multiply() const {
    const int64_t padded_rows = round_up(rows, Isa::kRows);
    float* const lhs_strips = room_in(lhs_memory, padded_rows * kPackedRow);
    float* const rhs_strips = room_in(rhs_memory, kBlockColumns * kBlockDepth);
    for (int64_t done = 0; done < depth; done += kBlockDepth) {
      const Block left = block_of(lhs, rows, depth, 0, rows, done);
      kLhsInRows ? pack_rows(lhs_strips, left, padded_rows)
                 : pack_strips<Isa::kRows>(lhs_strips, left);
      for (int64_t first = 0; first < columns; first += kBlockColumns) {
        const int64_t width = std::min(kBlockColumns, columns - first);
        pack_strips<Isa::kColumns>(rhs_strips, block_of(rhs, columns, depth, first, width, done));
        for (int64_t row = 0; row < rows; row += Isa::kRows) {
          for (int64_t column = 0; column < width; column += Isa::kColumns) {
            multiply_patch<Isa, kLhsInRows>(
                out + row * columns + first + column, columns, rows - row, width - column,
                lhs_strips + row * (kLhsInRows ? kPackedRow : left.depth),
                rhs_strips + column * left.depth, left.depth, done > 0);
          }
        }
      }
    }
  }
};

__attribute__((target("avx2,fma"), flatten)) void multiply_avx2(const Product product) {
  product.lhs.depth_is_outer ? product.multiply<Avx2, false>() : product.multiply<Avx2, true>();
}

__attribute__((target("avx512f,fma"), flatten)) void multiply_avx512(const Product product) {
  product.lhs.depth_is_outer ? product.multiply<Avx512, false>() : product.multiply<Avx512, true>();
}

bool has_avx512() { return __builtin_cpu_supports("avx512f"); }

}  // namespace

bool X86Product::suits(int64_t rows, int64_t columns) {
  // Paddle's BLAS is Intel's, and uses AVX-512 on their processors alone.
  const bool blas_is_fast = __builtin_cpu_is("intel") && has_avx512();
  return rows >= Avx2::kRows && columns >= Avx2::kColumns && has_avx2() && !blas_is_fast;
}

void X86Product::multiply(float* out, Factor lhs, Factor rhs, int64_t rows, int64_t columns,
                          int64_t depth) {
  const Product product{out, lhs, rhs, rows, columns, depth, lhs_strips_, rhs_strips_};
  has_avx512() && columns >= Avx512::kColumns ? multiply_avx512(product) : multiply_avx2(product);
}

}  // namespace paddle_ops

#else

bool paddle_ops::X86Product::suits(int64_t, int64_t) { return false; }
void paddle_ops::X86Product::multiply(float*, Factor, Factor, int64_t, int64_t, int64_t) {}

#endif  // __x86_64__
