// What the warps of the persistent kernel share, and the two that feed the others: one finds tiles
// and one loads them.
#pragma once

#include "grouped_gemm/groups.cuh"
#include "grouped_gemm/tma.cuh"

namespace paddle_ops {

constexpr int kConsumers = 2;
constexpr int kBlockColumns = kConsumers * kPanelSide;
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
  bool reads_once;        // a transposed lhs and its rhs need not stay in L2
  unsigned* tiles_drawn;  // null if tiles are dealt out in turn
  Buffer bias;
  float* float_out;  // null if out has the operands' dtype
  GroupSizes sizes;
};

// Leaves out the maps of tensors that cannot have one.
WgmmaPlan plan_wgmma(const GroupedGemm& gemm, const Gpu& gpu, int row_step);

constexpr int kSharedPanels = kRingPanels + 2 * kConsumers;
constexpr int kSignalBytes = 1024;  // the rest of the block's shared memory
constexpr int kWgmmaSharedBytes = kSharedPanels * kPanelBytes + kSignalBytes;

// Launches as many blocks as are of use and can run at once.
template <typename Plan>
void launch_persistent(void (*kernel)(Plan), int warpgroups, Plan& plan, const Groups& groups,
                       const Gpu& gpu) {
  Launch blocks{1, dim3(warpgroups * kWarpgroupSize), kWgmmaSharedBytes, plan.cluster};
  const int64_t wanted = plan.schedule.most_tiles(groups) * plan.cluster;
  blocks.grid = std::min<int64_t>(wanted, resident_blocks(kernel, gpu, blocks));
  // Over many rounds, blocks that take fixed turns drift apart and miss each other's operands in
  // L2, which costs up to 20%. Over a few, clearing the counter costs more.
  if (wanted > 4 * blocks.grid.x) {
    plan.tiles_drawn = gpu.scratch<unsigned>(1);
    zero_gpu(gpu, plan.tiles_drawn, sizeof(unsigned));
  }
  launch(kernel, gpu, blocks, plan);
}

#if PADDLE_OPS_HOPPER_CODE

// Every tile takes a stage, so the ring keeps all warps of a cluster within kMostStages + 2 tiles
// of each other, and a longer queue cannot overflow. racecheck does not follow that argument, so
// within a block `tile_read` states it again.
constexpr int kQueuedTiles = 2 * kMostStages;

struct WgmmaShared {
  // The ring, and then room for results on their way out. A stage is one panel of rhs for each
  // consumer, then the panels of lhs.
  char panels[kSharedPanels][kPanelBytes];
  Tile tiles[kQueuedTiles];
  Barrier tile_found[kQueuedTiles], tile_read[kQueuedTiles], tile_wanted;
  Barrier filled[kMostStages], emptied[kMostStages];
  Barrier loaded[kMostStages];  // only where a stage must be realigned before it counts as filled

  // Each by one lane: the hardware initialises barriers one at a time, and slowly if lanes take
  // turns.
  __device__ __forceinline__ void init_queue() {
    tile_wanted.init(1);
#pragma unroll
    for (Barrier& found : tile_found) found.init(1);
    publish_barriers();
  }

  __device__ __forceinline__ void init_queue_reads(int warpgroups) {
#pragma unroll
    for (Barrier& read : tile_read) read.init(warpgroups * kWarpgroupSize + kWarpSize);
    publish_barriers();
  }

  __device__ __forceinline__ void init_ring(int cluster, int fillers) {
#pragma unroll
    for (int stage = 0; stage < kMostStages; ++stage) {
      filled[stage].init(fillers);
      emptied[stage].init(cluster * kConsumers * kWarpgroupSize / kWarpSize);
    }
    publish_barriers();
  }

  __device__ __forceinline__ void init_loads() {
#pragma unroll
    for (Barrier& barrier : loaded) barrier.init(1);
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
    return shared_address(shared.panels) + stage * plan.stage_bytes;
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

// At least one, so that an empty tile keeps the warps in step too.
__device__ __forceinline__ int stages_of(const Tile& tile) {
  return max(ceil_div<unsigned>(tile.depth, kPanelSide), 1u);
}

// Loads the block's panels by TMA, as the plan's reads_once if kOnce. Pairs of them lie kPairBytes
// apart.
template <Form kForm, bool kOnce = false, int kPairBytes = 2 * kPanelBytes>
struct PanelLoader {
  const WgmmaPlan& plan;
  WgmmaShared& shared;
  const int rank;  // in the cluster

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

  __device__ __forceinline__ static int row_panels(const Tile& tile) {
    return ceil_div<unsigned>(tile.rows, kPanelSide);
  }

  __device__ __forceinline__ static void load(uint32_t to, const CUtensorMap& map, PanelAt at,
                                              Barrier& barrier) {
    kOnce ? load_panel_once(to, map, at, barrier) : load_panel(to, map, at, barrier);
  }

  __device__ __forceinline__ void load_rhs(uint32_t to, const Tile& tile, int done,
                                           Barrier& barrier) const {
    for (int i = 0; i < kConsumers; ++i) {
      load(to + i * kPanelBytes, plan.rhs, rhs_panel(tile, i, done), barrier);
    }
  }

  // Unrolled: with short tiles, a loop's own instructions take longer than the stage's product.
  __device__ __forceinline__ void load_lhs(uint32_t to, const Tile& tile, int done,
                                           Barrier& barrier) const {
    if (plan.cluster == 1) {
#pragma unroll
      for (int i = 0; i < kMostRowPanels; ++i) {
        if (i > 0 && i >= row_panels(tile)) return;
        load(to + i / 2 * kPairBytes + i % 2 * kPanelBytes, plan.lhs, lhs_panel(tile, i, done),
             barrier);
      }
      return;
    }
#pragma unroll
    for (int pair = 0; pair < kMostRowPanels / 2; ++pair) {
      if (2 * pair + rank >= row_panels(tile)) return;
      multicast_panel(to + pair * kPairBytes + rank * kPanelBytes, plan.lhs,
                      lhs_panel(tile, 2 * pair + rank, done), barrier);
    }
  }

  __device__ __forceinline__ void fill(RingPosition ring, const Tile& tile, int done) const {
    Barrier& filled = shared.filled[ring.stage];
    if (tile.depth == 0) return filled.arrive();
    const uint32_t stage = ring.address(plan, shared);
    filled.arrive_expecting((kConsumers + row_panels(tile)) * kPanelBytes);
    load_rhs(stage, tile, done, filled);
    load_lhs(stage + kConsumers * kPanelBytes, tile, done, filled);
  }
};

// By one warp in each block. One of its lanes calls loader.fill() for each stage.
template <typename Loader>
__device__ __forceinline__ void load_tiles(const WgmmaPlan& plan, WgmmaShared& shared,
                                           const Loader& loader) {
  // The next tile is drawn as few stages ahead as hide the search, so that neighbours start
  // together.
  constexpr int kLookahead = 4;
  RingPosition ring;
  for (unsigned turn = 0;; ++turn) {
    const Tile tile = shared.wait_for_tile(turn);
    if (tile.rows == 0) return;
    const int stages = stages_of(tile), asking_stage = max(stages - kLookahead, 0);
    for (int stage = 0; stage < stages; ++stage, ring.advance(plan)) {
      if (stage == asking_stage && elected()) shared.tile_wanted.arrive();
      shared.emptied[ring.stage].wait(ring.parity ^ 1);
      if (elected()) loader.fill(ring, tile, stage * kPanelSide);
    }
  }
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
