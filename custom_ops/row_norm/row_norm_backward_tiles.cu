// Backward for narrow rows that would leave the other kernels' lanes idle. Threads keep Σ dy·n and
// Σ dy of their columns in registers. A block adds up its teams' sums, and a small second kernel
// those of the blocks. With modulation for each token, there is nothing to add up.

#include "row_norm/row_norm_backward_chunks.cuh"
#include "row_norm/row_norm_batch.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kStatistics = sizeof(Statistics) / sizeof(float);

// The last three come in tiles only if each token has its own.
enum Input { kS, kDy, kDsum, kWeight, kBias, kGate, kInputs };

template <typename T>
struct Brief {
  Tiling tiling;
  Tile<float> statistics;
  Rows weight, gate;
  float share, weight_offset;
  T* dx;
  T* dresidual;
  // A row for each block: float32, or with one to a sample the gradients themselves.
  Buffer dweight, dbias, dgate;
  Rows bias;
  Tiles<T, kInputs> tiles;
};

// Adds up the teams' Σ dy·n and Σ dy, from which every parameter's gradient follows. The stages
// have room for both.
template <bool kCenter, bool kMayGate, typename T, int kLanes, int kSpans>
__device__ __forceinline__ void write_sums(const Brief<T>& args, float* shared,
                                           const Spans<kLanes>& spans,
                                           const Floats<kInSpan> (&dy_times_n)[kSpans],
                                           const Floats<kInSpan> (&dy_sum)[kSpans]) {
  const int width = args.tiling.width, second = blockDim.y * width;
  __syncthreads();
  spans.template for_each<1>([&](int span, int) {
    float* const own = shared + threadIdx.y * width + spans.first();
    spans.write(own, span, narrow<float>(dy_times_n[span]));
    if (kCenter) spans.write(own + second, span, narrow<float>(dy_sum[span]));
  });
  __syncthreads();
  const int64_t part = int64_t{blockIdx.x} * gridDim.y + blockIdx.y;
#pragma unroll 1
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < width; i += blockDim.x * blockDim.y) {
    float dweight = 0, dbias = 0;
#pragma unroll 2
    for (int at = i; at < second; at += width) {
      dweight += shared[at];
      if (kCenter) dbias += shared[at + second];
    }
    const auto write = [&](Buffer to, float value) {
      if (to) store_element(to, part * width + i, value);
    };
    if (kMayGate && args.gate) {
      const auto read = [&](const Rows& of) {
        return widen(load<1>(of.row<T>(blockIdx.x) + i))[0];
      };
      const float weight = read(args.weight), bias = read(args.bias), gate = read(args.gate);
      write(args.dgate, (weight + args.weight_offset) * dweight + bias * dbias);
      dweight *= gate;
      dbias *= gate;
    }
    write(args.dweight, dweight);
    if (kCenter) write(args.dbias, dbias);
  }
}

