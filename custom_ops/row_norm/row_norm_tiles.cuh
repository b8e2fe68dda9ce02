// What the two kernels for narrow rows share. Such a row fills few vectors, so a block copies a
// tile of many rows to shared memory in 16-byte pieces, whatever the width. A team of warps then
// takes a batch of rows at a time, one element to a lane, and always the same columns.
#pragma once

#include <algorithm>

#include "common/cuda/async_copy.cuh"
#include "row_norm/row_norm_columns.cuh"
#include "row_norm/row_norm_sums.cuh"

namespace paddle_ops {

constexpr int kBatch = 4;                                // rows, which share the costs of a sum
constexpr int kInSpan = 2, kSpan = kInSpan * kWarpSize;  // a lane's columns, and a warp's
constexpr int kMostSpans = 4;                            // of a warp
constexpr int kTileWarps = 8;                            // the most in a block

// Whether a row is narrow enough for tiles, and would leave over a third of the lanes idle in a
// kernel whose warps take `warp_bytes` of it each.
inline bool is_narrow(int64_t row_bytes, int warp_bytes) {
  constexpr int kMostBytes = 2560;  // wider rows are faster without tiles
  static_assert(kMostBytes <= kTileWarps * kMostSpans * kSpan * sizeof(Half));
  return row_bytes <= kMostBytes && 3 * row_bytes < 2 * round_up(row_bytes, warp_bytes);
}

// How a call is cut up. A block is [thread of a team, team].
struct Tiling {
  int64_t rows;
  int width;
  int warps;      // of a team
  int spans;      // the most that a warp has
  int teams;      // of a block
  int tile_rows;  // whole batches for each of them
  int stage_bytes = 0;
  int results_bytes;  // of one batch

  // A tile of all `inputs` takes about `tile_bytes`, or less if SMs would otherwise idle.
  Tiling(const RowNorm& args, int element_bytes, int inputs, int tile_bytes, const Gpu& gpu)
      : rows(args.rows), width(args.width) {
    const int row_bytes = width * element_bytes;
    results_bytes = round_up(kBatch * row_bytes, 16) + 16;
    warps = ceil_div(width, kMostSpans * kSpan);
    spans = ceil_div(width, warps * kSpan);
    // Strided rows lie up to two pieces apart.
    const int room = std::min(tile_bytes, dynamic_shared_bytes(gpu) / 3);
    const int batches = std::clamp<int64_t>(room / (inputs * kBatch * (row_bytes + 32)), 1,
                                            ceil_div(rows, kBatch * gpu.sm_count));
    teams = std::min(batches, kTileWarps / warps);
    tile_rows = batches / teams * teams * kBatch;
  }

  int64_t tiles() const { return ceil_div(rows, tile_rows); }
  dim3 block() const { return dim3(warps * kWarpSize, teams); }

  // Two stages, and then room for each team's results.
  size_t shared_bytes() const { return 2 * stage_bytes + teams * results_bytes; }

  // Calls fetch(stage, row, count) for each of this block's tiles, and work() likewise once the
  // copies have arrived. prepare() runs while the first are under way.
  template <typename Fetch, typename Prepare, typename Work>
  __device__ __forceinline__ void for_each_tile(char* stages, Fetch&& fetch, Prepare&& prepare,
                                                Work&& work) const {
    const int64_t step = int64_t{gridDim.x} * tile_rows;
    const auto count_from = [&](int64_t row) -> int { return min(rows - row, int64_t{tile_rows}); };
    int free = 0;
#pragma unroll 1
    for (int64_t row = int64_t{blockIdx.x} * tile_rows - step; row < rows; row += step) {
      wait_for_copies<0>();
      __syncthreads();
      if (row + step < rows) fetch(stages + free, row + step, count_from(row + step));
      commit_copies();
      free = stage_bytes - free;
      row < 0 ? prepare() : work(stages + free, row, count_from(row));
    }
  }
};

__device__ __forceinline__ void meet_team() {
  if (blockDim.x == kWarpSize) return __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.y), "r"(blockDim.x) : "memory");
}

__device__ __forceinline__ int skew_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16;
}

// One input's part of each tile. Every element keeps its place within 16 bytes.
template <typename T>
class Tile {
  static constexpr int N = kVectorLength<T>, kSize = sizeof(T);

