// Group sizes as kernels see them, and the search from a tile's number to the tile.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "grouped_gemm/schedule.h"

// Older toolkits lack tensor maps or st.async, and use the portable kernels on Hopper too.
#if defined(PADDLE_OPS_WITH_SM90A) && CUDART_VERSION >= 12010
#define PADDLE_OPS_WITH_WGMMA
#endif

namespace paddle_ops {

// Name what exists only in such a build under `if constexpr (kWithWgmma)`.
#ifdef PADDLE_OPS_WITH_WGMMA
constexpr bool kWithWgmma = true;
#else
constexpr bool kWithWgmma = false;
#endif

// A kernel parameter. Sizes from the host travel inside it, which needs no copy to the card and
// stays valid in a graph.
struct GroupSizes {
  static constexpr int kMostByValue = 512;

  int count, rows;
  Buffer in_memory;
  int by_value[kMostByValue];

  GroupSizes(const Groups& groups, const Gpu& gpu);

  // Within [0, rows]. Past the last group it is `rows`, which takes up whatever is left.
  __device__ __forceinline__ int clamped(int group) const {
    if (group >= count) return rows;
    if (!in_memory) return by_value[group];
    return within_rows(in_memory.index_at(group));
  }

  // Of groups that exist, 32 apart, with all the loads in flight together.
  template <int N>
  __device__ __forceinline__ void read_clamped(int (&sizes)[N], int first) const {
    const auto read = [&](const auto* from) {
#pragma unroll
      for (int i = 0; i < N; ++i) sizes[i] = within_rows(from[first + i * kWarpSize]);
    };
    if (in_memory && in_memory.dtype == DType::kInt64) return read(in_memory.as<int64_t>());
    read(in_memory ? in_memory.as<int>() : by_value);
  }

  __device__ __forceinline__ int within_rows(int64_t size) const {
    return size < 0 ? 0 : lesser<int64_t>(size, rows);
  }
};

// The sum of `value` over this lane and those before it, capped at `most`.
__device__ __forceinline__ int capped_prefix_sum(unsigned value, unsigned most) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const unsigned before = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value = min(value + before, most);
  }
  return value;
}

// 32 consecutive groups, one in each lane of a warp. It only moves forward.
struct GroupWindow {
  int first_group = -kWarpSize;
  int first_row = 0, end_row = 0;  // of this lane's group

  __device__ __forceinline__ int group() const { return first_group + threadIdx.x % kWarpSize; }

  __device__ __forceinline__ void advance(const GroupSizes& sizes) {
    first_group += kWarpSize;
    const int base = __shfl_sync(kAllLanes, end_row, kWarpSize - 1), left = sizes.rows - base;
    end_row = base + capped_prefix_sum(min(sizes.clamped(group()), left), left);
    first_row = __shfl_up_sync(kAllLanes, end_row, 1);
    if (threadIdx.x % kWarpSize == 0) first_row = base;
  }
};

// A whole warp calls find(), with numbers that never decrease.
class TileFinder {
 public:
  __device__ __forceinline__ Tile find(int number, const Schedule& schedule,
                                       const GroupSizes& sizes) {
    unsigned later;  // the lanes whose groups end after this tile
    while (!(later = __ballot_sync(kAllLanes, number < end_tile_))) {
      if (window_.first_group + kWarpSize > sizes.count) return {};
      if (sizes.count >= kLeap) leap(number, schedule, sizes);
      window_.advance(sizes);
      const int tiles = schedule.tiles_of(window_.group(), window_.end_row - window_.first_row);
      end_tile_ = of_lane(end_tile_, kWarpSize - 1) + capped_prefix_sum(tiles, ~0u);
      first_tile_ = end_tile_ - tiles;
    }
    const int lane = __ffs(later) - 1;
    return schedule.tile(number, number - of_lane(first_tile_, lane), window_.first_group + lane,
                         of_lane(window_.first_row, lane),
                         of_lane(window_.end_row - window_.first_row, lane));
  }

 private:
  static constexpr int kLeap = 4 * kWarpSize;

  // Passes over runs of kLeap groups that end before the tile, with one wait for memory each and no
  // prefix sums. Only the window's last lane stays true, so an advance must follow.
  __device__ __forceinline__ void leap(int number, const Schedule& schedule,
                                       const GroupSizes& sizes) {
    constexpr int kLargestSize = 0x7fffffff / kLeap;
    for (int next = window_.first_group + kWarpSize;
         next % kLeap == 0 && next + kLeap <= sizes.count; next += kLeap) {
      int size[kLeap / kWarpSize];
      sizes.read_clamped(size, next + threadIdx.x % kWarpSize);
      unsigned rows = 0, tiles = 0;
      bool too_large = false;
#pragma unroll
      for (const int one : size) {
        rows += one, tiles += schedule.tiles_of(0, one), too_large |= one > kLargestSize;
      }
      const unsigned end_row =
          of_lane(window_.end_row, kWarpSize - 1) + __reduce_add_sync(kAllLanes, rows);
      const unsigned end_tile =
          of_lane(end_tile_, kWarpSize - 1) + __reduce_add_sync(kAllLanes, tiles);
      if (__any_sync(kAllLanes, too_large) || end_row > sizes.rows || end_tile > number) return;
      window_.first_group += kLeap, window_.end_row = end_row, end_tile_ = end_tile;
    }
  }

