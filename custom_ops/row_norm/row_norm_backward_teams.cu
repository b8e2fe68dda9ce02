// Backward for usual widths. A team of warps stays for many rows, and each warp copies its stretch
// of the next ones into a ring of its own while it works. Threads keep Σ dy·n and Σ dy of their
// columns in registers, from which every parameter's gradient follows. A block adds up its teams'
// sums, and a small second kernel those of the blocks.

#include <algorithm>

#include "row_norm/row_norm_backward_exchange.cuh"
#include "row_norm/row_norm_backward_pace.cuh"
#include "row_norm/row_norm_backward_stretch.cuh"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {
namespace {

using Statistics = RowStatistics<float>;

constexpr int kStaticSharedBytes = 6 << 10;  // at least what the kernel declares

// The first needed first. The grid is [block of a cluster, or sample; part].
template <typename T, typename S>
struct Brief {
  int blocks;  // of a team
  int width, rows_per_sample;
  int warp_bytes;
  const Statistics* statistics;
  RingSource<S> s;
  RingSource<T> dy;
  RingSource<S> dsum;
  Rows weight, gate;
  float share, weight_offset;
  Refill refill;              // of unaligned rows
  unsigned turn_nanoseconds;  // of aligned ones
  T* dx;
  S* dresidual;
  // A row for each part of each sample: float32, or with one part the gradients themselves.
  Buffer dweight, dbias, dgate;
  Rows bias;
};

// Where the parts of a warp's shared memory start. At the end, the first two rings hold its sums.
template <typename T, typename S, bool kAligned>
struct WarpMemory {
  static constexpr int N = kVectorLength<T>;
  static constexpr int kDy = Ring<S, N, kAligned>::kBytes;
  static constexpr int kResults = kDy + Ring<T, N, kAligned>::kBytes;
  static constexpr int kDsum = kResults + (kAligned ? 0 : Stretch<S, N, kAligned>::kBytes);

