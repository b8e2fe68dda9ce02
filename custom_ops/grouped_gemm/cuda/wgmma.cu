// Products of aligned float16 and bfloat16 operands on Hopper, such as the experts of Qwen3-MoE.
//
// It is the pipeline of common/cuda/gemm with TMA's loader and a storing epilogue. The blocks of a
// cluster of two take neighbouring columns of the same rows, and each loads half of lhs for both.

#include <algorithm>

#include "grouped_gemm/cuda/kernels.cuh"

#ifdef PADDLE_OPS_WITH_SM90A

#include "common/cuda/gemm/consumer.cuh"
#include "common/cuda/gemm/panel_loader.cuh"
#include "common/cuda/gemm/store_epilogue.cuh"

namespace paddle_ops {
namespace {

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

struct Params {
  OperandMaps maps;
  Destination to;
  FirstRows first_lhs, first_rhs;  // the second only with a transposed lhs
  bool reads_once;                 // a transposed lhs and its rhs need not stay in L2
  PipelinePlan plan;
};

template <typename T, Form kForm>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    wgmma_kernel(const __grid_constant__ Params params) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  PipelineShared& shared = *reinterpret_cast<PipelineShared*>(memory);
  const PipelinePlan& plan = params.plan;
  const int rank = rank_in_pair(plan);

  const auto prefetch = [&](int warp) {
    if (warp == 2) {
      prefetch_map(params.maps.rhs);
      prefetch_map(params.maps.lhs);
      if (!params.to.float_out) prefetch_map(params.to.map);
    } else if (warp == 5 && elected()) {
      params.first_lhs.prefetch();
      if (kForm == Form::kTransposedLhs) params.first_rhs.prefetch();
    }
  };
  const auto load = [&] {
    if (kForm == Form::kTransposedLhs && params.reads_once) {
      load_tiles(plan, shared, PanelLoader<kForm, true>{params.maps, plan, shared, rank});
    } else {
      load_tiles(plan, shared, PanelLoader<kForm>{params.maps, plan, shared, rank});
    }
  };
  const auto consume = [&](int consumer) {
    using Epilogue = StoreEpilogue<T, kForm>;
    Consumer<T, kForm, Epilogue>{plan, shared, rank, consumer, {params.to, plan, shared, consumer}}
        .run();
  };
  run_pipeline(plan, shared, prefetch, load, consume);
#endif
}

TileShape choose_tile(const GroupedGemm& gemm, const Gpu& gpu) {
  constexpr int kBand = 6;  // 4 and 8 are up to 2% slower on long groups
  TileShape shape{kMostRowPanels * kPanelSide, kBlockColumns, row_step_of(gemm.form), kBand};
  const auto tiles = [&] { return Schedule(gemm, shape).most_tiles(gemm.groups); };
  // Pairs are up to 20% faster, but take about 1 µs more to start, and save nothing on a few rows.
  const bool few_rows = gemm.groups.rows <= 32 * gemm.groups.count;
  // With one or three blocks' worth of columns, too much of a pair would idle.
  const int64_t across = ceil_div(gemm.n, kBlockColumns);
  if (tiles() > gpu.sm_count && across != 1 && across != 3 && !few_rows) shape.columns *= 2;
  // Shorter tiles spread a small product over more of the device, and make the ring deeper.
  while (shape.rows > kPanelSide && shape.columns == kBlockColumns && 2 * tiles() <= gpu.sm_count) {
    shape.rows /= 2;
  }
  return shape;
}

}  // namespace

void grouped_gemm_wgmma(const GroupedGemm& gemm, const Gpu& gpu) {
  const int64_t m = gemm.groups.rows, k = gemm.k, n = gemm.n;
  // Where the groups' matrices outweigh the rows, a prefetch costs up to 3% and gains nothing.
  const int64_t prefetched_rows = m >= gemm.groups.count * n ? m : 0;
  // Few blocks read a split, and at the same time, unless the run is long enough for them to drift.
  const bool reads_once =
      gemm.split_rows > 0 && k * n <= 512 * 512 && 2 * m * (k + n) <= gpu.l2_bytes;
  Params params{OperandMaps(gemm),
                Destination(gemm),
                {gemm.lhs, prefetched_rows, k},
                {gemm.rhs, gemm.form == Form::kTransposedLhs ? prefetched_rows : 0, n},
                reads_once,
                {gemm, choose_tile(gemm, gpu), gpu}};
  dispatch_form(gemm.form, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    const auto kernel = gemm.lhs.dtype == DType::kFloat16 ? wgmma_kernel<Half, kForm>
                                                          : wgmma_kernel<BFloat16, kForm>;
    launch_persistent(kernel, params, gemm.groups, gpu);
  });
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_SM90A