  __device__ __forceinline__ static int of_lane(int value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  GroupWindow window_;
  int first_tile_ = 0, end_tile_ = 0;
};

// A grid of {columns, rows, groups} in which a block's place names its square tile, which saves a
// short kernel the 0.7 µs of a search. It takes at most 32 sizes, on the host, that leave no rows
// over.
inline std::optional<dim3> grid_of_tiles(const GroupedGemm& gemm, int side, int most_blocks) {
  const int64_t *sizes = gemm.groups.host_sizes, groups = gemm.groups.count;
  if (!sizes || groups > kWarpSize) return {};
  if (std::accumulate(sizes, sizes + groups, int64_t{0}) < gemm.groups.rows) return {};
  const int64_t height =
      gemm.form == Form::kTransposedLhs ? gemm.k : *std::max_element(sizes, sizes + groups);
  const int64_t across = ceil_div(gemm.n, side), down = ceil_div(height, side);
  if (across * down * groups > most_blocks) return {};
  return dim3(across, down, groups);
}

// A kernel parameter: the sizes for such a grid.
struct TilePlaces {
  int first_rows[kWarpSize + 1] = {};

  explicit TilePlaces(const Groups& groups) {
    std::partial_sum(groups.host_sizes, groups.host_sizes + groups.count, first_rows + 1);
  }

  // This block's. Its rows are not positive if the group ends before it.
  template <Form kForm>
  __device__ __forceinline__ Tile tile(int side, int k) const {
    const int group = blockIdx.z, row = blockIdx.y * side, column = blockIdx.x * side;
    const int first_row = first_rows[group], size = first_rows[group + 1] - first_row;
    if (kForm == Form::kTransposedLhs) {
      return {group, row, min(k - row, side), column, first_row, size};
    }
    return {group, first_row + row, min(size - row, side), column, 0, k};
  }
};

// The length of the reduced axis, on average.
inline int64_t usual_depth(const GroupedGemm& gemm) {
  return gemm.form == Form::kTransposedLhs ? ceil_div(gemm.groups.rows, gemm.groups.count) : gemm.k;
}

// Calls f(std::integral_constant<Form, form>).
template <typename F>
void dispatch_form(Form form, F&& f) {
  if (form == Form::kPlain) return f(std::integral_constant<Form, Form::kPlain>());
  if (form == Form::kTransposedRhs) return f(std::integral_constant<Form, Form::kTransposedRhs>());
  return f(std::integral_constant<Form, Form::kTransposedLhs>());
}

// Whether every row starts at a multiple of 16 bytes.
inline bool has_aligned_rows(const Matrices& matrices) {
  const int length = 16 / size_of(matrices.dtype);
  return is_aligned(matrices.data, 16) && matrices.row_stride % length == 0 &&
         matrices.group_stride % length == 0;
}

// Whether both operands consist of whole, aligned 16-byte vectors.
inline bool loads_vectors(const GroupedGemm& gemm) {
  const int length = 16 / size_of(gemm.lhs.dtype);
  return has_aligned_rows(gemm.lhs) && has_aligned_rows(gemm.rhs) && gemm.k % length == 0 &&
         (gemm.form == Form::kTransposedRhs || gemm.n % length == 0);
}

// Whether the result does too, in the operands' dtype.
inline bool stores_vectors(const GroupedGemm& gemm) {
  return gemm.out.dtype == gemm.lhs.dtype && has_aligned_rows({gemm.out, gemm.n});
}

// Whether all of a product's tensors do.
inline bool is_in_vectors(const GroupedGemm& gemm) {
  return loads_vectors(gemm) && stores_vectors(gemm) && is_aligned(gemm.bias.data, 16);
}

// The bytes of scratch that a product may use only to be faster: a tenth of its operands, within
// limits.
inline int64_t affordable_scratch(const GroupedGemm& gemm) {
  const int64_t rhs_rows =
      gemm.form == Form::kTransposedLhs ? gemm.groups.rows : gemm.groups.count * gemm.k;
  const int64_t elements = gemm.groups.rows * gemm.k + rhs_rows * gemm.n;
  return std::clamp<int64_t>(elements * size_of(gemm.lhs.dtype) / 10, 4 << 20, 256 << 20);
}

// A copy in scratch whose rows start `row_stride` apart, with zeros between them.
Matrices spaced_copy(const Matrices& matrices, int64_t count, int64_t rows, int64_t columns,
                     int64_t row_stride, const Gpu& gpu);

// The kernels among which grouped_gemm_gpu chooses.
bool suits_small(const GroupedGemm& gemm, const Gpu& gpu);
void grouped_gemm_small(const GroupedGemm& gemm, const Gpu& gpu);
bool suits_padded(const GroupedGemm& gemm, int64_t most_scratch_bytes);
void grouped_gemm_padded(const GroupedGemm& gemm, const Gpu& gpu);
bool suits_medium(const GroupedGemm& gemm, const Gpu& gpu);
void grouped_gemm_medium(const GroupedGemm& gemm, const Gpu& gpu);
bool suits_wgmma(const GroupedGemm& gemm, const Gpu& gpu);
void grouped_gemm_wgmma(const GroupedGemm& gemm, const Gpu& gpu);
bool suits_realigning(const GroupedGemm& gemm, const Gpu& gpu);
void grouped_gemm_realigning(const GroupedGemm& gemm, const Gpu& gpu);
void grouped_gemm_block(const GroupedGemm& gemm, const Gpu& gpu);

// By the first of the last three that suits. Only they take piece_rows.
void grouped_gemm_large(const GroupedGemm& gemm, const Gpu& gpu);

// Zero if the groups are best left whole, as they are if on average shorter than `shortest_groups`.
int64_t choose_piece_rows(const GroupedGemm& gemm, const Gpu& gpu, int64_t shortest_groups);
void grouped_gemm_in_pieces(const GroupedGemm& gemm, const Gpu& gpu, int64_t piece_rows);

}  // namespace paddle_ops
