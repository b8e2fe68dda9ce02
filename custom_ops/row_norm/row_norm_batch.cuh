// How a team works on a batch of a tile's rows: one element to a lane, and always the same columns.
// kLanes of a warp's lanes are in the same team.
#pragma once

#include "common/cuda/straight_code.cuh"
#include "row_norm/row_norm_sums.cuh"
#include "row_norm/row_norm_tiles.cuh"

namespace paddle_ops {

// A barrier named by a register would reserve all sixteen, and an SM would hold only four blocks.
template <int kLanes>
__device__ __forceinline__ void meet_team() {
  if (kLanes < kWarpSize || blockDim.x == kWarpSize) return __syncwarp();
  static_assert(kTileWarps / 2 == 4, "a barrier for each team of several warps");
  const int team = same_in_warp(threadIdx.y);
  if (team == 0) asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
  if (team == 1) asm volatile("bar.sync 2, %0;" ::"r"(blockDim.x) : "memory");
  if (team == 2) asm volatile("bar.sync 3, %0;" ::"r"(blockDim.x) : "memory");
  if (team == 3) asm volatile("bar.sync 4, %0;" ::"r"(blockDim.x) : "memory");
}

// Calls f(first, left) for this team's batches among a tile's `count` rows. All teams take as many,
// since two may share a warp, so a batch may have no rows `left`.
template <typename F>
__device__ __forceinline__ void for_each_batch(int count, F&& f) {
#pragma unroll 1
  for (int done = 0; done < count; done += blockDim.y * kBatch) {
    const int first = done + threadIdx.y * kBatch;
    f(first, count - first);
  }
}

// A thread's columns. Spans are counted from the row's end, so that only a warp's first can be cut
// short, and the others need no checks.
template <int kLanes>
class Spans {
  static constexpr int kSpan = kInSpan * kLanes;

 public:
  static constexpr int kMost = most_spans(kLanes);
  using Values = Floats<kInSpan>;

  __device__ __forceinline__ explicit Spans(const Tiling& tiling) {
    const int end = same_in_warp(tiling.width - threadIdx.x / kLanes * tiling.spans * kSpan);
    count_ = min(ceil_div(end, kSpan), tiling.spans);
    first_ = end - count_ * kSpan + threadIdx.x % kLanes;
  }

  // The pointers below are to this column, which may lie before the row.
  __device__ __forceinline__ int first() const { return first_; }

  // Calls f(span, row) for each of kRows rows.
  template <int kRows = kBatch, typename F>
  __device__ __forceinline__ void for_each(F&& f) const {
#pragma unroll
    for (int span = 0; span < kMost; ++span) {
      if (span > 0 && span >= count_) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) f(span, row);
    }
  }

  // Zero outside the row.
  template <typename T>
  __device__ __forceinline__ Values read(const T* own, int span) const {
    return Values::from([&](int i) {
      return widen(has(span, i) ? load<1>(own + span * kSpan + i * kLanes) : Packed<T, 1>{})[0];
    });
  }

  template <typename T>
  __device__ __forceinline__ void write(T* own, int span, const Packed<T, kInSpan>& packed) const {
#pragma unroll
    for (int i = 0; i < kInSpan; ++i) {
      if (has(span, i)) store(own + span * kSpan + i * kLanes, element_of(packed, i));
    }
  }

  // A function of (span, row), for the tile that starts with this row.
  template <typename T>
  __device__ __forceinline__ auto reader(const Tile<T>& tile, char* stage, int64_t row) const {
    const T* const own = tile.at(stage, row) + first_;
    return [this, own, &tile](int span, int r) { return read(own + r * tile.pitch(), span); };
  }

  // This block's sample of a parameter. With branches, each span would wait for the one before.
  template <typename P>
  __device__ __forceinline__ void read_parameter(Values (&values)[kMost], Tag<P>, const Rows& of,
                                                 float absent = 0) const {
    const P* const own = of.row<P>(blockIdx.x) + first_;
#pragma unroll
    for (int span = 0; span < kMost; ++span) {
      values[span] = Values::from([&](int i) {
        const bool wanted = of && span < count_ && has(span, i);
        return load_now_if(wanted, own + span * kSpan + i * kLanes, absent);
      });
    }
  }

  __device__ __forceinline__ Values zero_outside(const Values& values, int span) const {
    return Values::from([&](int i) { return has(span, i) ? values[i] : 0.f; });
  }

 private:
  __device__ __forceinline__ bool has(int span, int i) const {
    return span > 0 || first_ >= -i * kLanes;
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
  template <int kLanes, typename F>
  __device__ __forceinline__ void put(const Spans<kLanes>& spans, F&& values) const {
    spans.for_each([&](int span, int row) {
      spans.write(own_ + spans.first() + row * width_, span, values(span, row));
    });
    meet_team<kLanes>();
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
template <int kLanes, int kSums>
class TeamSums {
 public:
  static constexpr int kTerms = kBatch * kSums;
  static constexpr int kLanesPerRow = kLanes / kBatch, kLanesPerSum = kLanes / kTerms;

  // Sums alternate between two sets, since a warp is never more than one ahead of another.
  using Shared = float[2][kTileWarps][kTerms];

  __device__ __forceinline__ explicit TeamSums(Shared& shared)
      : warps_(blockDim.x / kWarpSize),
        slots_(&shared[0][threadIdx.y * warps_][threadIdx.x % kWarpSize / kLanesPerSum]) {}

  // Each run of kLanesPerSum lanes gets the total of one term. The team meets in here.
  __device__ __forceinline__ float total(const Floats<kTerms>& terms) {
    const float of_warp = transposed_sum<kLanesPerSum>(terms);
    if (kLanes < kWarpSize || warps_ == 1) {
      __syncwarp();
      return of_warp;
    }
    float* const slots = slots_ + (set_ ^= kTileWarps * kTerms);
    const int first = threadIdx.x % kLanesPerSum;
    if (first == 0) slots[threadIdx.x / kWarpSize * kTerms] = of_warp;
    meet_team<kLanes>();
    return warp_sum(sum(Floats<kTileWarps / kLanesPerSum>::from([&](int i) {
                      const int warp = first + i * kLanesPerSum;
                      return warp < warps_ ? slots[warp * kTerms] : 0.f;
                    })),
                    kLanesPerSum);
  }

  // The value that the lanes of this row's sum have.
  __device__ __forceinline__ static float of(float value, int row, int which = 0) {
    return __shfl_sync(kAllLanes, value, row * kLanesPerRow + which * kLanesPerSum, kLanes);
  }

 private:
  int warps_;
  float* slots_;
  int set_ = 0;
};

}  // namespace paddle_ops