  static int bytes(bool adds) { return kDsum + (adds ? Ring<S, N, kAligned>::kBytes : 0); }
};

__device__ __forceinline__ void copy_float_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

template <typename T, int N>
__device__ __forceinline__ void store_parameter(Buffer to, int64_t i, const Floats<N>& values) {
  if (to.dtype == DType::kFloat32) return store(to.as<float>() + i, narrow<float>(values));
  store(to.as<T>() + i, narrow<T>(values));
}

// A parameter's row, as this thread's vectors of it. The dtype is decided once, so that all the
// loads are in flight together.
template <typename T, bool kAligned, int N>
__device__ __forceinline__ void read_vectors(Floats<N> (&vectors)[kChunksPerWarp], Buffer row,
                                             int first, int width) {
  const auto read_all = [&](const auto* from) {
    using P = std::decay_t<decltype(*from)>;
#pragma unroll
    for (int c = 0; c < kChunksPerWarp; ++c) {
      const int at = c * kWarpSize * N, left = width - first - at;
      const auto element = [&](int i) {
        return widen(i < left ? load<1>(from + at + i) : Packed<P, 1>{})[0];
      };
      vectors[c] = kAligned ? widen(left > 0 ? load<N>(from + at) : Packed<P, N>{})
                            : Floats<N>::from(element);
    }
  };
  row.dtype == DType::kFloat32 ? read_all(row.as<float>() + first) : read_all(row.as<T>() + first);
}

template <typename T, typename S, bool kCenter, bool kAligned>
__global__ void __launch_bounds__(kTeamBlockWarps* kWarpSize)
    row_norm_backward_teams_kernel(const __grid_constant__ Brief<T, S> args) {
  constexpr int N = kVectorLength<T>, kChunk = kWarpSize * N, kStretch = kChunksPerWarp * kChunk;
  using Gradient = ChunkGradient<N, kCenter>;
  using Memory = WarpMemory<T, S, kAligned>;
  extern __shared__ __align__(128) char shared[];
  __shared__ typename TeamExchange<Gradient>::Shared exchanged;
  // These are copied ahead too: under load, one trip to memory takes longer than a row.
  __shared__ float4 all_statistics[kTeamBlockWarps][kRingStages];

  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int block_warp = threadIdx.y * warps + threadIdx.x / kWarpSize;
  const int team_warp = (args.blocks > 1 ? blockIdx.x * warps : 0) + threadIdx.x / kWarpSize;
  const int sample = args.blocks > 1 ? 0 : blockIdx.x;
  const int start = same_in_warp(team_warp * kStretch);
  const int columns = same_in_warp(min(max(args.width - start, 0), kStretch));
  const auto has = [&](int chunk) { return chunk * kChunk + lane * N < columns; };
  char* const own = same_in_warp(shared + block_warp * args.warp_bytes);
  float4* const statistics = same_in_warp(all_statistics[block_warp]);
  const bool adds = args.dsum.first;

  // All teams sweep a sample together. A run of rows for each is 3% slower.
  const int step = gridDim.y * blockDim.y, end = (sample + 1) * args.rows_per_sample;
  int row = same_in_warp(sample * args.rows_per_sample + blockIdx.y * blockDim.y + threadIdx.y);
  Ring<S, N, kAligned> s(args.s, own, row, start, columns);
  Ring<T, N, kAligned> dy(args.dy, own + Memory::kDy, row, start, columns);
  Ring<S, N, kAligned> dsum(args.dsum, own + Memory::kDsum, row, start, columns);
  const auto fetch = [&](int row, int stage) {
    s.fetch(stage, row < end);
    dy.fetch(stage, row < end);
    if (adds) dsum.fetch(stage, row < end);
    if (lane < 3 && row < end)
      copy_float_async(&statistics[stage].x + lane, &args.statistics[row].pivot + lane);
    commit_copies();
  };

  Timetable timetable(kAligned ? args.turn_nanoseconds : 0);
  // gate·(weight + offset). It is read after the first row, so as not to queue behind them all.
  Floats<N> multiplier[kChunksPerWarp] = {};
#pragma unroll 1
  for (int stage = 0; stage < kRingStages; ++stage) {
    fetch(row + stage * step, stage);
    if (stage == 0 && args.weight)
      read_vectors<T, kAligned>(multiplier, args.weight.row(sample), start + lane * N, args.width);
  }
  const TeamExchange<Gradient> exchange(exchanged, args.blocks, team_warp);
#pragma unroll
  for (int c = 0; c < kChunksPerWarp; ++c) {
    multiplier[c] += args.weight_offset;
    if (kCenter && kAligned && args.gate && has(c))
      multiplier[c] *=
          widen(load<N>(args.gate.template row<T>(sample) + start + c * kChunk + lane * N));
  }

  Floats<N> dy_times_n[kChunksPerWarp] = {}, dy_sum[kChunksPerWarp] = {};
  for (unsigned turn = 0; row < end; row += step, ++turn) {
    const int stage = turn % kRingStages;
    wait_for_copies<kRingStages - 1>();
    __syncwarp();
    s.pad(stage);
    dy.pad(stage);
    const float4 saved = statistics[stage];
    Gradient gradient({saved.x, saved.y, saved.z});
#pragma unroll
    for (int c = 0; c < kChunksPerWarp; ++c) {
      const Floats<N> incoming = dy.read(stage, c);
      const Floats<N> n = gradient.take(c, has(c), s.read(stage, c), incoming, multiplier[c]);
      dy_times_n[c] += incoming * n;
      if (kCenter) dy_sum[c] += incoming;
    }
    exchange.post(turn, gradient);
#pragma unroll
    for (int c = 0; c < kChunksPerWarp && adds; ++c) gradient.add(c, dsum.read(stage, c));
    __syncwarp();
    const Refill refill = kAligned ? timetable.next_refill() : args.refill;
    if (refill == Refill::kOnArrival) wait_for_copies<0>();
    if (refill != Refill::kAfterWriting) fetch(row + kRingStages * step, stage);

    exchange.collect(turn, gradient, args.share);
    Floats<N> dx[kChunksPerWarp];
#pragma unroll
    for (int c = 0; c < kChunksPerWarp; ++c) dx[c] = gradient.dx(c);
    const auto write = [&](auto* to) {
      const Stretch<std::decay_t<decltype(*to)>, N, kAligned> stretch(columns);
      if (to) stretch.write(to + start + int64_t{row} * args.width, own + Memory::kResults, dx);
    };
    write(args.dx);
    write(args.dresidual);
    if (refill == Refill::kAfterWriting) fetch(row + kRingStages * step, stage);
  }

  __syncwarp();
#pragma unroll
  for (int c = 0; c < kChunksPerWarp; ++c) {
    float* to = reinterpret_cast<float*>(own) + c * kChunk + lane * N;
    store(to, narrow<float>(dy_times_n[c]));
    if (kCenter) store(to + kStretch, narrow<float>(dy_sum[c]));
  }
  __syncthreads();
  // The warps that had this stretch share its columns.
  constexpr int M = kAligned ? 4 : 1;
  const int64_t part = int64_t{sample} * gridDim.y + blockIdx.y;
#pragma unroll 1
  for (int i = (threadIdx.y * kWarpSize + lane) * M; i < columns; i += blockDim.y * kWarpSize * M) {
    Floats<M> dweight = {}, dbias = {};
#pragma unroll 2
    for (int warp = threadIdx.x / kWarpSize; warp < blockDim.y * warps; warp += warps) {
      const float* from = reinterpret_cast<const float*>(shared + warp * args.warp_bytes) + i;
      dweight += widen(load<M>(from));
      if (kCenter) dbias += widen(load<M>(from + kStretch));
    }
    const int64_t at = part * args.width + start + i;
    if (kCenter && kAligned && args.gate) {
      const auto read = [&](const Rows& of) {
        return widen(load<M>(of.row<T>(sample) + start + i));
      };
      const Floats<M> weight = read(args.weight) + args.weight_offset, gate = read(args.gate);
      const Floats<M> dgate = weight * dweight + read(args.bias) * dbias;
      if (args.dgate) store_parameter<T>(args.dgate, at, dgate);
      dweight *= gate;
      dbias *= gate;
    }
    if (args.dweight) store_parameter<T>(args.dweight, at, dweight);
    if (kCenter && args.dbias) store_parameter<T>(args.dbias, at, dbias);
  }
  exchange.close();
}

template <typename T, typename S, bool kCenter, bool kAligned>
struct Variant {
  static constexpr auto kKernel = row_norm_backward_teams_kernel<T, S, kCenter, kAligned>;

