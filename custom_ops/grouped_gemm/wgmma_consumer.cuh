// The warpgroups of the persistent kernel that multiply and store.
#pragma once

#include "common/cuda/straight_code.cuh"
#include "grouped_gemm/wgmma_pipeline.cuh"

#if PADDLE_OPS_HOPPER_CODE

namespace paddle_ops {

// A warpgroup's finished tile. It waits in registers, rounded, and leaves a panel at a time while
// the tensor cores work on the next tile.
template <typename T, Form kForm>
struct DeferredResult {
  static constexpr int kPanelWords = kPanelBytes / 4 / kWarpgroupSize;

  const WgmmaPlan& plan;
  WgmmaShared& shared;
  const int consumer;
  uint32_t words[kMostRowPanels][kPanelWords];
  int group, row, end_row, column;
  int panels_left = 0;
  int buffer = 0;

  __device__ __forceinline__ void take(const Sums& sums, const Tile& tile) {
    group = tile.group, row = tile.row, end_row = tile.row + tile.rows, column = tile.column;
    panels_left = plan.float_out ? 0 : ceil_div<unsigned>(tile.rows, kPanelSide);
#pragma unroll
    for (int i = 0; i < kMostRowPanels * kPanelWords; ++i) {
      words[i / kPanelWords][i % kPanelWords] =
          narrow<T>(Floats<2>{sums[2 * i], sums[2 * i + 1]}).words[0];
    }
  }

  __device__ __forceinline__ void store_one_panel(bool is_last = false) {
    const int panel = --panels_left;
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    const uint32_t staged =
        shared_address(shared.panels[kRingPanels + 2 * consumer + (buffer ^= 1)]);
    const int own_row = lane / 16 * 8 + lane % 8, chunk = 2 * warp + lane / 8 % 2;
    const uint32_t own = staged + own_row * kPanelRowBytes + (chunk ^ lane % 8) * 16;
#pragma unroll
    for (int candidate = 0; candidate < kMostRowPanels; ++candidate) {
      if (candidate != panel) continue;  // registers cannot be indexed
#pragma unroll
      for (int i = 0; i < kPanelWords / 4; ++i) {
        store_blocks<true>(own + i * 16 * kPanelRowBytes, &words[candidate][4 * i]);
      }
    }
    fence_async_proxy();
    if (!is_last) wait_for_panel_stores();  // frees the other buffer for the next panel
    sync_warpgroup(consumer);
    if (warp > 0 || !elected()) return;
    const int first = row + panel * kPanelSide;
    const PanelAt at = kForm == Form::kTransposedLhs ? PanelAt{column, first, group}
                                                     : rows_to_store(column, first, end_row);
    store_panel(plan.out, at, staged);
  }

  // Every other stage, and as late as can be: about 1% faster than in the first four.
  __device__ __forceinline__ void store_some(int depth_left) {
    if (depth_left <= 2 * kPanelSide * panels_left) store_one_panel();
  }

  __device__ __forceinline__ void store_rest(bool is_last) {
    while (panels_left > 0) store_one_panel(is_last && panels_left == 1);
    if (is_last) wait_for_panel_stores();
  }
};

// What sets the kernel for aligned rows apart.
template <typename T, Form kForm>
struct AlignedLayout {
  using Plan = WgmmaPlan;
  using Result = DeferredResult<T, kForm>;
  static constexpr int kRowStep = row_step_of(kForm);
  static constexpr bool kInHalves = false;
  static constexpr int kPairBytes = 2 * kPanelBytes;  // from one pair of panels to the next
  // Where the depth is a group's size, the last stage is seldom full.
  static constexpr bool kShortensLastStage = kForm == Form::kTransposedLhs;
};

// A multiplying warpgroup.
template <typename T, Form kForm, typename Layout>
struct Consumer {
  static constexpr bool kTransposeRhs = kForm != Form::kTransposedRhs;
  static constexpr bool kTransposeLhs = kForm == Form::kTransposedLhs;
  static constexpr int kRowStep = Layout::kRowStep;

  const typename Layout::Plan& plan;
  WgmmaShared& shared;
  const int rank, consumer;  // the block's place in the cluster, and the warpgroup's in the block
  typename Layout::Result result{plan, shared, consumer};
  RingPosition ring;
  Sums sums;

  __device__ __forceinline__ void release_stage() {
    const int lane = threadIdx.x % kWarpSize;
    if (lane < plan.cluster) arrive_in_block(shared.emptied[ring.stage], lane);
    ring.advance(plan);
  }

