// The choice among the GPU kernels, the way of host sizes to the card, and what backward needs
// besides products.
#include <algorithm>

#include "grouped_gemm/groups.cuh"

namespace paddle_ops {
namespace {

__global__ void store_sizes_kernel(const __grid_constant__ GroupSizes sizes, int* to) {
  to[threadIdx.x] = sizes.by_value[threadIdx.x];
}

constexpr int kSumWarps = 8;

// Block (g · parts + p) · column_blocks + c sums part p of group g's rows, over 32 · N columns.
template <typename T, int N>
__global__ void __launch_bounds__(kSumWarps* kWarpSize)
    group_sum_kernel(const __grid_constant__ GroupSizes sizes, Matrices values, int columns,
                     int parts, Buffer out) {
  __shared__ Floats<N> of_warp[kSumWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int column_blocks = ceil_div(columns, kWarpSize * N);
  const int column = (blockIdx.x % column_blocks * kWarpSize + lane) * N;
  GroupWindow window;
  for (int group = blockIdx.y; group < sizes.count; group += gridDim.y) {
    while (window.first_group + kWarpSize <= group) window.advance(sizes);
    const int first_row = __shfl_sync(kAllLanes, window.first_row, group % kWarpSize);
    const int end_row = __shfl_sync(kAllLanes, window.end_row, group % kWarpSize);
    const int part = blockIdx.x / column_blocks;

    Floats<N> total{};
    if (column < columns) {
#pragma unroll 4
      for (int row = first_row + part * kSumWarps + warp; row < end_row; row += parts * kSumWarps) {
        total += widen(load<N>(values.as<T>() + row * values.row_stride + column));
      }
    }
    of_warp[warp][lane] = total;
    __syncthreads();
    if (warp == 0 && column < columns) {
      for (int other = 1; other < kSumWarps; ++other) total += of_warp[other][lane];
      const int64_t first = (int64_t{group} * parts + part) * columns + column;
#pragma unroll
      for (int i = 0; i < N; ++i) store_element(out, first + i, total[i]);
    }
    __syncthreads();
  }
}

template <typename T, int N>
void launch_group_sum(const GroupSum& sum, const Gpu& gpu) {
  constexpr int64_t kFewestRowsInPart = 128, kMostGroupsAtOnce = 1024;
  const int64_t groups = sum.groups.count, column_blocks = ceil_div(sum.columns, kWarpSize * N);
  const int64_t parts_to_fill_card = ceil_div(8 * gpu.sm_count, groups * column_blocks);
  const int64_t parts =
      std::clamp<int64_t>(sum.groups.rows / groups / kFewestRowsInPart, 1, parts_to_fill_card);
  const Buffer partials =
      parts == 1 ? sum.out : Buffer{gpu.scratch<float>(groups * parts * sum.columns)};
  const dim3 grid(column_blocks * parts, std::min(groups, kMostGroupsAtOnce));
  launch(group_sum_kernel<T, N>, gpu, {grid, kSumWarps * kWarpSize}, GroupSizes(sum.groups, gpu),
         sum.values, sum.columns, parts, partials);
  if (parts > 1) sum_partials(gpu, {{partials.as<float>(), sum.out, sum.columns, parts, groups}});
}

constexpr int kRoundThreads = 256, kRoundedByThread = 8;

__global__ void round_kernel(Buffer to, const float* from, int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kRoundThreads * kRoundedByThread + threadIdx.x;
  const auto index = [&](int i) { return first + i * kRoundThreads; };
  const auto values =
      Floats<kRoundedByThread>::from([&](int i) { return index(i) < count ? from[index(i)] : 0; });
#pragma unroll
  for (int i = 0; i < kRoundedByThread; ++i) {
    if (index(i) < count) store_element(to, index(i), values[i]);
  }
}

// The most that padded copies are worth, by what would otherwise read the unaligned rows.
int64_t scratch_for_padding(const GroupedGemm& gemm, const Gpu& gpu, bool by_wgmma,
                            bool in_pieces) {
  constexpr int64_t kPlenty = 256 << 20;
  if (!by_wgmma) {
    const bool widened = kWithWgmma && gpu.hopper && gemm.lhs.dtype == DType::kFloat32;
    return widened ? affordable_scratch(gemm) : kPlenty;
  }
  // Realigning is slow for each stage, which counts where a few blocks have long sums.
  const int64_t tiles = Schedule(gemm, {128, 128, 64, 1}).most_tiles(gemm.groups);
  const bool few_and_long = !in_pieces && 2 * tiles <= gpu.sm_count && usual_depth(gemm) >= 1024;
  return few_and_long ? kPlenty : 0;
}

}  // namespace

GroupSizes::GroupSizes(const Groups& groups, const Gpu& gpu)
    : count(groups.count), rows(groups.rows), in_memory(groups.device_sizes) {
  if (in_memory) return;
  if (count > kMostByValue) in_memory = {gpu.scratch<int>(count), DType::kInt32};
  for (int first = 0; first < count; first += kMostByValue) {
    const int length = std::min(count - first, kMostByValue);
    std::copy_n(groups.host_sizes + first, length, by_value);
    if (in_memory)
      launch(store_sizes_kernel, gpu, {1, dim3(length)}, *this, in_memory.as<int>() + first);
  }
}

void grouped_gemm_large(const GroupedGemm& gemm, const Gpu& gpu) {
  if constexpr (kWithWgmma) {
    if (suits_wgmma(gemm, gpu)) return grouped_gemm_wgmma(gemm, gpu);
    if (suits_realigning(gemm, gpu)) return grouped_gemm_realigning(gemm, gpu);
  }
  grouped_gemm_block(gemm, gpu);
}

void grouped_gemm_gpu(const GroupedGemm& gemm, const Gpu& gpu) {
  bool has_aligned_operands = loads_vectors(gemm), by_wgmma = false;
  if constexpr (kWithWgmma) {
    by_wgmma = suits_wgmma(gemm, gpu);
    has_aligned_operands |= by_wgmma;  // TMA needs no whole vector at a row's end
    by_wgmma = by_wgmma || suits_realigning(gemm, gpu);
  }
  const bool small = suits_small(gemm, gpu);
  // Adding up pieces costs about 3 µs, in which the faster kernels get further.
  const int64_t piece_rows = choose_piece_rows(gemm, gpu, small || by_wgmma ? 4096 : 1024);

  if (!has_aligned_operands &&
      suits_padded(gemm, scratch_for_padding(gemm, gpu, by_wgmma, piece_rows))) {
    return grouped_gemm_padded(gemm, gpu);
  }
  if (piece_rows > 0) return grouped_gemm_in_pieces(gemm, gpu, piece_rows);
  if constexpr (kWithWgmma) {
    // Sharing a sum among warps does not pay if it is short, and is not enough if it is long.
    const bool small_is_faster = small && usual_depth(gemm) > 128 && usual_depth(gemm) <= 2048;
    if (!small_is_faster && suits_medium(gemm, gpu)) return grouped_gemm_medium(gemm, gpu);
  }
  small ? grouped_gemm_small(gemm, gpu) : grouped_gemm_large(gemm, gpu);
}

void group_sum_gpu(const GroupSum& sum, const Gpu& gpu) {
  dispatch_float(sum.values.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr int kLength = kVectorLength<T>;
    const bool vectors = has_aligned_rows(sum.values) && sum.columns % kLength == 0;
    vectors ? launch_group_sum<T, kLength>(sum, gpu) : launch_group_sum<T, 1>(sum, gpu);
  });
}

void round_gpu(Buffer to, const float* from, int64_t count, const Gpu& gpu) {
  const dim3 grid(ceil_div(count, kRoundThreads * kRoundedByThread));
  launch(round_kernel, gpu, {grid, kRoundThreads}, to, from, count);
}

}  // namespace paddle_ops
