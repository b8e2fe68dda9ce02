// Backward for narrow rows that would leave the other kernels' lanes idle. Threads keep Σ dy·n and
// Σ dy of their columns in registers. A block adds up its teams' sums, and a small second kernel
// those of the blocks.

#include "row_norm/row_norm_backward_chunks.cuh"
#include "row_norm/row_norm_tiles.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kTileBytes = 40 << 10;
constexpr int kStatistics = sizeof(Statistics) / sizeof(float);

template <typename T>
struct Brief {
  Tile<T> s, dy, dsum;
  Tile<float> statistics;
  Tiling tiling;
  Buffer weight;
  float share, weight_offset;
  T* dx;
  T* dresidual;
  // A row for each block: float32, or with one block the gradients themselves.
  Buffer dweight, dbias;
};

template <typename T, bool kCenter>
__global__ void __launch_bounds__(kTileWarps* kWarpSize, 2)
    row_norm_backward_tiles_kernel(const __grid_constant__ Brief<T> args) {
  constexpr int kSums = kCenter ? 2 : 1;  // Σ g·n, then Σ g
  using Sums = TeamSums<kSums>;
  using Values = Spans::Values;
  extern __shared__ __align__(16) char shared[];
  __shared__ typename Sums::Shared exchanged;
  Sums team(exchanged);
  const Spans spans(args.tiling);
  const int width = args.tiling.width;
  Values weight[kMostSpans], dy_times_n[kMostSpans] = {}, dy_sum[kMostSpans] = {};
  const auto prepare = [&] {
    spans.read_parameter<T>(weight, args.weight);
#pragma unroll
    for (Values& values : weight) values += args.weight_offset;
  };
  const auto fetch = [&](char* stage, int64_t row, int count) {
    args.s.fetch(stage, row, count);
    args.dy.fetch(stage, row, count);
    args.dsum.fetch(stage, row, count);
    args.statistics.fetch(stage, row, count);
  };
  args.tiling.for_each_tile(shared, fetch, prepare, [&](char* stage, int64_t row, int count) {
    const T* const s = args.s.at(stage, row) + spans.first();
    const T* const dy = args.dy.at(stage, row) + spans.first();
    const T* const dsum = args.dsum.at(stage, row) + spans.first();
    const auto* const saved = reinterpret_cast<const Statistics*>(args.statistics.at(stage, row));
#pragma unroll 1
    for (int first = threadIdx.y * kBatch; first < count; first += blockDim.y * kBatch) {
      const int left = count - first;
      const auto read = [&](const T* from, const Tile<T>& tile, int span, int r) {
        return spans.read(from + (first + r) * tile.pitch(), span);
      };
      Statistics statistics[kBatch];
#pragma unroll
      for (int r = 0; r < kBatch; ++r) statistics[r] = saved[first + r];
      const auto normalised = [&](int span, int r) {
        const Statistics& row = statistics[r];
        const Values values = read(s, args.s, span, r);
        return Values::from([&](int i) {
          return kCenter ? fmaf(values[i] - row.pivot, row.rstd, row.remainder)
                         : values[i] * row.rstd;
        });
      };

      // With g the gradient of n, dx is rstd·(g − mean(g) − n·mean(g·n)).
      Values dx[kMostSpans][kBatch];
      Floats<Sums::kTerms> terms = {};
      spans.for_each([&](int span, int r) {
        const Values n = spans.zero_outside(normalised(span, r), span);
        const Values incoming = read(dy, args.dy, span, r);
#pragma unroll
        for (int i = 0; i < kInSpan; ++i) {
          const float g = dx[span][r][i] = __fmul_rn(incoming[i], weight[span][i]);
          terms[r * kSums] = fmaf(g, n[i], terms[r * kSums]);
          if (kCenter) terms[r * kSums + 1] += g;
          if (r > 0 && r >= left) continue;
          dy_times_n[span][i] += incoming[i] * n[i];
          if (kCenter) dy_sum[span][i] += incoming[i];
        }
      });
      const float mean = __fmul_rn(team.total(terms), -args.share);
      const auto slope = Floats<kBatch>::from([&](int r) { return Sums::of(mean, r); });
      const auto intercept =
          Floats<kBatch>::from([&](int r) { return kCenter ? Sums::of(mean, r, 1) : 0; });
      spans.for_each([&](int span, int r) {
        const Values n = normalised(span, r);
        dx[span][r] = Values::from([&](int i) {
          const float uncentered = fmaf(n[i], slope[r], dx[span][r][i]);
          return __fmul_rn(kCenter ? uncentered + intercept[r] : uncentered, statistics[r].rstd);
        });
      });
      if (args.dsum)
        spans.for_each([&](int span, int r) { dx[span][r] += read(dsum, args.dsum, span, r); });
      const Results<T> results(args.tiling, shared, row + first, left);
      results.put(spans, [&](int span, int r) { return narrow<T>(dx[span][r]); });
      if (args.dx) results.write(args.dx);
      if (args.dresidual) results.write(args.dresidual);
    }
  });

  // The stages have room for a row of floats from each team.
  const auto add_teams = [&](const Values(&own)[kMostSpans], Buffer to) {
    if (!to) return;
    float* const sums = reinterpret_cast<float*>(shared);
    __syncthreads();
    spans.for_each<1>([&](int span, int) {
      spans.write(sums + threadIdx.y * width + spans.first(), span, narrow<float>(own[span]));
    });
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < width; i += blockDim.x * blockDim.y) {
      float total = 0;
#pragma unroll 4
      for (int y = 0; y < blockDim.y; ++y) total += sums[y * width + i];
      store_element(to, blockIdx.x * width + i, total);
    }
  };
  add_teams(dy_times_n, args.dweight);
  if (kCenter) add_teams(dy_sum, args.dbias);
}

