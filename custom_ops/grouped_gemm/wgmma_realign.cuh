// How the persistent kernel reads and writes rows that do not start at multiples of 16 bytes.
//
// TMA cannot start a row anywhere else, but every eighth row is equally far off. So it loads each
// of the eight classes of rows from a little earlier, and warpgroups then move the rows into place.
#pragma once

#include "grouped_gemm/wgmma_pipeline.cuh"

namespace paddle_ops {

constexpr int kRowClasses = 8;

// A slab is two panels as TMA leaves them: one box for each class, with 8 more elements in a row.
// The panels lie side by side if the reduced axis runs down the rows.
constexpr int kSlabWidth = 2 * kPanelSide;
constexpr int kSlabBytes = kSlabWidth * (kPanelRowBytes + 16);

PADDLE_OPS_INLINE constexpr Box box_of(bool transposed) {
  return {(transposed ? kPanelSide : kSlabWidth) / kRowClasses,
          (transposed ? kSlabWidth : kPanelSide) + 8};
}

// A stage is one slab of rhs and two of lhs.
constexpr int kStageSlabs = 3, kRealignedStages = 4;
constexpr int kRealigners = 2;  // warpgroups
static_assert(kRealignedStages * kStageSlabs * kSlabBytes <= (kSharedPanels - 1) * kPanelBytes);

// An operand as one matrix, with those of all groups below each other.
struct RowClasses {
  CUtensorMap maps[kRowClasses];
  bool used;            // if not, the operand is aligned and is loaded as panels
  int rows_in_group;    // from one group's matrix to the next
  unsigned skew, step;  // row r starts (skew + r · step) mod 8 elements late
};

struct RealigningPlan : WgmmaPlan {
  RowClasses lhs_rows, rhs_rows;
  void* rounded_out;  // unused if out is float32
};

#if PADDLE_OPS_HOPPER_CODE

// Where in its operand each slab of a stage starts.
template <Form kForm>
struct StageSlabs {
  static constexpr bool kStacked = kForm == Form::kTransposedLhs;

  const RealigningPlan& plan;
  const Tile& tile;
  int done;  // of the tile's depth

  __device__ __forceinline__ static constexpr bool is_transposed(int slab) {
    return slab == 0 ? kForm != Form::kTransposedRhs : kStacked;
  }

  __device__ __forceinline__ const RowClasses& operand(int slab) const {
    return slab == 0 ? plan.rhs_rows : plan.lhs_rows;
  }

  __device__ __forceinline__ bool has(int slab) const {
    return operand(slab).used && (slab < 2 || tile.rows > kSlabWidth);
  }

  // How far along the reduced axis a line is. A group's last rows end where the stage does.
  __device__ __forceinline__ int deep(int line) const {
    return (kStacked ? min(done, tile.depth - kPanelSide) : done) + line;
  }

  __device__ __forceinline__ bool is_summed(int line) const {
    return kStacked ? deep(line) >= done : deep(line) < tile.depth;
  }

  __device__ __forceinline__ int across(int slab) const {
    return slab == 0 ? tile.column + (blockIdx.x & (plan.cluster - 1)) * kBlockColumns
                     : tile.row + (slab - 1) * kSlabWidth;
  }

  __device__ __forceinline__ int row(int slab) const {
    return tile.group * operand(slab).rows_in_group +
           (is_transposed(slab) ? tile.start + deep(0) : across(slab));
  }

  __device__ __forceinline__ int column(int slab) const {
    return is_transposed(slab) ? across(slab) : done;
  }
};

template <Form kForm>
struct ClassLoader {
  using Slabs = StageSlabs<kForm>;

  const RealigningPlan& plan;
  WgmmaShared& shared;
  const int rank;  // in the cluster

  __device__ __forceinline__ static constexpr int box_bytes(int slab) {
    return 2 * box_of(Slabs::is_transposed(slab)).rows * box_of(Slabs::is_transposed(slab)).columns;
  }

