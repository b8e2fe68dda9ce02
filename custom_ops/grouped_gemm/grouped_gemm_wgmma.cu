// Hopper's kernel for large products: persistent, with warps that find tiles, load them, and
// multiply.
//
// It computes the transpose, outᵀ = rhsᵀ · lhsᵀ. That puts a group's rows on the one axis along
// which wgmma has a choice of sizes, so a tile costs what its rows need, from 32 to 256. Each
// warpgroup takes 64 of the block's 128 columns. The blocks of a cluster of two take neighbouring
// columns of the same rows, and each loads half of lhs for both.
#include <algorithm>

#include "grouped_gemm/groups.cuh"

#ifdef PADDLE_OPS_WITH_WGMMA

#include "grouped_gemm/wgmma_consumer.cuh"

namespace paddle_ops {
namespace {

constexpr int kWarpgroups = 1 + kConsumers;

// The first rows of an operand. Blocks ask for them at once, so that the memory works during the
// microsecond in which they read the sizes and set up. Any tile may need them, or none.
struct FirstRows {
  const char* data;
  int bytes;

  // None if there are gaps between the rows.
  FirstRows(const Matrices& matrix, int64_t rows, int64_t columns)
      : data(matrix.as<char>()),
        bytes(matrix.row_stride == columns ? std::min<int64_t>(2 * rows * columns, 1 << 30) : 0) {}

#if PADDLE_OPS_HOPPER_CODE
  __device__ __forceinline__ void prefetch() const {
    constexpr int kBytesForBlock = 24 << 10;
    const int before = blockIdx.x * kBytesForBlock;
    if (before < bytes) prefetch_bytes(data + before, min(bytes - before, kBytesForBlock));
  }
#endif
};

struct AlignedPlan : WgmmaPlan {
  FirstRows first_lhs, first_rhs;  // the second only with a transposed lhs
};

template <typename T, Form kForm>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroupSize, 1)
    wgmma_kernel(const __grid_constant__ AlignedPlan plan) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  WgmmaShared& shared = *reinterpret_cast<WgmmaShared*>(memory);
  const int warp = same_in_warp(threadIdx.x / kWarpSize), rank = blockIdx.x & (plan.cluster - 1);
  const bool schedules = warp == 0 && rank == 0, loads = warp == 1;

  if (warp == 5 && elected()) {
    plan.first_lhs.prefetch();
    if (kForm == Form::kTransposedLhs) plan.first_rhs.prefetch();
  }
  Scheduler scheduler(plan);
  if (loads && elected()) shared.init_ring(plan.cluster, 1);
  if (warp == 3 && elected()) shared.init_queue();
  if (warp == 4 && elected()) shared.init_queue_reads(kConsumers);
  arrive_at_cluster();
  if (schedules) scheduler.find_first_tile();
  if (warp == 2) {
    prefetch_map(plan.rhs);
    prefetch_map(plan.lhs);
    prefetch_map(plan.out);
  }
  wait_for_cluster();

  if (const int warpgroup = warp / 4; warpgroup == 0) {
    shrink_registers<40>();
    if (schedules) scheduler.run(shared);
    if (loads && kForm == Form::kTransposedLhs && plan.reads_once) {
      load_tiles(plan, shared, PanelLoader<kForm, true>{plan, shared, rank});
    } else if (loads) {
      load_tiles(plan, shared, PanelLoader<kForm>{plan, shared, rank});
    }
  } else {
    grow_registers<232>();
    Consumer<T, kForm, AlignedLayout<T, kForm>>{plan, shared, rank, warpgroup - 1}.run();
  }
  // No block may leave while the other can still signal it.
  if (plan.cluster > 1) {
    arrive_at_cluster();
    wait_for_cluster();
  }
#endif
}