 public:
  // Takes room in the stages of `tiling`, unless the input is absent. To spare the others the
  // arithmetic, only the `part`th of `parts` of a block's warps copy it.
  Tile(const Rows& rows, int width, Tiling& tiling, int part, int parts)
      : first_(rows.as<T>()),
        stride_(rows.stride),
        end_(rows.end),
        width_(width),
        pitch_(stride_ == width ? width : width + N + ((stride_ - width) & (N - 1))),
        offset_(tiling.stage_bytes) {
    if (!rows) return;
    const int warps = tiling.warps * tiling.teams, first = part * warps / parts;
    first_copier_ = first * kWarpSize;
    copiers_ = std::max((part + 1) * warps / parts - first, 1) * kWarpSize;
    tiling.stage_bytes += round_up(tiling.tile_rows * pitch_ * kSize, 16) + 16;
  }

  __device__ __forceinline__ explicit operator bool() const { return first_; }
  __device__ __forceinline__ int pitch() const { return pitch_; }

  // Where the tile that starts with this row lies.
  __device__ __forceinline__ T* at(char* stage, int64_t row) const {
    return reinterpret_cast<T*>(stage + offset_ + skew_of(first_ + row * stride_));
  }

  __device__ __forceinline__ void fetch(char* stage, int64_t row, int count) const {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x - first_copier_;
    if (thread >= copiers_) return;
    const T* const from = first_ + row * stride_;
    T* const to = at(stage, row);
    if (__builtin_expect(pitch_ == width_, 1))
      return copy(to, from, count * width_, thread, copiers_);
#pragma unroll 1
    for (int r = thread / kWarpSize; r < count; r += copiers_ / kWarpSize)
      copy(to + r * pitch_, from + r * stride_, width_, thread % kWarpSize, kWarpSize);
  }

 private:
  // By `threads` threads, of which this is the `own`th.
  __device__ __forceinline__ void copy(T* to, const T* from, int length, int own,
                                       int threads) const {
    const int skew = skew_of(from) / kSize;
    if (__builtin_expect(from + length + N > end_, 0)) {
      // The last piece might reach past the tensor, so its elements come one by one.
      const int left = min(unsigned(skew + length) % N, length);
      length -= left;
      if (own < left) to[length + own] = from[length + own];
      if (length == 0) return;
    }
#pragma unroll 1
    for (int i = own * N - skew; i < length; i += threads * N) copy_async(to + i, from + i);
  }

  const T* first_;
  int64_t stride_;
  const void* end_;
  int width_, pitch_, offset_;
  unsigned first_copier_ = 0, copiers_ = 0;  // threads
};

// A thread's columns. Spans are counted from the row's end, so that only a warp's first can be cut
// short, and the others need no checks.
class Spans {
 public:
  using Values = Floats<kInSpan>;

  __device__ __forceinline__ explicit Spans(const Tiling& tiling) {
    const int end = same_in_warp(tiling.width - threadIdx.x / kWarpSize * tiling.spans * kSpan);
    count_ = min(ceil_div(end, kSpan), tiling.spans);
    first_ = end - count_ * kSpan + threadIdx.x % kWarpSize;
  }

  // The pointers below are to this column, which may lie before the row.
  __device__ __forceinline__ int first() const { return first_; }

  // Calls f(span, row) for each of kRows rows.
  template <int kRows = kBatch, typename F>
  __device__ __forceinline__ void for_each(F&& f) const {
#pragma unroll
    for (int span = 0; span < kMostSpans; ++span) {
      if (span > 0 && span >= count_) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) f(span, row);
    }
  }

  // Zero outside the row.
  template <typename T>
  __device__ __forceinline__ Values read(const T* own, int span) const {
    return Values::from([&](int i) {
      return widen(has(span, i) ? load<1>(own + span * kSpan + i * kWarpSize) : Packed<T, 1>{})[0];
    });
  }

  template <typename T>
  __device__ __forceinline__ void write(T* own, int span, const Packed<T, kInSpan>& packed) const {
#pragma unroll
    for (int i = 0; i < kInSpan; ++i) {
      if (has(span, i)) store(own + span * kSpan + i * kWarpSize, element_of(packed, i));
    }
  }

  // A parameter is T or float32, or absent.
  template <typename T>
  __device__ __forceinline__ void read_parameter(Values (&values)[kMostSpans], Buffer row) const {
    const auto read_all = [&](const auto* from) {
#pragma unroll
      for (int span = 0; span < kMostSpans; ++span)
        values[span] = from && span < count_ ? read(from + first_, span) : Values{};
    };
    row.dtype == DType::kFloat32 ? read_all(row.as<float>()) : read_all(row.as<T>());
  }

  __device__ __forceinline__ Values zero_outside(const Values& values, int span) const {
    return Values::from([&](int i) { return has(span, i) ? values[i] : 0.f; });
  }

 private:
  __device__ __forceinline__ bool has(int span, int i) const {
    return span > 0 || first_ >= -i * kWarpSize;
  }

  int count_, first_;
};