  __device__ __forceinline__ void fill(RingPosition ring, const Tile& tile, int done) const {
    Barrier& loaded = shared.loaded[ring.stage];
    if (tile.depth == 0) return loaded.arrive();
    const Slabs slabs{plan, tile, done};
    const PanelLoader<kForm, false, kSlabBytes> panels{plan, shared, rank};
    const int rhs_bytes = slabs.has(0) ? kRowClasses * box_bytes(0) : kConsumers * kPanelBytes;
    const int lhs_bytes = slabs.has(1) ? (1 + slabs.has(2)) * kRowClasses * box_bytes(1)
                                       : panels.row_panels(tile) * kPanelBytes;
    loaded.arrive_expecting(rhs_bytes + lhs_bytes);

    const uint32_t stage = ring.address(plan, shared);
    if (!slabs.has(0)) panels.load_rhs(stage, tile, done, loaded);
    if (!slabs.has(1)) panels.load_lhs(stage + kSlabBytes, tile, done, loaded);
#pragma unroll
    for (int slab = 0; slab < kStageSlabs; ++slab) {
      if (!slabs.has(slab)) continue;
      const uint32_t to = stage + slab * kSlabBytes;
      if (slab == 0 || plan.cluster == 1) {
        load_slab<false>(to, slabs, slab, loaded);
      } else if (slab == 1 + rank) {
        load_slab<true>(to, slabs, slab, loaded);
      }
    }
  }

  // Unrolled, since a loop's own instructions would take longer than the stage's product.
  template <bool kForBoth>
  __device__ __forceinline__ static void load_slab(uint32_t to, const Slabs& slabs, int slab,
                                                   Barrier& loaded) {
    const int column = slabs.column(slab), row = slabs.row(slab);  // which may be negative
#pragma unroll
    for (int i = 0; i < kRowClasses; ++i, to += box_bytes(slab)) {
      const CUtensorMap& map = slabs.operand(slab).maps[i];
      const PanelAt at{column, (row + 7 - i) >> 3, 0};
      kForBoth ? multicast_panel(to, map, at, loaded) : load_panel(to, map, at, loaded);
    }
  }
};

// A warpgroup that turns slabs into pairs of panels, in place. A thread moves one line.
template <Form kForm>
struct Realigner {
  using Slabs = StageSlabs<kForm>;
  static constexpr int kChunks = kPanelRowBytes / 16;

  struct Line {
    uint32_t words[4 * (kChunks + 1)];

    // Drops the first `elements`, up to 7. Registers cannot be indexed, so it goes bit by bit.
    __device__ __forceinline__ void drop(unsigned elements) {
#pragma unroll
      for (int i = 0; i < 4 * kChunks + 2; ++i) words[i] = elements & 4 ? words[i + 2] : words[i];
#pragma unroll
      for (int i = 0; i < 4 * kChunks + 1; ++i) words[i] = elements & 2 ? words[i + 1] : words[i];
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        words[i] = __funnelshift_r(words[i], words[i + 1], 16 * elements);
      }
    }
  };

  const RealigningPlan& plan;
  WgmmaShared& shared;
  const int realigner;
  // Eight lanes differ in their class and in their row within it, so that they use different banks
  // in both layouts.
  const int panel = threadIdx.x / kPanelSide % 2, row_in_eight = threadIdx.x % 8;
  const int row_in_class = (threadIdx.x + threadIdx.x / 8) % 8;
  const int own_line = 8 * row_in_class + row_in_eight;

  __device__ __forceinline__ int own_class(const Slabs& slabs, int slab) const {
    return (slabs.row(slab) + row_in_eight) & (kRowClasses - 1);
  }

  __device__ __forceinline__ Line read(const char* stage, const Slabs& slabs, int slab) const {
    const bool transposed = Slabs::is_transposed(slab);
    const Box box = box_of(transposed);
    const int row = own_class(slabs, slab) * box.rows + row_in_class + (transposed ? 0 : 8 * panel);
    const char* from = stage + slab * kSlabBytes + 2 * row * box.columns +
                       (transposed ? panel * kPanelRowBytes : 0);
    Line line;
#pragma unroll
    for (int i = 0; i <= kChunks; ++i) {
      const uint4 chunk = reinterpret_cast<const uint4*>(from)[i];
      uint32_t* const to = &line.words[4 * i];
      to[0] = chunk.x, to[1] = chunk.y, to[2] = chunk.z, to[3] = chunk.w;
    }
    return line;
  }

