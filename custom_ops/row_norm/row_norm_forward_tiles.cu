// Forward for narrow rows that are not aligned. Threads keep the parameters of their columns in
// registers, unless each token has its own.

#include "row_norm/row_norm_batch.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

// The last three come in tiles only if each token has its own.
enum Input { kX, kResidual, kWeight, kBias, kGate, kInputs };

template <typename T>
struct Brief {
  Tiling tiling;
  Rows weight, bias, gate;
  DType parameter_dtype;
  float share, epsilon, weight_offset;
  T* y;
  T* sum;
  Statistics* statistics;
  Tiles<T, kInputs> tiles;
};

template <typename T, bool kCenter, int kLanes, bool kPerToken>
__global__ void __launch_bounds__(kTileWarps* kWarpSize, 2)
    row_norm_forward_tiles_kernel(const __grid_constant__ Brief<T> args) {
  constexpr int kSums = kCenter ? 2 : 1;  // Σ s², then Σ s
  using Sums = TeamSums<kLanes, kSums>;
  using Values = Floats<kInSpan>;
  constexpr int kSpans = most_spans(kLanes);
  constexpr bool kMayGate = kCenter && kLanes == kWarpSize;
  extern __shared__ __align__(16) char shared[];
  __shared__ typename Sums::Shared exchanged;
  Sums team(exchanged);
  const Spans<kLanes> spans(args.tiling);
  Values weight[kSpans], bias[kSpans];  // both times the gate
  const auto prepare = [&] {
    if (kPerToken) return;
    Values gate[kSpans];
    with_parameter_type<T>(args.parameter_dtype, [&](auto tag) {
      spans.read_parameter(weight, tag, args.weight);
      if (kCenter) spans.read_parameter(bias, tag, args.bias);
      if (kMayGate) spans.read_parameter(gate, tag, args.gate, 1);
    });
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      weight[span] += args.weight_offset;
      if (kMayGate) weight[span] *= gate[span], bias[span] *= gate[span];
    }
  };
  const auto fetch = [&](char* stage, int64_t row, int count) {
    args.tiles.fetch(kPerToken ? kInputs : kWeight, stage, row, count);
  };
  args.tiling.for_each_tile(shared, fetch, prepare, [&](char* stage, int64_t row, int count) {
    const auto reader = [&](Input input) { return spans.reader(args.tiles[input], stage, row); };
    const auto x = reader(kX), residual = reader(kResidual);
    const auto weights = reader(kWeight), biases = reader(kBias), gates = reader(kGate);
    for_each_batch(count, [&](int first, int left) {
      const Results<T> results(args.tiling, shared, row + first, left);
      Values s[kSpans][kBatch];
      spans.for_each([&](int span, int r) { s[span][r] = x(span, first + r); });
      if (!kPerToken && args.tiles[kResidual]) {
        meet_team<kLanes>();
        results.put(spans, [&](int span, int r) {
          const auto rounded = narrow<T>(s[span][r] + residual(span, first + r));
          s[span][r] = widen(rounded);
          return rounded;
        });
        results.write(args.sum);
      }

      // Each lane gets the means of one row.
      const int own_row = threadIdx.x % kLanes / Sums::kLanesPerRow;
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
        if (!kCenter) return narrow<T>(s[span][r] * rstd[r] * weight[span]);
        const Values gate = kPerToken && args.gate ? gates(span, first + r) : Values::filled(1);
        const Values w =
            kPerToken ? (weights(span, first + r) + args.weight_offset) * gate : weight[span];
        const Values b = kPerToken ? biases(span, first + r) * gate : bias[span];
        return narrow<T>(Values::from(
            [&](int i) { return fmaf(fmaf(s[span][r][i], rstd[r], remainder[r]), w[i], b[i]); }));
      });
      results.write(args.y);
    });
  });
}

template <typename T, bool kCenter, int kLanes, bool kPerToken>
void launch_tiles(const RowNormForward& args, const Gpu& gpu) {
  using All = Tiles<T, kInputs>;
  typename All::Inputs inputs = {args.x, args.residual};
  if (kPerToken) inputs = {args.x, Rows(), args.weight, args.bias, args.gate};
  // An SM holds three blocks of the widest rows, and two of most others.
  const int tile_bytes = (args.width > 1024 ? 20 : 23) << 10;
  Tiling tiling(args, kLanes, sizeof(T), All::count_present(inputs), tile_bytes, gpu);
  const All tiles(inputs, tiling);
  const auto kernel = row_norm_forward_tiles_kernel<T, kCenter, kLanes, kPerToken>;
  Launch shape{1, tiling.block(), tiling.shared_bytes()};
  // With no parameters to keep, shorter-lived blocks are up to 4% faster.
  const int waves = kPerToken ? 4 : 1;
  shape.grid = dim3(tiling.samples, tiling.parts(waves * resident_blocks(kernel, gpu, shape)));
  launch(kernel, gpu, shape,
         Brief<T>{tiling, args.weight, args.bias, args.gate, args.parameter_dtype(args.x.dtype),
                  1.f / args.width, float(args.epsilon), float(args.weight_offset), args.y.as<T>(),
                  args.sum.as<T>(), args.statistics.as<Statistics>(), tiles});
}

}  // namespace

bool forward_by_tiles(const RowNormForward& args, const Gpu& gpu) {
  const int size = size_of(args.x.dtype);
  // With more inputs, half of the general kernel's vectors keep memory busy.
  const int vectors = args.residual || args.modulated ? kUsualVectors / 2 : kUsualVectors;
  if (!is_narrow(args.width * size, vectors * kWarpSize * 16)) return false;
  if (are_aligned(args.width, 16 / size,
                  {args.x, args.residual, args.weight, args.bias, args.gate}))
    return false;
  if (args.writes_fp8 || (args.bias && !args.center)) return false;
  if (args.residual && args.residual.dtype != args.x.dtype) return false;
  if (args.rows / args.rows_per_sample > kMaxBlocks && !args.per_token()) return false;
  dispatch_tiles(args, args.x.dtype, [&](auto tag, auto center, auto lanes, auto per_token) {
    using T = typename decltype(tag)::type;
    launch_tiles<T, center.value, lanes.value, per_token.value>(args, gpu);
  });
  return true;
}

}  // namespace paddle_ops
