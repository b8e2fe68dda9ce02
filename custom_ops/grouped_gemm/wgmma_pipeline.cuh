// What the warps of the persistent kernel share, and the two that feed the others: one finds tiles
// and one loads them.
#pragma once

#include "grouped_gemm/groups.cuh"
#include "grouped_gemm/tma.cuh"

namespace paddle_ops {

constexpr int kConsumers = 2;
constexpr int kMostRowPanels = 4;
constexpr int kRingPanels = 24;
constexpr int kMostStages = kRingPanels / (kConsumers + 1);

// A transposed lhs is cut in whole panels.
PADDLE_OPS_INLINE constexpr int row_step_of(Form form) {
  return form == Form::kTransposedLhs ? kPanelSide : 32;
}

struct WgmmaPlan {
  CUtensorMap lhs, rhs, out;
  Schedule schedule;
  int n;
  int cluster;  // 1 or 2
  int stages, stage_bytes;
  unsigned* tiles_drawn;  // null if tiles are dealt out in turn
  Buffer bias;
  float* float_out;  // null if out has the operands' dtype
  GroupSizes sizes;
};

// The rest of the block's shared memory, after the panels.
constexpr int kSignalBytes = 1024;
constexpr int kWgmmaSharedBytes = (kRingPanels + 2 * kConsumers) * kPanelBytes + kSignalBytes;

#if PADDLE_OPS_HOPPER_CODE

// Every tile takes a stage, so the ring keeps all warps of a cluster within kMostStages + 2 tiles
// of each other, and a longer queue cannot overflow. racecheck does not follow that argument, so
// within a block `tile_read` states it again.
constexpr int kQueuedTiles = 2 * kMostStages;

struct WgmmaShared {
  // A stage is one panel of rhs for each consumer, then the panels of lhs.
  char ring[kRingPanels * kPanelBytes];
  char results[kConsumers][2][kPanelBytes];
  Tile tiles[kQueuedTiles];
  Barrier tile_found[kQueuedTiles], tile_read[kQueuedTiles], tile_wanted;
  Barrier filled[kMostStages], emptied[kMostStages];

  // Each by one lane: the hardware initialises barriers one at a time, and slowly if lanes take
  // turns.
  __device__ __forceinline__ void init_queue() {
    tile_wanted.init(1);
#pragma unroll
    for (Barrier& found : tile_found) found.init(1);
    publish_barriers();
  }

  __device__ __forceinline__ void init_queue_reads() {
#pragma unroll
    for (Barrier& read : tile_read) read.init(kConsumers * kWarpgroupSize + kWarpSize);
    publish_barriers();
  }

  __device__ __forceinline__ void init_ring(int cluster) {
#pragma unroll
    for (int stage = 0; stage < kMostStages; ++stage) {
      filled[stage].init(1);
      emptied[stage].init(cluster * kConsumers * kWarpgroupSize / kWarpSize);
    }
    publish_barriers();
  }

  // The cluster's tile of this turn.
  __device__ __forceinline__ Tile wait_for_tile(unsigned turn) {
    tile_found[turn % kQueuedTiles].wait(turn / kQueuedTiles % 2);
    Tile tile = tiles[turn % kQueuedTiles];
    tile.rows = same_in_warp(tile.rows);
    tile.depth = same_in_warp(tile.depth);
    tile_read[turn % kQueuedTiles].arrive();
    return tile;
  }
};
static_assert(sizeof(WgmmaShared) <= kWgmmaSharedBytes);

struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(const WgmmaPlan& plan) {
    if (++stage == plan.stages) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ uint32_t address(const WgmmaPlan& plan,
                                              const WgmmaShared& shared) const {
    return shared_address(shared.ring) + stage * plan.stage_bytes;
  }
};

// One warp in a cluster's first block.
class Scheduler {
 public:
  __device__ __forceinline__ explicit Scheduler(const WgmmaPlan& plan) : plan_(plan) {}

  // Needs no barrier, so it overlaps the block's set-up.
  __device__ __forceinline__ void find_first_tile() {
    number_ = blockIdx.x >> (plan_.cluster - 1);
    tile_ = finder_.find(number_, plan_.schedule, plan_.sizes);
  }

