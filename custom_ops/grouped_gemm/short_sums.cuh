// The mma.sync kernel for trans_lhs with many tiles. A group's rows make short sums, so the ring of
// stages does not start afresh for each tile: its loads run on into the next one.
#pragma once

#include "grouped_gemm/block_product.cuh"

namespace paddle_ops {

constexpr int kBlocksInSm = 2;

template <typename T>
using ShortSumsRing = SlabRing<T, Form::kTransposedLhs>;

template <typename T>
struct ShortSumsShared {
  typename ShortSumsRing<T>::Stage stages[kSlabStages];
  TileQueue queue;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, kBlocksInSm)
    short_sums_kernel(const __grid_constant__ BlockPlan plan, int turns) {
  using Product = TensorCoreProduct<T, true, true>;
  constexpr int kRows = Product::kMostRows, kStepDepth = 16;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<ShortSumsShared<T>*>(memory);
  TileQueue& queue = shared.queue;

  queue.refill(plan, 0, turns);
  __syncthreads();
  ShortSumsRing<T> ring(shared.stages, plan.lhs, plan.rhs, queue[0], plan.n);
  unsigned loading = 0;  // every tile takes a stage, so this is at most two turns ahead
  const auto run_on = [&] {
    if (ring.has_requested_all()) ring.run_on(plan.lhs, plan.rhs, queue[++loading], plan.n);
  };
  ring.template request_first_stages<true>(run_on);
  ring.wait_for_current();

  for (unsigned turn = 0; queue[turn].rows > 0; ++turn) {
    const Tile& tile = queue[turn];
    Product product;
    // As in add_all(), except that even the last stage makes its requests and advances.
    typename Product::Fragments even = Product::template load_step<kRows>(ring.current(), 0), odd;
    int depth = tile.depth;
#pragma unroll 1
    do {
      run_on();
      odd = Product::template load_step<kRows>(ring.current(), 1);
      ring.template request_lhs<kRows, true>();
      product.template add_step<kRows>(even);
      even = Product::template load_step<kRows>(ring.current(), 2);
      ring.template request_rhs<true>();
      product.template add_step<kRows>(odd);
      if (depth <= 2 * kStepDepth) {
        ring.advance();
        break;
      }
      odd = Product::template load_step<kRows>(ring.current(), 3);
      product.template add_step<kRows>(even);
      ring.advance();
      even = Product::template load_step<kRows>(ring.current(), 0);
      product.template add_step<kRows>(odd);
    } while ((depth -= 4 * kStepDepth) > 0);

    T* out = plan.out.as<T>() + plan.schedule.result_row(tile) * plan.n + tile.column;
    product.store_rounded(out, plan.n, tile.rows, plan.n - tile.column, &ring.spare());
    if ((turn + 3) % kBlockWarps == 0) queue.refill(plan, turn + 3, turns);
    __syncthreads();
  }
  ring.drain();
}

inline int64_t whole_tiles(const GroupedGemm& gemm) {
  return gemm.groups.count * ceil_div(gemm.k, kBlockSide) * ceil_div(gemm.n, kBlockSide);
}

// It pays where a block has several tiles, and computes short ones in full.
inline bool suits_short_sums(const GroupedGemm& gemm, const Gpu& gpu) {
  return gemm.form == Form::kTransposedLhs && size_of(gemm.lhs.dtype) == 2 && is_in_vectors(gemm) &&
         8 * gemm.k >= 7 * round_up(gemm.k, kBlockSide) &&
         whole_tiles(gemm) > kMostBlocksForSm * gpu.sm_count;
}

inline void launch_short_sums(const GroupedGemm& gemm, const Gpu& gpu) {
  const BlockPlan plan = plan_blocks(gemm, gpu, kBlockSide);
  // Blocks that run together stay within a few groups: up to 5% faster than one long row of blocks.
  const int turns = ceil_div(whole_tiles(gemm), kMostBlocksForSm * gpu.sm_count);
  const int across = kBlocksInSm * gpu.sm_count;
  const dim3 grid(across, ceil_div(whole_tiles(gemm), across * turns));
  launch(gemm.lhs.dtype == DType::kFloat16 ? short_sums_kernel<Half> : short_sums_kernel<BFloat16>,
         gpu, {grid, kBlockThreads, sizeof(ShortSumsShared<Half>)}, plan, turns);
}

}  // namespace paddle_ops
