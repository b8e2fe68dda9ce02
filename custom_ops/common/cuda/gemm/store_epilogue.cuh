// The epilogue of a plain product on Hopper: it adds the bias and stores.
#pragma once

#include "common/cuda/gemm/pipeline.cuh"
#include "common/cuda/predicated.cuh"
#include "common/cuda/sm90/fragments.cuh"

namespace paddle_ops {

struct Destination {
  CUtensorMap map;   // for a result in the operands' dtype
  float* float_out;  // or else this
  int n;
  Buffer bias;

  explicit Destination(const GroupedGemm& gemm)
      : float_out(gemm.out.dtype == DType::kFloat32 ? gemm.out.as<float>() : nullptr),
        n(gemm.n),
        bias(gemm.bias) {
    const Matrices out{gemm.out, gemm.n, gemm.k * gemm.n};
    if (float_out) return;
    map = gemm.form == Form::kTransposedLhs ? map_matrices(out, gemm.groups.count, gemm.k, gemm.n)
                                            : map_rows_to_store(out, gemm.groups.rows, gemm.n);
  }
};

#if PADDLE_OPS_HOPPER_CODE

// A warpgroup's finished tile. It waits in registers, rounded, and leaves a panel at a time while
// the tensor cores work on the next tile. With kTransposed, which needs a transposed lhs, each
// matrix of the result is stored as [N, K].
template <typename T, Form kForm, bool kTransposed = false>
struct StoreEpilogue {
  const Destination& to;
  const PipelinePlan& plan;
  PipelineShared& shared;
  const int consumer;
  PanelWords words[kMostRowPanels];
  int group, row, end_row, column;
  int panels_left = 0;
  int buffer = 0;

  __device__ __forceinline__ bool has_bias() const {
    return kForm != Form::kTransposedLhs && to.bias;
  }

  __device__ __forceinline__ Floats<2> fetch(const Tile& tile) const {
    return has_bias() ? load_bias(tile) : Floats<2>{};
  }

  __device__ __forceinline__ void apply(Sums& sums, const Floats<2>& bias) const {
    if (!has_bias()) return;
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i] += bias[i / 2 % 2];
  }

  __device__ __forceinline__ void take(const Sums& sums, const Tile& tile) {
    group = tile.group, row = tile.row, end_row = tile.row + tile.rows, column = tile.column;
    panels_left = to.float_out ? 0 : ceil_div<unsigned>(tile.rows, kPanelSide);
#pragma unroll
    for (int i = 0; i < kMostRowPanels; ++i) round_panel<T>(words[i], sums + i * kPanelSums);
    if (__builtin_expect(to.float_out != nullptr, false)) store_floats(sums, tile);
  }

  __device__ __forceinline__ void store_one_panel(bool is_last = false) {
    const int panel = --panels_left;
    const int warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    const uint32_t staged =
        shared_address(shared.panels[kRingPanels + 2 * consumer + (buffer ^= 1)]);
#pragma unroll
    for (int candidate = 0; candidate < kMostRowPanels; ++candidate) {
      // Registers cannot be indexed.
      if (candidate == panel) store_fragments<!kTransposed>(staged, words[candidate]);
    }
    fence_async_proxy();
    if (!is_last) wait_for_panel_stores();  // frees the other buffer for the next panel
    sync_warpgroup(consumer);
    if (warp > 0 || !elected()) return;
    const int first = row + panel * kPanelSide;
    const PanelAt at = kTransposed                     ? PanelAt{first, column, group}
                       : kForm == Form::kTransposedLhs ? PanelAt{column, first, group}
                                                       : rows_to_store(column, first, end_row);
    store_panel(to.map, at, staged);
  }

  // Every other stage, and as late as can be: about 1% faster than in the first four.
  __device__ __forceinline__ void store_some(int depth_left) {
    if (depth_left <= 2 * kPanelSide * panels_left) store_one_panel();
  }

  __device__ __forceinline__ void store_rest(bool is_last) {
    while (panels_left > 0) store_one_panel(is_last && panels_left == 1);
    if (is_last) wait_for_panel_stores();
  }

  // Which of the tile's columns sums[4j + 2 · half + e] belongs to.
  __device__ __forceinline__ static int own_column(int half) {
    return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + 8 * half + threadIdx.x % kWarpSize / 4;
  }

  __device__ __forceinline__ Floats<2> load_bias(const Tile& tile) const {
    return Floats<2>::from([&](int half) {
      const int column = tile.column + own_column(half);
      const bool exists = tile.group < plan.sizes.count && column < to.n;
      return exists ? load_element(to.bias, int64_t{tile.group} * to.n + column) : 0.f;
    });
  }

  // Straight from registers: eight lanes fill a 32-byte sector.
  __device__ __forceinline__ void store_floats(const Sums& sums, const Tile& tile) const {
    const int own_row = threadIdx.x % 4 * 2, column = tile.column + own_column(0);
    float* out = to.float_out + (plan.schedule.result_row(tile) + own_row) * to.n + column;
    const int rows[] = {column < to.n ? tile.rows - own_row : 0,
                        column + 8 < to.n ? tile.rows - own_row : 0};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int row = i / 2 * 8 + i % 2, first = i / 2 * 4 + i % 2;
      if (row % kPanelSide == 0 && row >= tile.rows) return;
      // Adding zero makes a copy. If the sums' own registers are read as words, ptxas serialises
      // every wgmma of the kernel, which costs 10 to 27%.
      store_if(row < rows[0], out, Floats<1>{sums[first] + 0.f});
      store_if(row < rows[1], out + 8, Floats<1>{sums[first + 2] + 0.f});
      out += (i % 2 ? 7 : 1) * int64_t{to.n};
    }
  }
};

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