  __device__ __forceinline__ void run(WgmmaShared& shared) {
    const int lane = threadIdx.x % kWarpSize, clusters = gridDim.x >> (plan_.cluster - 1);
    for (unsigned turn = 0;; ++turn) {
      Tile& place = shared.tiles[turn % kQueuedTiles];
      Barrier& found = shared.tile_found[turn % kQueuedTiles];
      if (turn >= kQueuedTiles)
        shared.tile_read[turn % kQueuedTiles].wait(turn / kQueuedTiles % 2 ^ 1);
      if (lane == 0) {
        place = tile_;
        found.arrive();
        if (plan_.cluster > 1) send_to_block(place, tile_, found, 1);
      }
      if (tile_.rows == 0) return;
      shared.tile_wanted.wait(turn % 2);
      if (plan_.tiles_drawn && lane == 0) number_ = atomicAdd(plan_.tiles_drawn, 1);
      number_ = same_in_warp(number_) + clusters;
      tile_ = finder_.find(number_, plan_.schedule, plan_.sizes);
    }
  }

 private:
  const WgmmaPlan& plan_;
  TileFinder finder_;
  int number_;
  Tile tile_;
};

// One warp in each block.
template <Form kForm>
struct Loader {
  // The next tile is drawn as few stages ahead as hide the search, so that neighbours start
  // together.
  static constexpr int kLookahead = 4;

  const WgmmaPlan& plan;
  WgmmaShared& shared;
  const int rank;  // in the cluster
  RingPosition ring;

  __device__ __forceinline__ PanelAt rhs_panel(const Tile& tile, int panel, int done) const {
    const int column = tile.column + (rank * kConsumers + panel) * kPanelSide;
    if (kForm == Form::kPlain) return {column, done, tile.group};
    if (kForm == Form::kTransposedRhs) return {done, column, tile.group};
    return rows_after_zeros(column, tile.start + done, tile.start + tile.depth);
  }

  __device__ __forceinline__ PanelAt lhs_panel(const Tile& tile, int panel, int done) const {
    const int row = tile.row + panel * kPanelSide;
    if (kForm != Form::kTransposedLhs) return rows_before_any(done, row, tile.row + tile.rows);
    return rows_after_zeros(row, tile.start + done, tile.start + tile.depth);
  }

  // By one lane.
  __device__ __forceinline__ void fill_stage(const Tile& tile, int done) {
    Barrier& filled = shared.filled[ring.stage];
    if (tile.depth == 0) return filled.arrive();

    const int row_panels = ceil_div<unsigned>(tile.rows, kPanelSide);
    const uint32_t rhs = ring.address(plan, shared), lhs = rhs + kConsumers * kPanelBytes;
    filled.arrive_expecting((kConsumers + row_panels) * kPanelBytes);
    for (int i = 0; i < kConsumers; ++i) {
      load_panel(rhs + i * kPanelBytes, plan.rhs, rhs_panel(tile, i, done), filled);
    }
#pragma unroll 1
    for (int i = rank; i < row_panels; i += plan.cluster) {
      const PanelAt at = lhs_panel(tile, i, done);
      plan.cluster == 1 ? load_panel(lhs + i * kPanelBytes, plan.lhs, at, filled)
                        : multicast_panel(lhs + i * kPanelBytes, plan.lhs, at, filled);
    }
  }

  __device__ __forceinline__ void run() {
    for (unsigned turn = 0;; ++turn) {
      const Tile tile = shared.wait_for_tile(turn);
      if (tile.rows == 0) return;
      const int stages = max(ceil_div<unsigned>(tile.depth, kPanelSide), 1u);
      const int asking_stage = max(stages - kLookahead, 0);
      for (int stage = 0; stage < stages; ++stage, ring.advance(plan)) {
        if (stage == asking_stage && elected()) shared.tile_wanted.arrive();
        shared.emptied[ring.stage].wait(ring.parity ^ 1);
        if (elected()) fill_stage(tile, stage * kPanelSide);
      }
    }
  }
};

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