// A batch's results on their way out. Stores of single elements would keep L2 80% busy, so they
// pass through shared memory. The team must meet between two calls of put().
template <typename T>
class Results {
  static constexpr int N = kVectorLength<T>;

 public:
  // For the `count` rows from `row` on, of tensors that are aligned and contiguous.
  __device__ __forceinline__ Results(const Tiling& tiling, char* shared, int64_t row, int count)
      : first_(row * tiling.width), width_(tiling.width), length_(min(count, kBatch) * width_) {
    own_ =
        reinterpret_cast<T*>(shared + 2 * tiling.stage_bytes + threadIdx.y * tiling.results_bytes) +
        skew();
  }

  // Takes values(span, row) from each thread of the team.
  template <typename F>
  __device__ __forceinline__ void put(const Spans& spans, F&& values) const {
    spans.for_each([&](int span, int row) {
      spans.write(own_ + spans.first() + row * width_, span, values(span, row));
    });
    meet_team();
  }

  __device__ __forceinline__ void write(T* tensor) const {
    T* const to = tensor + first_;
    const int head = -skew() & (N - 1), tail = head + (max(length_ - head, 0) & -N);
#pragma unroll 1
    for (int i = head + threadIdx.x * N; i < tail; i += blockDim.x * N)
      store(to + i, load<N>(own_ + i));
    // N threads take the elements before the whole pieces, and the others those after them.
    const int thread = threadIdx.x, i = thread < N ? thread : tail + thread - N;
    if (i < length_ && (thread < head || thread >= N)) store(to + i, load<1>(own_ + i));
  }

 private:
  __device__ __forceinline__ int skew() const { return first_ & (N - 1); }

  int64_t first_;
  int width_, length_;
  T* own_;
};

// Adds up kSums terms for each row of a batch, over a team and in a fixed order.
template <int kSums>
class TeamSums {
 public:
  static constexpr int kTerms = kBatch * kSums;
  static constexpr int kLanesPerRow = kWarpSize / kBatch, kLanesPerSum = kWarpSize / kTerms;

  // Sums alternate between two sets, since a warp is never more than one ahead of another.
  using Shared = float[2][kTileWarps][kTerms];

  __device__ __forceinline__ explicit TeamSums(Shared& shared)
      : warps_(blockDim.x / kWarpSize),
        slots_(&shared[0][threadIdx.y * warps_][threadIdx.x % kWarpSize / kLanesPerSum]) {}

  // Each run of kLanesPerSum lanes gets the total of one term. The team meets in here.
  __device__ __forceinline__ float total(const Floats<kTerms>& terms) {
    const float of_warp = transposed_sum<kLanesPerSum>(terms);
    if (warps_ == 1) {
      __syncwarp();
      return of_warp;
    }
    float* const slots = slots_ + (set_ ^= kTileWarps * kTerms);
    const int first = threadIdx.x % kLanesPerSum;
    if (first == 0) slots[threadIdx.x / kWarpSize * kTerms] = of_warp;
    meet_team();
    return warp_sum(sum(Floats<kTileWarps / kLanesPerSum>::from([&](int i) {
                      const int warp = first + i * kLanesPerSum;
                      return warp < warps_ ? slots[warp * kTerms] : 0.f;
                    })),
                    kLanesPerSum);
  }

  // The value that the lanes of this row's sum have.
  __device__ __forceinline__ static float of(float value, int row, int which = 0) {
    return __shfl_sync(kAllLanes, value, row * kLanesPerRow + which * kLanesPerSum);
  }

 private:
  int warps_;
  float* slots_;
  int set_ = 0;
};

}  // namespace paddle_ops