TileShape choose_tile(const GroupedGemm& gemm, const Gpu& gpu, int row_step) {
  constexpr int kBand = 6;  // 4 and 8 are up to 2% slower on long groups
  TileShape shape{kMostRowPanels * kPanelSide, kBlockColumns, row_step, kBand};
  const auto tiles = [&] { return Schedule(gemm, shape).most_tiles(gemm.groups); };
  // Pairs are up to 20% faster, but take about 1 µs more to start, and save nothing on a few rows.
  const bool few_rows = gemm.groups.rows <= 32 * gemm.groups.count;
  // With one or three blocks' worth of columns, too much of a pair would idle.
  const int64_t across = ceil_div(gemm.n, kBlockColumns);
  if (tiles() > gpu.sm_count && across != 1 && across != 3 && !few_rows) shape.columns *= 2;
  // Shorter tiles spread a small product over more of the card, and make the ring deeper.
  while (shape.rows > kPanelSide && shape.columns == kBlockColumns && 2 * tiles() <= gpu.sm_count) {
    shape.rows /= 2;
  }
  return shape;
}

}  // namespace

WgmmaPlan plan_wgmma(const GroupedGemm& gemm, const Gpu& gpu, int row_step) {
  const int64_t groups = gemm.groups.count, m = gemm.groups.rows, k = gemm.k, n = gemm.n;
  const TileShape shape = choose_tile(gemm, gpu, row_step);
  const int stage_panels = kConsumers + shape.rows / kPanelSide;
  // Few blocks read a piece, and at the same time, unless the run is long enough for them to drift.
  const bool reads_once =
      gemm.piece_rows > 0 && k * n <= 512 * 512 && 2 * m * (k + n) <= gpu.l2_bytes;
  WgmmaPlan plan{{},
                 {},
                 {},
                 Schedule(gemm, shape),
                 static_cast<int>(n),
                 shape.columns / kBlockColumns,
                 kRingPanels / stage_panels,
                 stage_panels * kPanelBytes,
                 reads_once,
                 nullptr,
                 gemm.bias,
                 gemm.out.dtype == DType::kFloat32 ? gemm.out.as<float>() : nullptr,
                 GroupSizes(gemm.groups, gpu)};
  const bool stacked = gemm.form == Form::kTransposedLhs;
  if (can_map(gemm.lhs)) plan.lhs = map_rows_to_load(gemm.lhs, m, k);
  if (can_map(gemm.rhs)) {
    plan.rhs = stacked ? map_rows_to_load(gemm.rhs, m, n)
               : gemm.form == Form::kPlain
                   ? map_matrices(gemm.rhs, groups, k, n)
                   : map_matrices(gemm.rhs, groups, n, k, Fetch::kTwoPanels);
  }
  const Matrices out{gemm.out, n, k * n};
  plan.out = plan.float_out || !can_map(out) ? plan.lhs  // only prefetched
             : stacked                       ? map_matrices(out, groups, k, n)
                                             : map_rows_to_store(out, m, n);
  return plan;
}

bool suits_wgmma(const GroupedGemm& gemm, const Gpu& gpu) {
  return gpu.hopper && size_of(gemm.lhs.dtype) == 2 && can_map(gemm.lhs) && can_map(gemm.rhs) &&
         (gemm.form == Form::kTransposedLhs || gemm.rhs.group_stride > 0) &&
         (gemm.out.dtype == DType::kFloat32 || can_map({gemm.out, gemm.n}));
}

void grouped_gemm_wgmma(const GroupedGemm& gemm, const Gpu& gpu) {
  // Where the groups' matrices outweigh the rows, a prefetch costs up to 3% and gains nothing.
  const int64_t m = gemm.groups.rows >= gemm.groups.count * gemm.n ? gemm.groups.rows : 0;
  AlignedPlan plan{plan_wgmma(gemm, gpu, row_step_of(gemm.form)),
                   {gemm.lhs, m, gemm.k},
                   {gemm.rhs, gemm.form == Form::kTransposedLhs ? m : 0, gemm.n}};
  dispatch_form(gemm.form, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    const auto kernel = gemm.lhs.dtype == DType::kFloat16 ? wgmma_kernel<Half, kForm>
                                                          : wgmma_kernel<BFloat16, kForm>;
    launch_persistent(kernel, kWarpgroups, plan, gemm.groups, gpu);
  });
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_WGMMA
