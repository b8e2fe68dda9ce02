// To and from codes on the CPU, and the product, which widens a run of each operand at a time.

#include "block_fp8/args.h"
#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "grouped_gemm/args.h"

namespace paddle_ops {
namespace {

// `scale` gives that of a block.
template <typename Scale>
void decode_row(float* to, const uint8_t* codes, int64_t columns, int64_t block, Scale scale) {
  for (int64_t first = 0; first < columns; first += block) {
    const float factor = scale(first / block);
    const int64_t end = std::min(first + block, columns);
#pragma omp simd
    for (int64_t i = first; i < end; ++i) to[i] = decode_fp8(codes[i], Fp8Format::kE4M3) * factor;
  }
}

// The magnitudes' bits are ordered as they are, with NaN highest.
uint32_t largest_bits(const float* values, int64_t count, uint32_t largest) {
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, bit_cast<uint32_t>(values[i]) & 0x7fffffff);
  return largest;
}

struct RowTile {
  int64_t group, row, rows;
};

}  // namespace

void run_cpu(const Quantize& step) {
  const int64_t down = step.blocks_down(), across = step.blocks_across();
  parallel_for(step.matrices * down * across, step.block_rows * step.block_columns,
               [&](int64_t begin, int64_t end) {
                 Staging<float> staging;
                 for (int64_t block = begin; block < end; ++block) {
                   const int64_t matrix = block / across / down,
                                 first = block / across % down * step.block_rows;
                   const int64_t last = std::min(first + step.block_rows, step.rows),
                                 column = block % across * step.block_columns;
                   const int64_t count = std::min(step.block_columns, step.columns - column);
                   const auto read = [&](int64_t row) {
                     return staging.read(
                         step.values + (step.offset(step.values, matrix, row) + column), count);
                   };
                   uint32_t largest = 0;
                   for (int64_t row = first; row < last; ++row)
                     largest = largest_bits(read(row), count, largest);
                   const float scale = block_scale(bit_cast<float>(largest), step.power_of_two);
                   step.scales.at(matrix, block / across % down, block % across) = scale;
                   for (int64_t row = first; row < last; ++row) {
                     narrow_fp8(
                         step.codes.as<uint8_t>() + step.offset(step.codes, matrix, row) + column,
                         read(row), count, {Fp8Format::kE4M3, true, {scale}});
                   }
                 }
               });
}

void run_cpu(const Dequantize& step) {
  parallel_for(step.matrices * step.rows, step.columns, [&](int64_t begin, int64_t end) {
    Staging<float> staging;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t matrix = i / step.rows, row = i % step.rows;
      const Buffer out = step.values + i * step.columns;
      decode_row(staging.target(out, step.columns),
                 step.codes.as<uint8_t>() + step.offset(step.codes, matrix, row), step.columns,
                 step.block_columns, [&](int64_t block) {
                   return step.scales.at(matrix, row / step.block_rows, block);
                 });
      staging.commit(out, step.columns);
    }
  });
}

void fp8_gemm_cpu(const Fp8Gemm& gemm, Call& call) {
  constexpr int64_t kTileRows = 256;
  const int64_t k = gemm.k, across = ceil_div(gemm.n, kScaleBlock);
  std::vector<RowTile> tiles;
  int64_t row = 0;
  for (int64_t group = 0; group < gemm.groups.count; ++group) {
    for (const int64_t end = row + gemm.groups.host_sizes[group]; row < end;
         row += tiles.back().rows) {
      tiles.push_back({group, row, std::min(kTileRows, end - row)});
    }
  }
  memset((gemm.out + row * gemm.n).data, 0,
         (gemm.groups.rows - row) * gemm.n * size_of(gemm.out.dtype));

  parallel_for(tiles.size() * across, kScaleBlock * k, [&](int64_t begin, int64_t end) {
    std::vector<float> lhs, rhs(kScaleBlock * k), sums(kTileRows * kScaleBlock);
    for (int64_t task = begin; task < end; ++task) {
      const RowTile& tile = tiles[task / across];
      const int64_t column = task % across * kScaleBlock,
                    columns = std::min<int64_t>(kScaleBlock, gemm.n - column);
      lhs.resize(tile.rows * k);
      for (int64_t i = 0; i < tile.rows && (task == begin || column == 0); ++i) {
        decode_row(&lhs[i * k], gemm.lhs.as<uint8_t>() + (tile.row + i) * gemm.lhs.row_stride, k,
                   kScaleBlock,
                   [&](int64_t block) { return gemm.lhs_scales.at(0, tile.row + i, block); });
      }
      for (int64_t i = 0; i < columns; ++i) {
        decode_row(
            &rhs[i * k], gemm.rhs.as<uint8_t>() + Blocks::offset(gemm.rhs, tile.group, column + i),
            k, kScaleBlock,
            [&](int64_t block) { return gemm.rhs_scales.at(tile.group, task % across, block); });
      }
      grouped_gemm_cpu({Form::kTransposedRhs,
                        {1, tile.rows, &tile.rows},
                        k,
                        columns,
                        {{lhs.data()}, k},
                        {{rhs.data()}, k},
                        {},
                        {sums.data()}},
                       call);
      for (int64_t i = 0; i < tile.rows; ++i) {
        narrow(gemm.out + ((tile.row + i) * gemm.n + column), &sums[i * columns], columns);
      }
    }
  });
}

}  // namespace paddle_ops
