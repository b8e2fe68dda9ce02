// The kernel for every supported card.
#include "grouped_gemm/block_product.cuh"

namespace paddle_ops {

void grouped_gemm_portable(const GroupedGemm& gemm, const Gpu& gpu) {
  if (gemm.lhs.dtype == DType::kFloat32) return launch_block_gemm<float, Float32Product>(gemm, gpu);
  if (gemm.lhs.dtype == DType::kFloat16)
    return launch_block_gemm<Half, TensorCoreProduct>(gemm, gpu);
  launch_block_gemm<BFloat16, TensorCoreProduct>(gemm, gpu);
}

}  // namespace paddle_ops
