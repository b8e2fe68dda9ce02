// How the two kernels for narrow rows cut up a call. Such a row fills few vectors, so a block
// copies a tile of many rows to shared memory in 16-byte pieces, whatever the width. Its teams then
// take a batch of rows at a time.
#pragma once

#include <algorithm>
#include <array>

#include "common/cuda/async_copy.cuh"
#include "common/cuda/launch.cuh"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {

constexpr int kBatch = 4;      // rows, which share the costs of a sum
constexpr int kInSpan = 2;     // a lane's columns in each span
constexpr int kTileWarps = 8;  // the most in a block

// A team is whole warps, or half of one. This many spans are the most that a thread has.
__host__ __device__ constexpr int most_spans(int lanes) { return lanes == kWarpSize ? 4 : 3; }
constexpr int most_columns(int lanes) { return most_spans(lanes) * kInSpan * lanes; }

// Whether a row is narrow enough for tiles, and would leave over a third of the lanes idle in a
// kernel whose warps take `warp_bytes` of it each.
inline bool is_narrow(int64_t row_bytes, int warp_bytes) {
  constexpr int kMostBytes = 2560;  // wider rows are faster without tiles
  static_assert(kMostBytes <= kTileWarps * most_columns(kWarpSize) * sizeof(Half));
  return row_bytes <= kMostBytes && 3 * row_bytes < 2 * round_up(row_bytes, warp_bytes);
}

// Calls f(Tag<T>, center, lanes of a warp in one team, per token), all as constants. A sample of
// one row is a token, and must get the same bits, so modulation always takes whole warps.
template <typename F>
void dispatch_tiles(const RowNorm& args, DType dtype, F&& f) {
  dispatch_float(dtype, [&](auto tag) {
    constexpr std::integral_constant<int, kWarpSize> kWhole;
    constexpr std::integral_constant<int, kWarpSize / 2> kHalf;
    if (args.per_token()) return f(tag, std::true_type(), kWhole, std::true_type());
    dispatch_bool(args.center, [&](auto center) {
      // These rows have so few bytes that the costs of a batch would outlast their copy.
      if constexpr (sizeof(typename decltype(tag)::type) == 2) {
        if (!args.modulated && args.width <= most_columns(kHalf))
          return f(tag, center, kHalf, std::false_type());
      }
      f(tag, center, kWhole, std::false_type());
    });
  });
}

// The grid is [sample, part], and a block [thread of a team, team]. Tokens count as one sample.
struct Tiling {
  int64_t rows;  // of a sample
  int samples, width;
  int threads;    // of a team
  int spans;      // the most that a thread has
  int teams;      // of a block
  int tile_rows;  // whole batches for each of them
  int stage_bytes = 0;
  int results_bytes;  // of one batch

  // A tile of all `inputs` takes about `tile_bytes`, or less if SMs would otherwise idle.
  Tiling(const RowNorm& args, int lanes, int element_bytes, int inputs, int tile_bytes,
         const Gpu& gpu)
      : rows(args.per_token() ? args.rows : args.rows_per_sample),
        samples(args.rows / rows),
        width(args.width) {
    const int row_bytes = width * element_bytes;
    results_bytes = round_up(kBatch * row_bytes, 16) + 16;
    threads = ceil_div(width, most_columns(lanes)) * lanes;
    spans = ceil_div(width, threads * kInSpan);
    // Strided rows lie up to two pieces apart.
    const int room = std::min(tile_bytes, dynamic_shared_bytes(gpu) / 3);
    const int64_t needed =
        std::min(ceil_div(args.rows, kBatch * gpu.sm_count), ceil_div(rows, kBatch));
    const int batches =
        round_up(std::clamp<int64_t>(room / (inputs * kBatch * (row_bytes + 32)), 1, needed),
                 kWarpSize / lanes);
    teams = std::min(batches, kTileWarps * kWarpSize / threads);
    // Short samples wait for memory, so an SM should hold many.
    if (samples > gpu.sm_count) teams = std::min<int64_t>(teams, ceil_div(rows, 4 * kBatch));
    tile_rows = batches / teams * teams * kBatch;
  }

  dim3 block() const { return dim3(threads, teams); }

  // If the card holds this many blocks. They all end together.
  int parts(int resident) const {
    const int64_t tiles = ceil_div(rows, tile_rows);
    return ceil_div(tiles, ceil_div(tiles, std::max(resident / samples, 1)));
  }

  // Two stages, and then room for each team's results.
  size_t shared_bytes() const { return 2 * stage_bytes + teams * results_bytes; }

  // Calls fetch(stage, row, count) for each of this block's tiles, and work() likewise once the
  // copies have arrived. prepare() runs while the first are under way.
  template <typename Fetch, typename Prepare, typename Work>
  __device__ __forceinline__ void for_each_tile(char* stages, Fetch&& fetch, Prepare&& prepare,
                                                Work&& work) const {
    const int64_t step = int64_t{gridDim.y} * tile_rows, start = blockIdx.x * rows,
                  end = start + rows;
    const auto count_from = [&](int64_t row) -> int { return min(end - row, int64_t{tile_rows}); };
    int free = 0;
#pragma unroll 1
    for (int64_t row = start + blockIdx.y * tile_rows - step; row < end; row += step) {
      wait_for_copies<0>();
      __syncthreads();
      if (row + step < end) fetch(stages + free, row + step, count_from(row + step));
      commit_copies();
      free = stage_bytes - free;
      row < start ? prepare() : work(stages + free, row, count_from(row));
    }
  }
};

__device__ __forceinline__ int skew_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16;
}

// One input's part of each tile. Every element keeps its place within 16 bytes.
template <typename T>
class Tile {
  static constexpr int N = kVectorLength<T>, kSize = sizeof(T);

 public:
  Tile() = default;  // of an absent input

  // Takes room in the stages of `tiling`. To spare the others the
  // arithmetic, only the `part`th of `parts` of a block's warps copy it.
  Tile(const Rows& rows, int width, Tiling& tiling, int part, int parts)
      : first_(rows.as<T>()),
        stride_(rows.stride),
        end_(rows.end),
        width_(width),
        pitch_(stride_ == width ? width : width + N + ((stride_ - width) & (N - 1))),
        offset_(tiling.stage_bytes) {
    const int warps = tiling.threads * tiling.teams / kWarpSize, first = part * warps / parts;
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

  const T* first_ = nullptr;
  int64_t stride_ = 0;
  const void* end_ = nullptr;
  int width_ = 0, pitch_ = 0, offset_ = 0;
  unsigned first_copier_ = 0, copiers_ = 0;  // threads
};

// The tiles of several inputs. Those that are absent take no room.
template <typename T, int kCount>
class Tiles {
 public:
  using Inputs = std::array<Rows, kCount>;

  static int count_present(const Inputs& inputs) {
    return std::count_if(inputs.begin(), inputs.end(), [](const Rows& rows) { return bool(rows); });
  }

  Tiles(const Inputs& inputs, Tiling& tiling) {
    for (int i = 0, placed = 0; i < kCount; ++i) {
      if (inputs[i]) tiles_[i] = {inputs[i], tiling.width, tiling, placed++, count_present(inputs)};
    }
  }

  __device__ __forceinline__ const Tile<T>& operator[](int i) const { return tiles_[i]; }

  // Of the first `inputs`.
  __device__ __forceinline__ void fetch(int inputs, char* stage, int64_t row, int count) const {
#pragma unroll 1
    for (int i = 0; i < inputs; ++i) tiles_[i].fetch(stage, row, count);
  }

 private:
  Tile<T> tiles_[kCount];
};

}  // namespace paddle_ops