  __device__ __forceinline__ void write(char* stage, int slab, const Line& line) const {
    char* to = stage + slab * kSlabBytes + panel * kPanelBytes + own_line * kPanelRowBytes;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t* const from = &line.words[4 * i];
      reinterpret_cast<uint4*>(to)[i ^ row_in_eight] = {from[0], from[1], from[2], from[3]};
    }
  }

  __device__ __forceinline__ void put(char* stage, const Slabs& slabs, int slab, Line& line) const {
    const RowClasses& rows = slabs.operand(slab);
    line.drop(rows.skew + own_class(slabs, slab) * rows.step);
    if (__builtin_expect(Slabs::is_transposed(slab) && !slabs.is_summed(own_line), false)) {
      write(stage, slab, {});
    } else {
      write(stage, slab, line);
    }
  }

  __device__ __forceinline__ void run() const {
    RingPosition ring;
    unsigned slabs_seen = realigner;  // the warpgroups take turns
    for (unsigned turn = 0;; ++turn) {
      const Tile tile = shared.wait_for_tile(turn);
      if (tile.rows == 0) return;
      for (int stage = 0; stage < stages_of(tile); ++stage, ring.advance(plan)) {
        char* const memory = shared.panels[0] + ring.stage * kStageSlabs * kSlabBytes;
        const Slabs slabs{plan, tile, stage * kPanelSide};
        shared.loaded[ring.stage].wait(ring.parity);
#pragma unroll
        for (int slab = 0; slab < kStageSlabs; ++slab) {
          if (tile.depth == 0 || !slabs.has(slab) || slabs_seen++ % kRealigners) continue;
          Line line = read(memory, slabs, slab);
          sync_warpgroup(kConsumers + realigner);
          put(memory, slabs, slab, line);
        }
        fence_async_proxy();
        shared.filled[ring.stage].arrive();
      }
    }
  }
};

// A warpgroup's finished tile, stored at once and element by element. Its rows pass through shared
// memory, so that a warp's elements are adjacent.
template <typename T>
struct UnalignedResult {
  static constexpr int kRowsAtOnce = kPanelSide / kConsumers;  // the ring leaves one panel

  const RealigningPlan& plan;
  WgmmaShared& shared;
  const int consumer;

  __device__ __forceinline__ void store_some(int) {}
  __device__ __forceinline__ void store_rest(bool) {}

  __device__ __forceinline__ void take(Sums& sums, const Tile& tile) {
    if (plan.float_out) return;
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    char* const staged = shared.panels[kSharedPanels - 1] + consumer * kRowsAtOnce * kPanelRowBytes;
    const int own_row = lane / 16 * 8 + lane % 8, chunk = 2 * warp + lane / 8 % 2;
    const uint32_t own =
        shared_address(staged) + own_row * kPanelRowBytes + (chunk ^ lane % 8) * 16;
    const int column = threadIdx.x % kPanelSide, first_row = warp / 2;
    const int rows = tile.column + column < plan.n ? tile.rows - first_row : 0;
    T* out = static_cast<T*>(plan.rounded_out) +
             (plan.schedule.result_row(tile) + first_row) * plan.n + tile.column + column;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
      sync_warpgroup(consumer);
#pragma unroll
      for (int row = 0; row < kMostRowPanels * kPanelSide; row += 16) {
        if (row - row % kRowsAtOnce != first) continue;  // registers cannot be indexed
        uint32_t blocks[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* const pair = &sums[row / 2 + 2 * i];
          // Or all sums would be rounded ahead of the loop, into registers that are not there.
          asm volatile("" : "+f"(pair[0]), "+f"(pair[1]));
          blocks[i] = narrow<T>(Floats<2>{pair[0], pair[1]}).words[0];
        }
        store_blocks<true>(own + row % kRowsAtOnce * kPanelRowBytes, blocks);
      }
      sync_warpgroup(consumer);
      T values[kRowsAtOnce / 2];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce / 2; ++i) {
        const int row = 2 * i + first_row;
        values[i] = reinterpret_cast<T*>(staged)[row * kPanelSide + (column ^ row % 8 * 8)];
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce / 2; ++i, out += 2 * int64_t{plan.n}) {
        if (first + 2 * i < rows) *out = values[i];
      }
    }
  }
};

template <typename T>
struct RealignedLayout {
  using Plan = RealigningPlan;
  using Result = UnalignedResult<T>;
  static constexpr int kRowStep = kPanelSide, kPairBytes = kSlabBytes;
  // One instruction must fit the 96 registers with which a thread of so large a block starts.
  static constexpr bool kInHalves = true;
  static constexpr bool kShortensLastStage = false;  // loads take longer than products anyway
};

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
