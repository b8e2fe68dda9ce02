// An epilogue that works on a finished tile row by row, while the tensor cores multiply the next.
//
// The tile's first rows wait in shared memory, rounded, and the others in registers until there is
// room. In each stage the threads share out a few rows, and take a vector each.
#pragma once

#include "common/cuda/gemm/pipeline.cuh"
#include "common/cuda/sm90/fragments.cuh"

#if PADDLE_OPS_HOPPER_CODE

namespace paddle_ops {

// A tile's row is two panels wide. A Step has:
//   kLanes                              the threads to a row
//   prefetch(row, tile_column, panel)   for each row, a little ahead
//   fetch(place)                        starts the loads that run() needs
//   run(place, staged)                  `staged` is the thread's vector of the first panel
struct RowPlace {
  int row, tile_column, lane;
  bool exists;
};

template <typename T, typename Step>
struct StagedEpilogue {
  static constexpr int kThreads = kWarpgroupSize, kRowsInStep = kThreads / Step::kLanes;
  static constexpr int kStagedRows = kPanelSide;
  static constexpr int kStagesToPrefetch = 2;

  Step step;
  PipelineShared& shared;
  const int consumer;
  PanelWords waiting[2];
  int first_row, column, rows = 0, done = 0;

  __device__ __forceinline__ void take(const Sums& sums, const Tile& tile) {
    first_row = tile.row, column = tile.column;
    rows = tile.depth > 0 ? tile.rows : 0, done = rows ? -kStagesToPrefetch * kRowsInStep : 0;
    if (rows == 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      round_panel<T>(waiting[i], sums + 2 * i * kPanelSums);
      stage(i);
      round_panel<T>(waiting[i], sums + (2 * i + 1) * kPanelSums);
      if (thread() < rows) step.prefetch(first_row + thread(), column, i);
    }
  }

  __device__ __forceinline__ void store_some() {
    if (done < rows) advance();
  }

  __device__ __forceinline__ void store_rest() {
    while (done < rows) advance();
  }

  __device__ __forceinline__ static int thread() { return threadIdx.x % kThreads; }

  __device__ __forceinline__ void stage(int panel) const {
    store_fragments<true>(shared_address(shared.panels[kRingPanels + 2 * consumer + panel]),
                          waiting[panel]);
  }

  __device__ __forceinline__ RowPlace place() const {
    const int row = done + thread() / Step::kLanes;
    return {first_row + row, column, thread() % Step::kLanes, unsigned(row) < rows};
  }

  __device__ __forceinline__ void sync() const { sync_named_barrier(1 + consumer, kThreads); }

  __device__ __forceinline__ void advance() {
    if (done >= 0) {
      if (done % kStagedRows == 0) sync();
      const RowPlace own = place();
      const char* staged = shared.panels[kRingPanels + 2 * consumer];
      step.run(own,
               staged + vector_offset(unsigned(own.row - first_row) % kStagedRows, own.lane % 8));
    }
    done += kRowsInStep;
    step.fetch(place());
    if (done != kStagedRows && done < rows) return;
    sync();
    if (done < rows) stage(0), stage(1);
  }
};

}  // namespace paddle_ops

#endif  // PADDLE_OPS_HOPPER_CODE
