// The persistent kernel for rows of any alignment. It has two more warpgroups, which realign them.
#include "grouped_gemm/groups.cuh"

#ifdef PADDLE_OPS_WITH_WGMMA

#include "grouped_gemm/wgmma_consumer.cuh"
#include "grouped_gemm/wgmma_realign.cuh"

namespace paddle_ops {
namespace {

constexpr int kWarpgroups = 1 + kRealigners + kConsumers;

template <typename T, Form kForm>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroupSize, 1)
    realigning_kernel(const __grid_constant__ RealigningPlan plan) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  WgmmaShared& shared = *reinterpret_cast<WgmmaShared*>(memory);
  const int warp = same_in_warp(threadIdx.x / kWarpSize), rank = blockIdx.x & (plan.cluster - 1);
  const bool schedules = warp == 0 && rank == 0, loads = warp == 1;

  Scheduler scheduler(plan);
  if (loads && elected()) shared.init_ring(plan.cluster, kRealigners * kWarpgroupSize);
  if (warp == 3 && elected()) shared.init_queue();
  if (warp == 4 && elected()) shared.init_queue_reads(kConsumers + kRealigners);
  if (warp == 5 && elected()) shared.init_loads();
  arrive_at_cluster();
  if (schedules) scheduler.find_first_tile();
  if (warp / kRowClasses == 1) {
    prefetch_map(plan.rhs_rows.used ? plan.rhs_rows.maps[warp % kRowClasses] : plan.rhs);
    prefetch_map(plan.lhs_rows.used ? plan.lhs_rows.maps[warp % kRowClasses] : plan.lhs);
  }
  wait_for_cluster();

  if (const int warpgroup = warp / 4; warpgroup == 0) {
    shrink_registers<32>();
    if (schedules) scheduler.run(shared);
    if (loads) load_tiles(plan, shared, ClassLoader<kForm>{plan, shared, rank});
  } else if (warpgroup <= kRealigners) {
    shrink_registers<64>();
    Realigner<kForm>{plan, shared, warpgroup - 1}.run();
  } else {
    grow_registers<160>();
    Consumer<T, kForm, RealignedLayout<T>>{plan, shared, rank, warpgroup - 1 - kRealigners}.run();
  }
  // No block may leave while the other can still signal it.
  if (plan.cluster > 1) {
    arrive_at_cluster();
    wait_for_cluster();
  }
#endif
}

// An operand's matrices.
struct Stack {
  Matrices matrices;
  int64_t count, rows_in_one, columns;

  int64_t rows_in_group() const { return matrices.group_stride / matrices.row_stride; }
  // As one matrix.
  int64_t rows() const { return (count - 1) * rows_in_group() + rows_in_one; }

  bool can_load() const {
    if (rows_in_one == 0 || columns == 0 || matrices.row_stride <= 0) return false;
    if (count > 1 && matrices.group_stride <= 0) return false;
    if (can_map(matrices)) return true;
    constexpr int64_t kMost = int64_t{1} << 30;
    return matrices.group_stride % matrices.row_stride == 0 && matrices.row_stride < kMost / 8 &&
           rows() >= kRowClasses && rows() <= kMost;
  }

  RowClasses classes(bool transposed) const {
    if (can_map(matrices)) return {};
    const int64_t stride = matrices.row_stride;
    RowClasses classes{{},
                       true,
                       static_cast<int>(rows_in_group()),
                       static_cast<unsigned>(reinterpret_cast<uintptr_t>(matrices.data) / 2 % 8),
                       static_cast<unsigned>(stride % 8)};
    for (int row = 0; row < kRowClasses; ++row) {
      const int late = (classes.skew + row * classes.step) % 8;
      const Matrices every_eighth{matrices + (row * stride - late), 8 * stride, 8 * stride};
      classes.maps[row] = map_plain_boxes(every_eighth, ceil_div(rows() - row, kRowClasses),
                                          late + columns, box_of(transposed));
    }
    return classes;
  }
};

Stack lhs_of(const GroupedGemm& gemm) { return {gemm.lhs, 1, gemm.groups.rows, gemm.k}; }

Stack rhs_of(const GroupedGemm& gemm) {
  if (gemm.form == Form::kTransposedLhs) return {gemm.rhs, 1, gemm.groups.rows, gemm.n};
  if (gemm.form == Form::kPlain) return {gemm.rhs, gemm.groups.count, gemm.k, gemm.n};
  return {gemm.rhs, gemm.groups.count, gemm.n, gemm.k};
}

// An operand that is small beside the other is cheaper to align once, in a copy, than in each tile.
GroupedGemm with_small_operands_aligned(GroupedGemm gemm, const Gpu& gpu) {
  constexpr int kShortestSums = 512;  // under this, the launch costs more than it saves
  if (usual_depth(gemm) < kShortestSums || gemm.piece_rows > 0) return gemm;
  int64_t bytes_left = affordable_scratch(gemm);
  const auto aligned = [&](const Stack& stack) {
    const int64_t stride = round_up(stack.columns, kPanelSide);
    const int64_t bytes = 2 * stack.count * stack.rows_in_one * stride;
    if (can_map(stack.matrices) || bytes > bytes_left) return stack.matrices;
    bytes_left -= bytes;
    return spaced_copy(stack.matrices, stack.count, stack.rows_in_one, stack.columns, stride, gpu);
  };
  gemm.lhs = aligned(lhs_of(gemm));
  gemm.rhs = aligned(rhs_of(gemm));
  return gemm;
}

// The plan has more than 4 KiB.
bool driver_takes_large_parameters() {
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version), "reading the driver's version");
  return version >= 12010;
}

}  // namespace

bool suits_realigning(const GroupedGemm& gemm, const Gpu& gpu) {
  return gpu.hopper && size_of(gemm.lhs.dtype) == 2 && lhs_of(gemm).can_load() &&
         rhs_of(gemm).can_load() && driver_takes_large_parameters();
}

void grouped_gemm_realigning(const GroupedGemm& given, const Gpu& gpu) {
  const GroupedGemm gemm = with_small_operands_aligned(given, gpu);
  RealigningPlan plan{plan_wgmma(gemm, gpu, kPanelSide),
                      lhs_of(gemm).classes(gemm.form == Form::kTransposedLhs),
                      rhs_of(gemm).classes(gemm.form != Form::kTransposedRhs), gemm.out.data};
  plan.stages = kRealignedStages, plan.stage_bytes = kStageSlabs * kSlabBytes;
  dispatch_form(gemm.form, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    const auto kernel = gemm.lhs.dtype == DType::kFloat16 ? realigning_kernel<Half, kForm>
                                                          : realigning_kernel<BFloat16, kForm>;
    launch_persistent(kernel, kWarpgroups, plan, gemm.groups, gpu);
  });
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_WGMMA