  const RowNormBackward& args;
  const Gpu& gpu;
  const int blocks = ceil_div(warps_in_row(args), kTeamBlockWarps);  // of a team
  const int warps = ceil_div(warps_in_row(args), blocks);            // of a team, in each block

  const int64_t row_bytes = args.width * (sizeof(T) + sizeof(S) * (args.dsum ? 2 : 1));  // read
  const int warp_bytes = WarpMemory<T, S, kAligned>::bytes(bool(args.dsum));
  const int warps_that_fit = (gpu.shared_bytes_per_block - kStaticSharedBytes) / warp_bytes;
  const int most_teams = std::min(warps_that_fit, kTeamBlockWarps) / warps;

  Launch shape(int teams, dim3 grid = 1) const {
    return {grid, dim3(warps * kWarpSize, teams), size_t(teams * warps * warp_bytes), blocks};
  }

  // Part of a card may have no room for a large cluster.
  bool can_run() const {
    return most_teams > 0 && (blocks == 1 || resident_blocks(kKernel, gpu, shape(1)) > 0);
  }

  int teams_for(int rows, int samples) const {
    // Short-lived blocks hide each other's start and end, if an SM holds several.
    const int sharing = std::min(ceil_div(samples, gpu.sm_count), 4);
    int most = std::max(most_teams / sharing, 1);
    // On long runs, it is 1% faster to leave out half of the teams if the rest keep memory busy.
    const int turns = args.rows / (most * gpu.sm_count);
    if (turns >= 24 && refill_for(most / 2 * row_bytes, turns, gpu) != Refill::kAtOnce) most /= 2;
    // If a block has a team for each row, no second kernel is needed.
    return rows <= most ? rows : std::clamp<int>(args.rows / gpu.sm_count, 1, most);
  }