  // A short stage has its rows at the end. Waiting for each stage frees it soonest, and the other
  // warpgroup keeps the tensor cores busy meanwhile: 1 to 3% faster than keeping a stage in flight.
  template <int kRows, int kSteps>
  __device__ __forceinline__ void multiply_stage(int left, int depth) {
    const uint32_t stage = same_in_warp(describe_address(ring.address(plan, shared)));
    const uint32_t rhs = stage + describe_address(consumer * kPanelBytes);
    const uint32_t lhs = stage + describe_address(Layout::kPairBytes);
    shared.filled[ring.stage].wait(ring.parity);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int step = kPanelSide / kWgmmaDepth - kSteps + i;
      const uint64_t a = describe_panels<kTransposeRhs>(rhs, step);
      const uint64_t b = describe_panels<kTransposeLhs>(lhs, step);
      const bool adds = left < depth || i > 0;
      if constexpr (Layout::kInHalves) {
        half_wgmma<T, lesser(kRows, 128), kTransposeRhs, kTransposeLhs, 0>(sums, a, b, adds);
        if constexpr (kRows > 128) {
          const uint64_t next_pair = b + describe_address(Layout::kPairBytes);
          half_wgmma<T, kRows - 128, kTransposeRhs, kTransposeLhs, 1>(sums, a, next_pair, adds);
        }
      } else {
        wgmma<T, kRows, kTransposeRhs, kTransposeLhs>(sums, a, b, adds);
      }
    }
    commit_wgmmas();
    result.store_some(left);
    wait_for_wgmmas(sums);
    release_stage();
  }

  // Uses the narrowest instruction that covers the tile's rows.
  template <int kRows = kMostRowPanels * kPanelSide>
  __device__ __forceinline__ void multiply(int rows, int depth) {
    if constexpr (kRows > kRowStep) {
      if (rows <= kRows - kRowStep) return multiply<kRows - kRowStep>(rows, depth);
    }
    constexpr int kShortStage = Layout::kShortensLastStage ? kPanelSide - kWgmmaDepth : 0;
    int left = depth;
#pragma unroll 1
    for (; left > kShortStage; left -= kPanelSide) multiply_stage<kRows, 4>(left, depth);
    if constexpr (Layout::kShortensLastStage) {
      if (left <= 0) return;
      if (left > 2 * kWgmmaDepth) {
        multiply_stage<kRows, 3>(left, depth);
      } else if (left > kWgmmaDepth) {
        multiply_stage<kRows, 2>(left, depth);
      } else {
        multiply_stage<kRows, 1>(left, depth);
      }
    }
  }

  // Which of the tile's columns sums[4j + 2 · half + e] belongs to.
  __device__ __forceinline__ static int own_column(int half) {
    return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + 8 * half + threadIdx.x % kWarpSize / 4;
  }

  __device__ __forceinline__ Floats<2> load_bias(const Tile& tile) const {
    return Floats<2>::from([&](int half) {
      const int column = tile.column + own_column(half);
      const bool has_bias = tile.group < plan.sizes.count && column < plan.n;
      return has_bias ? load_element(plan.bias, int64_t{tile.group} * plan.n + column) : 0.f;
    });
  }

  // Straight from registers: eight lanes fill a 32-byte sector.
  __device__ __forceinline__ void store_floats(const Tile& tile) const {
    const int own_row = threadIdx.x % 4 * 2, column = tile.column + own_column(0);
    float* out = plan.float_out + (plan.schedule.result_row(tile) + own_row) * plan.n + column;
    const int rows[] = {column < plan.n ? tile.rows - own_row : 0,
                        column + 8 < plan.n ? tile.rows - own_row : 0};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int row = i / 2 * 8 + i % 2, first = i / 2 * 4 + i % 2;
      if (row % kPanelSide == 0 && row >= tile.rows) return;
      // Adding zero makes a copy. If the sums' own registers are read as words, ptxas serialises
      // every wgmma of the kernel, which costs 10 to 27%.
      store_if(row < rows[0], out, Floats<1>{sums[first] + 0.f});
      store_if(row < rows[1], out + 8, Floats<1>{sums[first + 2] + 0.f});
      out += (i % 2 ? 7 : 1) * int64_t{plan.n};
    }
  }

  // Leaves the tile's product and bias in `sums`.
  __device__ __forceinline__ void compute(const Tile& tile) {
    const bool has_bias = !kTransposeLhs && plan.bias;
    const Floats<2> bias = has_bias ? load_bias(tile) : Floats<2>{};
    if (__builtin_expect(tile.depth > 0, true)) {
      multiply(tile.rows, tile.depth);
    } else {
      shared.filled[ring.stage].wait(ring.parity);
      release_stage();
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    if (has_bias) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums[i] += bias[i / 2 % 2];
    }
  }

  // The last turn only stores, and with code that the one before has brought into the cache.
  __device__ __forceinline__ void run() {
    for (unsigned turn = 0;; ++turn) {
      Tile tile = shared.wait_for_tile(turn);
      tile.column += (rank * kConsumers + consumer) * kPanelSide;
      const bool ends = tile.rows == 0;
      if (!ends) compute(tile);
      result.store_rest(ends);
      if (ends) return;
      result.take(sums, tile);
      if (__builtin_expect(plan.float_out != nullptr, false)) store_floats(tile);
    }
  }
};

}  // namespace paddle_ops

#endif  // PADDLE_OPS_HOPPER_CODE
