// The product on Hopper's fp8 tensor cores, for aligned rows, as in DeepSeek-V3's experts.
//
// It is the pipeline of common/cuda/gemm, whose panels hold 128 codes a row: one block of scales a
// stage. The copying warps bring those. A consumer takes two parts of 64 × 128, and adds each
// stage's product, times its scales, into float32 totals while the other consumer multiplies.
//
// A plain tile is 256 × 128. A gated one is 128 rows by 128 columns of the gate and the same of up,
// so that a consumer holds a whole block of the activation, and can quantise it.

#include "block_fp8/args.h"

#ifdef PADDLE_OPS_WITH_SM90A

#include "block_fp8/cuda/encoder.cuh"
#include "common/cuda/gemm/panel_loader.cuh"
#include "common/cuda/predicated.cuh"
#include "common/cuda/sm80/async_copy.cuh"
#include "common/cuda/sm90/fragments.cuh"
#include "moe/formulas.h"

namespace paddle_ops {
namespace {

constexpr int kParts = 2, kPartBytes = 2 * kPanelBytes;  // of rhs
// The ring takes the first of these panels, and a tile's result the last.
constexpr int kWorkPanels = kSharedPanels - 2;

struct Params {
  OperandMaps maps;
  CUtensorMap out_map;  // unless the result is float32
  Scales lhs_scales, rhs_scales, out_scales;
  Buffer out;
  int columns;  // of the result
  float limit;
  PipelinePlan plan;
};

#if PADDLE_OPS_HOPPER_CODE

// The scales of a few stages are copied at once, since those of a row are often adjacent. They have
// a longer ring of their own.
constexpr int kScaledAtOnce = 4, kScaleSlots = kMostStages + kScaledAtOnce;

struct StageScales {
  float lhs[kMostRowPanels * kPanelSide], rhs[8];  // of rhs, one for each part

  __device__ __forceinline__ static StageScales& at(PipelineShared& shared, int slot) {
    return reinterpret_cast<StageScales*>(shared.panels[kWorkPanels])[slot];
  }
};
static_assert(kScaleSlots * sizeof(StageScales) <= (kSharedPanels - kWorkPanels) * kPanelBytes);

template <bool kGated>
__device__ __forceinline__ int first_column(const Tile& tile, int rank) {
  return tile.column / (kGated ? 2 : 1) + rank * kScaleBlock;
}

struct GatedLoader : PanelLoader<Form::kTransposedRhs> {
  const int width;

  __device__ __forceinline__ void fill(RingPosition ring, const Tile& tile, int done) const {
    Barrier& filled = shared.filled[ring.stage];
    if (tile.depth == 0) return filled.arrive();
    const uint32_t stage = ring.address(plan, shared);
    filled.arrive_expecting(kParts * kPartBytes + row_panels(tile) * kPanelBytes);
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int row = i / 2 * width + first_column<true>(tile, rank) + i % 2 * kPanelSide;
      load(stage + i * kPanelBytes, maps.rhs, {done, row, tile.group}, filled);
    }
    load_lhs(stage + kParts * kPartBytes, tile, done, filled);
  }
};

template <bool kGated>
struct ScaleCopier {
  const Params& p;
  PipelineShared& shared;
  const int rank;
  int first_slot = 0;  // of the next copy

  __device__ __forceinline__ void begin(const Tile&) const {}

  __device__ __forceinline__ void copy(RingPosition, const Tile& tile, int done) {
    const int first = done / kPanelSide, count = min(stages_of(tile) - first, kScaledAtOnce);
    if (first % kScaledAtOnce != 0) return;
    const int own = threadIdx.x % kScaledAtOnce,
              first_row = threadIdx.x % kCopyingThreads / kScaledAtOnce;
    StageScales& to = StageScales::at(shared, (first_slot + own) % kScaleSlots);
    first_slot = (first_slot + count) % kScaleSlots;
    if (own >= count) return;
    constexpr int kStep = kCopyingThreads / kScaledAtOnce;
    const float* from = &p.lhs_scales.at(0, tile.row + first_row, first + own);
#pragma unroll 4
    for (int row = first_row; row < tile.rows;
         row += kStep, from += kStep * p.lhs_scales.row_stride) {
      copy_word_async(&to.lhs[row], from);
    }
    if (first_row >= kParts) return;
    const int column =
        min(first_column<kGated>(tile, rank), p.columns - 1) + (kGated ? first_row * p.columns : 0);
    copy_word_async(&to.rhs[first_row],
                    &p.rhs_scales.at(tile.group, column / kScaleBlock, first + own));
  }
};

template <bool kGated>
struct ScalingConsumer {
  using Totals = float[64];

  const Params& p;
  PipelineShared& shared;
  const int rank, consumer;
  RingPosition ring;
  int scale_slot = 0;
  Totals totals[kParts];