  void run() const {
    const int rows = args.rows_per_sample, samples = args.rows / rows;
    const int teams = teams_for(rows, samples);
    // Each block leaves a row of partial sums, so an SM gets only one.
    const int room = blocks == 1 ? gpu.sm_count
                                 : std::min(gpu.sm_count, resident_blocks(kKernel, gpu, shape(1)));
    int parts = std::clamp(room / blocks / samples, 1, ceil_div(rows, teams));
    const int turns = ceil_div(rows, teams * parts);
    parts = ceil_div(rows, teams * turns);  // so that all blocks end together
    const int64_t written =
        args.width * (sizeof(T) * bool(args.dx) + sizeof(S) * bool(args.dresidual));
    const int64_t turn_bytes = (row_bytes + written) * teams * parts * samples;

    const auto parts_of = [&](const Buffer& gradient) {
      if (!gradient || parts == 1) return gradient;
      return Buffer{gpu.scratch<float>(args.width * samples * parts)};
    };
    const Brief<T, S> brief{blocks,
                            int(args.width),
                            rows,
                            warp_bytes,
                            args.statistics.as<Statistics>(),
                            {args.s, parts * teams},
                            {args.dy, parts * teams},
                            {args.dsum, parts * teams},
                            args.weight,
                            args.gate,
                            1.f / args.width,
                            float(args.weight_offset),
                            refill_for(teams * row_bytes / blocks, turns, gpu),
                            Timetable::nanoseconds_a_turn(turn_bytes, turns, gpu),
                            args.dx.as<T>(),
                            args.dresidual.as<S>(),
                            parts_of(args.dweight),
                            parts_of(args.dbias),
                            parts_of(args.dgate),
                            args.bias};
    launch(kKernel, gpu, shape(teams, dim3(samples * blocks, parts)), brief);
    if (parts == 1) return;
    const auto sum_of = [&](const Buffer& partials, const Buffer& gradient) {
      return PartialSum{partials.as<float>(), gradient, args.width, parts, samples};
    };
    sum_partials(gpu, {sum_of(brief.dweight, args.dweight), sum_of(brief.dbias, args.dbias),
                       sum_of(brief.dgate, args.dgate)});
  }
};

// Calls f(Variant), unless none was compiled for these arguments.
template <typename F>
void dispatch_variant(const RowNormBackward& args, const Gpu& gpu, F&& f) {
  dispatch_types(args.dy.dtype, args.s.dtype, [&](auto tag, auto sum_tag) {
    using T = typename decltype(tag)::type;
    using S = typename decltype(sum_tag)::type;
    dispatch_bool(args.center, [&](auto center) {
      if (has_aligned_inputs(args)) return f(Variant<T, S, center.value, true>{args, gpu});
      if constexpr (std::is_same_v<T, S>) f(Variant<T, S, center.value, false>{args, gpu});
    });
  });
}

}  // namespace

bool suits_teams(const RowNormBackward& args, const Gpu& gpu) {
  if (warps_in_row(args) > kTeamBlockWarps * (gpu.hopper ? kMostTeamBlocks : 1)) return false;
  bool suits = false;
  dispatch_variant(args, gpu, [&](const auto& variant) { suits = variant.can_run(); });
  return suits;
}

void backward_by_teams(const RowNormBackward& args, const Gpu& gpu) {
  dispatch_variant(args, gpu, [](const auto& variant) { variant.run(); });
}

}  // namespace paddle_ops
