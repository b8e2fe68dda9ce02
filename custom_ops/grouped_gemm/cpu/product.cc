// The CPU kernels. Threads share out the tiles, and each tile is one matrix product.
#include "common/call.h"
#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "common/gemm/schedule.h"
#include "grouped_gemm/args.h"
#include "grouped_gemm/cpu/x86_product.h"

namespace paddle_ops {
namespace {

template <typename Real>
Operand as_matrix(Real* data, int64_t rows, int64_t columns) {
  return {{data, kDTypeOf<Real>}, "a matrix", true, false, false, {rows, columns}, {columns, 1}};
}

// Presents one matrix after another as BLAS takes them: contiguous, and of type Real.
template <typename Real>
class MatrixReader {
 public:
  Operand read(Buffer from, int64_t row_stride, int64_t rows, int64_t columns) {
    if (from.dtype == kDTypeOf<Real> && row_stride == columns) {
      return as_matrix(from.as<Real>(), rows, columns);
    }
    Real* copy = staging_.target({}, rows * columns);
    for (int64_t row = 0; row < rows; ++row) {
      widen(copy + row * columns, from + row * row_stride, columns);
    }
    return as_matrix(copy, rows, columns);
  }

 private:
  Staging<Real> staging_;
};

// One thread's means to compute tiles that span all N columns.
template <typename Real>
class TileWorker {
 public:
  TileWorker(const GroupedGemm& gemm, Call& call) : gemm_(gemm), call_(call) {}

  void compute(const Tile& tile) {
    const int64_t n = gemm_.n, count = tile.rows * n;
    const Buffer out = gemm_.out + ((trans_lhs_ ? tile.group * gemm_.k : 0) + tile.row) * n;
    Real* sums = results_.target(out, count);
    if (tile.depth > 0) {
      multiply(sums, tile);
    } else {
      std::fill_n(sums, count, 0);
    }
    if (gemm_.bias && tile.group < gemm_.groups.count) {
      const Real* bias = biases_.read(gemm_.bias + tile.group * n, n);
      for (Real* row = sums; row < sums + count; row += n) {
#pragma omp simd
        for (int64_t i = 0; i < n; ++i) row[i] += bias[i];
      }
    }
    results_.commit(out, count);
  }

 private:
  void multiply(Real* sums, const Tile& tile) {
    const Operand lhs = left(tile), rhs = right(tile);
    if constexpr (std::is_same_v<Real, float>) {
      if (X86Product::suits(tile.rows, gemm_.n)) {
        return product_.multiply(sums, {lhs.as<float>(), trans_lhs_},
                                 {rhs.as<float>(), !trans_rhs_}, tile.rows, gemm_.n, tile.depth);
      }
    }
    call_.cpu_matmul(as_matrix(sums, tile.rows, gemm_.n), lhs, rhs, trans_lhs_, trans_rhs_);
  }

  Operand left(const Tile& tile) {
    const int64_t stride = gemm_.lhs.row_stride;
    if (!trans_lhs_) return lhs_.read(gemm_.lhs + tile.row * stride, stride, tile.rows, tile.depth);
    return lhs_.read(gemm_.lhs + (tile.start * stride + tile.row), stride, tile.depth, tile.rows);
  }

  Operand right(const Tile& tile) {
    const int64_t stride = gemm_.rhs.row_stride;
    const Buffer first = gemm_.rhs + (tile.group * gemm_.rhs.group_stride + tile.start * stride);
    return trans_rhs_ ? rhs_.read(first, stride, gemm_.n, tile.depth)
                      : rhs_.read(first, stride, tile.depth, gemm_.n);
  }

  const GroupedGemm& gemm_;
  Call& call_;
  const bool trans_lhs_ = gemm_.form == Form::kTransposedLhs;
  const bool trans_rhs_ = gemm_.form == Form::kTransposedRhs;
  MatrixReader<Real> lhs_, rhs_;
  Staging<Real> results_, biases_;
  X86Product product_;
};

template <typename Real>
void grouped_gemm(const GroupedGemm& gemm, Call& call) {
  // Tall enough that the packing of rhs, once for each tile, is a small part of the work.
  constexpr int kTileRows = 512;
  const Schedule schedule(gemm, {kTileRows, static_cast<int>(gemm.n), 16, 1});
  std::vector<Tile> tiles;
  for (int group = 0, row = 0; group <= schedule.groups; ++group) {
    const int size = group < schedule.groups ? gemm.groups.host_sizes[group] : schedule.m - row;
    for (int index = 0; index < schedule.tiles_of(group, size); ++index) {
      tiles.push_back(schedule.tile(tiles.size(), index, group, row, size));
    }
    row += size;
  }
  const int64_t count = tiles.size(), products = gemm.groups.rows * gemm.k * gemm.n;
  // Eight multiply-adds take about as long as one element of a memory-bound kernel.
  run_on_threads(count, ceil_div(products, 8 * count), [&](int64_t begin, int64_t end) {
    TileWorker<Real> worker(gemm, call);
    for (int64_t i = begin; i < end; ++i) worker.compute(tiles[i]);
  });
}

template <typename Real>
void group_sum(const GroupSum& sum) {
  constexpr int64_t kRun = 512;  // columns to a task
  const int64_t groups = sum.groups.count, runs = ceil_div(sum.columns, kRun);
  std::vector<int64_t> first_row(groups + 1);
  for (int64_t g = 0; g < groups; ++g) first_row[g + 1] = first_row[g] + sum.groups.host_sizes[g];

  const int64_t elements_each = ceil_div(sum.groups.rows * sum.columns, groups * runs);
  parallel_for(groups * runs, elements_each, [&](int64_t begin, int64_t end) {
    Staging<Real> staging;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / runs, column = task % runs * kRun;
      const int64_t count = std::min(kRun, sum.columns - column);
      double totals[kRun] = {};
      for (int64_t row = first_row[group]; row < first_row[group + 1]; ++row) {
        const Real* values =
            staging.read(sum.values + (row * sum.values.row_stride + column), count);
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) totals[i] += values[i];
      }
      narrow(sum.out + (group * sum.columns + column), totals, count);
    }
  });
}

}  // namespace

void grouped_gemm_cpu(const GroupedGemm& gemm, Call& call) {
  const bool doubles = gemm.lhs.dtype == DType::kFloat64 || gemm.rhs.dtype == DType::kFloat64;
  doubles ? grouped_gemm<double>(gemm, call) : grouped_gemm<float>(gemm, call);
}

void group_sum_cpu(const GroupSum& sum) {
  dispatch_real(sum.values.dtype, [&](auto tag) { group_sum<typename decltype(tag)::type>(sum); });
}

}  // namespace paddle_ops