  __device__ __forceinline__ int row_panel(int part) const {
    return kGated ? consumer : consumer + part * kConsumers;
  }

  __device__ __forceinline__ void run() {
    for (unsigned iteration = 0;; ++iteration) {
      const Tile tile = shared.wait_for_tile(iteration);
      if (tile.rows == 0) return wait_for_panel_stores();
#pragma unroll
      for (int i = 0; i < kParts * 64; ++i) totals[i / 64][i % 64] = 0;
      const auto has = [&](int part) {
        return tile.depth > 0 && row_panel(part) * kPanelSide < tile.rows;
      };
      if (has(1)) {
        multiply<2>(stages_of(tile));
      } else if (!kGated && has(0)) {
        multiply<1>(stages_of(tile));
      } else {
        multiply<0>(stages_of(tile));
      }
      if (tile.depth > 0) scale_slot = (scale_slot + stages_of(tile)) % kScaleSlots;
      if (consumer * kPanelSide >= tile.rows || first_column<kGated>(tile, rank) >= p.columns)
        continue;
      if constexpr (kGated) {
        store_activated(tile);
      } else if (p.out.dtype == DType::kFloat32) {
        store_floats(tile);
      } else {
        p.out.dtype == DType::kFloat16 ? store_halves<Half>(tile) : store_halves<BFloat16>(tile);
      }
    }
  }

  template <int kOwnParts>
  __device__ __forceinline__ void multiply(int stages) {
#pragma unroll 1
    for (int slot = scale_slot; stages > 0; --stages, ring.advance(p.plan)) {
      const uint32_t stage = same_in_warp(describe_address(ring.address(p.plan, shared)));
      const StageScales& scales = StageScales::at(shared, slot);
      if (++slot == kScaleSlots) slot = 0;
      shared.filled[ring.stage].wait(ring.parity);
      if (kOwnParts == 0) release_stage();
#pragma unroll
      for (int part = 0; part < kOwnParts; ++part) {
        const uint32_t rhs = stage + describe_address(kGated ? part * kPartBytes : 0);
        const uint32_t lhs = stage + describe_address((kGated ? kParts : 1) * kPartBytes +
                                                      row_panel(part) * kPanelBytes);
        float sums[64];
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          wgmma_fp8(sums, describe_panels<false>(lhs, step), describe_panels<false>(rhs, step),
                    step > 0);
        }
        commit_wgmmas();
        const float* of_rows = scales.lhs + row_panel(part) * kPanelSide;
        const Floats<2> factors =
            Floats<2>{of_rows[row_of_sum(0)], of_rows[row_of_sum(2)]} * scales.rhs[part];
        wait_for_results<0>(sums);
        if (part + 1 == kOwnParts) release_stage();
#pragma unroll
        for (int i = 0; i < 64; ++i) totals[part][i] += sums[i] * factors[i / 2 % 2];
        fence_registers(totals[part]);
      }
    }
  }

  __device__ __forceinline__ void release_stage() const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();
    if (lane < p.plan.cluster) arrive_in_block(shared.emptied[ring.stage], lane);
  }

  // Where the result waits for TMA.
  __device__ __forceinline__ char* leaving(int part, int half) const {
    return shared.panels[kWorkPanels - 1 - (kGated ? consumer : 2 * row_panel(part) + half)];
  }

  // Has `write` fill the panels once the last tile has left them, and one thread `send` them.
  template <typename Write, typename Send>
  __device__ __forceinline__ void store_panels(Write write, Send send) const {
    wait_for_panel_stores();
    sync_warpgroup(consumer);
    write();
    fence_async_proxy();
    sync_warpgroup(consumer);
    if (threadIdx.x % kWarpgroupSize == 0) send();
  }

  __device__ __forceinline__ void send_panel(const Tile& tile, int part, int half,
                                             int column) const {
    const int row = tile.row + row_panel(part) * kPanelSide;
    store_panel(p.out_map, rows_to_store(column, row, tile.row + tile.rows),
                shared_address(leaving(part, half)));
  }

  template <typename T>
  __device__ __forceinline__ void store_halves(const Tile& tile) const {
    const auto for_each_panel = [&](auto f) {
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        if (row_panel(i / 2) * kPanelSide < tile.rows) f(i / 2, i % 2);
      }
    };
    const auto write = [&](int part, int half) {
      PanelWords words;
      round_panel<T>(words, totals[part] + half * kPanelSums);
      store_fragments<false>(shared_address(leaving(part, half)), words);
    };
    const auto send = [&](int part, int half) {
      send_panel(tile, part, half, first_column<false>(tile, rank) + half * kPanelSide);
    };
    store_panels([&] { for_each_panel(write); }, [&] { for_each_panel(send); });
  }

  __device__ __forceinline__ void store_floats(const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kParts * 64; i += 2) {
      const int row = row_panel(i / 64) * kPanelSide + row_of_sum(i);
      const int column = first_column<false>(tile, rank) + column_of_sum(i % 64);
      store_if(row < tile.rows && column < p.columns,
               p.out.as<float>() + int64_t{tile.row + row} * p.columns + column,
               Floats<2>{totals[i / 64][i % 64], totals[i / 64][i % 64 + 1]});
    }
  }

  __device__ __forceinline__ void store_activated(const Tile& tile) {
    const int column = first_column<true>(tile, rank);
    Totals& values = totals[0];
    Floats<2> largest{};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      values[i] = SwiGlu<float>(values[i], totals[1][i], p.limit).value;
      largest[i / 2 % 2] = max_or_nan(largest[i / 2 % 2], fabsf(values[i]));
    }
    const auto inverses = Floats<2>::from([&](int h) {
      const float scale = block_scale(warp_max(largest[h], 4), false);
      const int row = consumer * kPanelSide + row_of_sum(2 * h);
      if (threadIdx.x % 4 == 0 && row < tile.rows)
        p.out_scales.at(0, tile.row + row, column / kScaleBlock) = scale;
      return reciprocal(scale);
    });
    const auto write = [&] {
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        char* to = leaving(0, 0) + vector_offset(row_of_sum(i), i / 8) + column_of_sum(i % 8);
        store(reinterpret_cast<uint8_t*>(to),
              Fp8Encoder::e4m3(Floats<2>{values[i], values[i + 1]} * inverses[i / 2 % 2]));
      }
    };
    store_panels(write, [&] { send_panel(tile, 0, 0, column / 2); });
  }
};

