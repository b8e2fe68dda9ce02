// Forward for narrow rows that are not aligned. Threads keep the parameters of their columns in
// registers.

#include "row_norm/row_norm_tiles.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kTileBytes = 20 << 10;

template <typename T>
struct Brief {
  Tile<T> x, residual;
  Tiling tiling;
  Buffer weight, bias;
  float share, epsilon, weight_offset;
  T* y;
  T* sum;
  Statistics* statistics;
};

template <typename T, bool kCenter>
__global__ void __launch_bounds__(kTileWarps* kWarpSize, 2)
    row_norm_forward_tiles_kernel(const __grid_constant__ Brief<T> args) {
  constexpr int kSums = kCenter ? 2 : 1;  // Σ s², then Σ s
  using Sums = TeamSums<kSums>;
  using Values = Spans::Values;
  extern __shared__ __align__(16) char shared[];
  __shared__ typename Sums::Shared exchanged;
  Sums team(exchanged);
  const Spans spans(args.tiling);
  Values weight[kMostSpans], bias[kMostSpans];
  const auto prepare = [&] {
    spans.read_parameter<T>(weight, args.weight);
    if (kCenter) spans.read_parameter<T>(bias, args.bias);
#pragma unroll
    for (Values& values : weight) values += args.weight_offset;
  };
  const auto fetch = [&](char* stage, int64_t row, int count) {
    args.x.fetch(stage, row, count);
    args.residual.fetch(stage, row, count);
  };
  args.tiling.for_each_tile(shared, fetch, prepare, [&](char* stage, int64_t row, int count) {
    const T* const x = args.x.at(stage, row) + spans.first();
    const T* const residual = args.residual.at(stage, row) + spans.first();
#pragma unroll 1
    for (int first = threadIdx.y * kBatch; first < count; first += blockDim.y * kBatch) {
      const int left = count - first;
      const Results<T> results(args.tiling, shared, row + first, left);
      Values s[kMostSpans][kBatch];
      spans.for_each([&](int span, int r) {
        s[span][r] = spans.read(x + (first + r) * args.x.pitch(), span);
      });
      if (args.residual) {
        meet_team();
        results.put(spans, [&](int span, int r) {
          const auto rounded = narrow<T>(
              s[span][r] + spans.read(residual + (first + r) * args.residual.pitch(), span));
          s[span][r] = widen(rounded);
          return rounded;
        });
        results.write(args.sum);
      }

      // Each lane gets the means of one row.
      const int own_row = threadIdx.x % kWarpSize / Sums::kLanesPerRow;
      const auto measure = [&]() -> Floats<2> {
        Floats<Sums::kTerms> terms = {};
        spans.for_each([&](int span, int r) {
#pragma unroll
          for (int i = 0; i < kInSpan; ++i) {
            terms[r * kSums] = fmaf(s[span][r][i], s[span][r][i], terms[r * kSums]);
            if (kCenter) terms[r * kSums + 1] += s[span][r][i];
          }
        });
        const float mean = __fmul_rn(team.total(terms), args.share);
        if (!kCenter) return {0, mean};
        return {Sums::of(mean, own_row, 1), Sums::of(mean, own_row, 0)};
      };
      Floats<2> means = measure();
      float pivot = 0;
      const bool cancels = kCenter && own_row < left && variance_cancels(means);
      if (kCenter && __builtin_expect(__any_sync(kAllLanes, cancels), 0)) {
        if (cancels) pivot = means[0];  // the other rows get the same sums again
        const auto pivots = Floats<kBatch>::from([&](int r) { return Sums::of(pivot, r); });
        spans.for_each([&](int span, int r) {
          s[span][r] = spans.zero_outside(s[span][r] - pivots[r], span);
        });
        means = measure();
      }
      const Statistics own = Statistics::from(pivot, means[0], means[1], args.epsilon);
      if (args.statistics && threadIdx.x == own_row * Sums::kLanesPerRow && own_row < left)
        args.statistics[row + first + own_row] = own;

      const auto rstd = Floats<kBatch>::from([&](int r) { return Sums::of(own.rstd, r); });
      const auto remainder =
          Floats<kBatch>::from([&](int r) { return kCenter ? Sums::of(own.remainder, r) : 0; });
      results.put(spans, [&](int span, int r) {
        return narrow<T>(Values::from([&](int i) {
          if (!kCenter) return s[span][r][i] * rstd[r] * weight[span][i];
          return fmaf(fmaf(s[span][r][i], rstd[r], remainder[r]), weight[span][i], bias[span][i]);
        }));
      });
      results.write(args.y);
    }
  });
}

template <typename T, bool kCenter>
void launch_tiles(const RowNormForward& args, const Gpu& gpu) {
  const int inputs = args.residual ? 2 : 1;
  Tiling tiling(args, sizeof(T), inputs, kTileBytes, gpu);
  const Tile<T> x(args.x, args.width, tiling, 0, inputs),
      residual(args.residual, args.width, tiling, 1, inputs);
  const auto kernel = row_norm_forward_tiles_kernel<T, kCenter>;
  Launch shape{1, tiling.block(), tiling.shared_bytes()};
  shape.grid = std::min<int64_t>(tiling.tiles(), resident_blocks(kernel, gpu, shape));
  launch(kernel, gpu, shape,
         Brief<T>{x, residual, tiling, args.weight, args.bias, 1.f / args.width,
                  float(args.epsilon), float(args.weight_offset), args.y.as<T>(), args.sum.as<T>(),
                  args.statistics.as<Statistics>()});
}

}  // namespace

bool forward_by_tiles(const RowNormForward& args, const Gpu& gpu) {
  const int size = size_of(args.x.dtype);
  // With a residual, half of the general kernel's vectors keep memory busy.
  const int vectors = args.residual ? kUsualVectors / 2 : kUsualVectors;
  if (!is_narrow(args.width * size, vectors * kWarpSize * 16)) return false;
  if (are_aligned(args.width, 16 / size, {args.x, args.residual, args.weight, args.bias}))
    return false;
  if (args.modulated || args.writes_fp8 || (args.bias && !args.center)) return false;
  if (args.residual && args.residual.dtype != args.x.dtype) return false;
  dispatch_float(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    args.center ? launch_tiles<T, true>(args, gpu) : launch_tiles<T, false>(args, gpu);
  });
  return true;
}

}  // namespace paddle_ops