template <typename T, bool kCenter, int kLanes, bool kPerToken>
__global__ void __launch_bounds__(kTileWarps* kWarpSize, 2)
    row_norm_backward_tiles_kernel(const __grid_constant__ Brief<T> args) {
  constexpr int kSums = kCenter ? 2 : 1;  // Σ g·n, then Σ g
  using Sums = TeamSums<kLanes, kSums>;
  using Values = Floats<kInSpan>;
  constexpr int kSpans = most_spans(kLanes);
  constexpr bool kMayGate = kCenter && kLanes == kWarpSize;
  extern __shared__ __align__(16) char shared[];
  __shared__ typename Sums::Shared exchanged;
  Sums team(exchanged);
  const Spans<kLanes> spans(args.tiling);
  Values multiplier[kSpans];  // gate·(weight + offset)
  Values dy_times_n[kSpans] = {}, dy_sum[kSpans] = {};
  const auto prepare = [&] {
    if (kPerToken) return;
    Values gate[kSpans];
    with_parameter_type<T>(args.weight.dtype, [&](auto tag) {
      spans.read_parameter(multiplier, tag, args.weight);
      if (kMayGate) spans.read_parameter(gate, tag, args.gate, 1);
    });
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      multiplier[span] += args.weight_offset;
      if (kMayGate) multiplier[span] *= gate[span];
    }
  };
  const auto fetch = [&](char* stage, int64_t row, int count) {
    args.tiles.fetch(kPerToken ? kInputs : kWeight, stage, row, count);
    args.statistics.fetch(stage, row, count);
  };
  args.tiling.for_each_tile(shared, fetch, prepare, [&](char* stage, int64_t row, int count) {
    const auto reader = [&](Input input) { return spans.reader(args.tiles[input], stage, row); };
    const auto s = reader(kS), dy = reader(kDy), dsum = reader(kDsum);
    const auto weights = reader(kWeight), biases = reader(kBias), gates = reader(kGate);
    const auto* const saved = reinterpret_cast<const Statistics*>(args.statistics.at(stage, row));
    for_each_batch(count, [&](int first, int left) {
      const auto weight = [&](int span, int r) {
        return weights(span, first + r) + args.weight_offset;
      };
      const auto gated = [&](const Values& values, int span, int r) {
        return values * (args.gate ? gates(span, first + r) : Values::filled(1));
      };
      Statistics statistics[kBatch];
#pragma unroll
      for (int r = 0; r < kBatch; ++r) statistics[r] = saved[first + r];
      const auto normalised = [&](int span, int r) {
        const Statistics& row = statistics[r];
        const Values values = s(span, first + r);
        return Values::from([&](int i) {
          return kCenter ? fmaf(values[i] - row.pivot, row.rstd, row.remainder)
                         : values[i] * row.rstd;
        });
      };

      // With g the gradient of n, dx is rstd·(g − mean(g) − n·mean(g·n)).
      Values dx[kSpans][kBatch];
      Floats<Sums::kTerms> terms = {};
      spans.for_each([&](int span, int r) {
        const Values n = spans.zero_outside(normalised(span, r), span);
        const Values incoming = dy(span, first + r);
        const Values factor = kPerToken ? gated(weight(span, r), span, r) : multiplier[span];
#pragma unroll
        for (int i = 0; i < kInSpan; ++i) {
          const float g = dx[span][r][i] = __fmul_rn(incoming[i], factor[i]);
          terms[r * kSums] = fmaf(g, n[i], terms[r * kSums]);
          if (kCenter) terms[r * kSums + 1] += g;
          if (r >= left) continue;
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
      if (!kPerToken && args.tiles[kDsum])
        spans.for_each([&](int span, int r) { dx[span][r] += dsum(span, first + r); });
      const Results<T> results(args.tiling, shared, row + first, left);
      results.put(spans, [&](int span, int r) { return narrow<T>(dx[span][r]); });
      if (args.dx) results.write(args.dx);
      if constexpr (kPerToken) {
        const auto write = [&](Buffer to, auto&& values) {
          if (!to) return;
          meet_team<kLanes>();
          results.put(spans, [&](int span, int r) {
            return narrow<T>(values(dy(span, first + r), span, r));
          });
          results.write(to.as<T>());
        };
        write(args.dbias, gated);
        write(args.dweight, [&](const Values& incoming, int span, int r) {
          return gated(incoming, span, r) * normalised(span, r);
        });
        write(args.dgate, [&](const Values& incoming, int span, int r) {
          return incoming * (weight(span, r) * normalised(span, r) + biases(span, first + r));
        });
      } else if (args.dresidual) {
        results.write(args.dresidual);
      }
    });
  });
  if (!kPerToken && (args.dweight || args.dbias || args.dgate))
    write_sums<kCenter, kMayGate>(args, reinterpret_cast<float*>(shared), spans, dy_times_n,
                                  dy_sum);
}

template <typename T, bool kCenter, int kLanes, bool kPerToken>
void launch_tiles(const RowNormBackward& args, const Gpu& gpu) {
  const int width = args.width;
  using All = Tiles<T, kInputs>;
  typename All::Inputs inputs = {args.s, args.dy, args.dsum};
  if (kPerToken)
    inputs = {args.s, args.dy, Rows(), args.weight, args.dgate ? args.bias : Rows(), args.gate};
  // The more work a tile takes, the larger it is best.
  constexpr int kTileBytes = (kPerToken ? 52 : kCenter ? 40 : 30) << 10;
  Tiling tiling(args, kLanes, sizeof(T), All::count_present(inputs), kTileBytes, gpu);
  const All tiles(inputs, tiling);
  const Rows saved{args.statistics, kStatistics, args.statistics.as<Statistics>() + args.rows};
  const Tile<float> statistics(saved, kStatistics, tiling, 0, kTileWarps);

  const auto kernel = row_norm_backward_tiles_kernel<T, kCenter, kLanes, kPerToken>;
  Launch shape{1, tiling.block(), tiling.shared_bytes()};
  const int samples = tiling.samples, parts = tiling.parts(resident_blocks(kernel, gpu, shape));
  shape.grid = dim3(samples, parts);
  const bool in_parts = !kPerToken && parts > 1;
  const auto parts_of = [&](const Buffer& gradient) {
    return gradient && in_parts ? Buffer{gpu.scratch<float>(samples * parts * width)} : gradient;
  };
  const Brief<T> brief{tiling,
                       statistics,
                       args.weight,
                       args.gate,
                       1.f / width,
                       float(args.weight_offset),
                       args.dx.as<T>(),
                       args.dresidual.as<T>(),
                       parts_of(args.dweight),
                       parts_of(args.dbias),
                       parts_of(args.dgate),
                       args.bias,
                       tiles};
  launch(kernel, gpu, shape, brief);
  if (!in_parts) return;
  const auto sum_of = [&](const Buffer& partials, const Buffer& gradient) {
    return PartialSum{partials.as<float>(), gradient, width, parts, samples};
  };
  sum_partials(gpu, {sum_of(brief.dweight, args.dweight), sum_of(brief.dbias, args.dbias),
                     sum_of(brief.dgate, args.dgate)});
}

}  // namespace

bool suits_tiles(const RowNormBackward& args) {
  if (args.s.dtype != args.dy.dtype || (args.dbias && !args.center)) return false;
  const int64_t bytes = args.width * size_of(args.dy.dtype);
  if (!has_aligned_inputs(args)) return is_narrow(bytes, kChunksPerWarp * kChunkBytes);
  // Other aligned rows are faster in the general kernel, or in teams.
  return bytes > kChunkBytes / 2 && bytes < kChunkBytes && is_narrow(bytes, kChunkBytes);
}

void backward_by_tiles(const RowNormBackward& args, const Gpu& gpu) {
  dispatch_tiles(args, args.dy.dtype, [&](auto tag, auto center, auto lanes, auto per_token) {
    using T = typename decltype(tag)::type;
    launch_tiles<T, center.value, lanes.value, per_token.value>(args, gpu);
  });
}

}  // namespace paddle_ops