#endif  // PADDLE_OPS_HOPPER_CODE

template <bool kGated>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    fp8_wgmma_kernel(const __grid_constant__ Params p) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  PipelineShared& shared = *reinterpret_cast<PipelineShared*>(memory);
  const int rank = rank_in_pair(p.plan);
  const PanelLoader<Form::kTransposedRhs> loader{p.maps, p.plan, shared, rank};
  run_pipeline(
      p.plan, shared,
      [&](int warp) {
        if (warp == 2) prefetch_map(p.maps.lhs), prefetch_map(p.maps.rhs);
      },
      [&] {
        kGated ? load_tiles(p.plan, shared, GatedLoader{loader, p.columns})
               : load_tiles(p.plan, shared, loader);
      },
      [&](int consumer) { ScalingConsumer<kGated>{p, shared, rank, consumer}.run(); },
      [&] { copy_tiles(p.plan, shared, ScaleCopier<kGated>{p, shared, rank}); });
#endif
}

template <bool kGated>
void launch_kernel(const Fp8Gemm& gemm, float limit, const Scales& out_scales, const Gpu& gpu) {
  constexpr int kOwnColumns = (kGated ? 2 : 1) * kScaleBlock;
  constexpr int kBand = 6;
  // To TMA and the schedule, two codes are one element.
  GroupedGemm pairs = gemm;
  pairs.k /= 2;
  for (Matrices* operand : {&pairs.lhs, &pairs.rhs}) {
    *operand = {
        {operand->data, DType::kFloat16}, operand->row_stride / 2, operand->group_stride / 2};
  }
  const int rows = tile_rows_for(gemm.groups, (kGated ? 2 : kMostRowPanels) * kPanelSide);
  const int cluster = rows > kPanelSide && gemm.n > kOwnColumns ? 2 : 1;
  const int columns = gemm.n / (kGated ? 2 : 1), elements = columns / (kGated ? 2 : 1);
  Params params{OperandMaps(pairs),
                {},
                gemm.lhs_scales,
                gemm.rhs_scales,
                out_scales,
                gemm.out,
                columns,
                limit,
                {pairs, {rows, cluster * kOwnColumns, kPanelSide, kBand}, gpu, kOwnColumns}};
  if (gemm.out.dtype != DType::kFloat32) {
    params.out_map =
        map_rows_to_store({{gemm.out.data, DType::kFloat16}, elements}, gemm.groups.rows, elements);
  }
  const int leaving = rows / kPanelSide * (kGated ? 1 : 2);
  params.plan.stages =
      std::min((kWorkPanels - leaving) * kPanelBytes / params.plan.stage_bytes, kMostStages);
  launch_persistent(fp8_wgmma_kernel<kGated>, params, gemm.groups, gpu);
}

}  // namespace

void fp8_gemm_wgmma(const Fp8Gemm& gemm, const Gpu& gpu) { launch_kernel<false>(gemm, 0, {}, gpu); }

void fp8_gated_gemm(const Fp8Gemm& gemm, float limit, const Scales& out_scales, const Gpu& gpu) {
  launch_kernel<true>(gemm, limit, out_scales, gpu);
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_SM90A