template <typename T, bool kCenter>
void launch_tiles(const RowNormBackward& args, const Gpu& gpu) {
  const int width = args.width, inputs = args.dsum ? 3 : 2;
  Tiling tiling(args, sizeof(T), inputs, kTileBytes, gpu);
  const Tile<T> s(args.s, width, tiling, 0, inputs), dy(args.dy, width, tiling, 1, inputs),
      dsum(args.dsum, width, tiling, 2, inputs);
  const Rows saved{args.statistics, kStatistics, args.statistics.as<Statistics>() + args.rows};
  const Tile<float> statistics(saved, kStatistics, tiling, 0, kTileWarps);

  const auto kernel = row_norm_backward_tiles_kernel<T, kCenter>;
  Launch shape{1, tiling.block(), tiling.shared_bytes()};
  const int turns = ceil_div(tiling.tiles(), resident_blocks(kernel, gpu, shape));
  const int parts = ceil_div(tiling.tiles(), turns);  // so that all blocks end together
  shape.grid = parts;
  const auto parts_of = [&](const Buffer& gradient) {
    return !gradient || parts == 1 ? gradient : Buffer{gpu.scratch<float>(parts * width)};
  };
  const Brief<T> brief{s,
                       dy,
                       dsum,
                       statistics,
                       tiling,
                       args.weight,
                       1.f / width,
                       float(args.weight_offset),
                       args.dx.as<T>(),
                       args.dresidual.as<T>(),
                       parts_of(args.dweight),
                       parts_of(args.dbias)};
  launch(kernel, gpu, shape, brief);
  if (parts == 1) return;
  sum_partials(gpu, {{brief.dweight.template as<float>(), args.dweight, width, parts},
                     {brief.dbias.template as<float>(), args.dbias, width, parts}});
}

}  // namespace

bool suits_tiles(const RowNormBackward& args) {
  if (args.modulated || args.s.dtype != args.dy.dtype || (args.dbias && !args.center)) return false;
  const int64_t bytes = args.width * size_of(args.dy.dtype);
  if (!has_aligned_inputs(args)) return is_narrow(bytes, kChunksPerWarp * kChunkBytes);
  // Other aligned rows are faster in the general kernel, or in teams.
  return bytes > kChunkBytes / 2 && bytes < kChunkBytes && is_narrow(bytes, kChunkBytes);
}

void backward_by_tiles(const RowNormBackward& args, const Gpu& gpu) {
  dispatch_float(args.dy.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    args.center ? launch_tiles<T, true>(args, gpu) : launch_tiles<T, false>(args, gpu);
  });
}

}  // namespace paddle_ops
