// The kernels that need no wgmma: which one, and with which product, for each dtype and card.
#include "grouped_gemm/block_product.cuh"
#include "grouped_gemm/short_sums.cuh"
#include "grouped_gemm/widened_product.cuh"

namespace paddle_ops {

void grouped_gemm_block(const GroupedGemm& gemm, const Gpu& gpu) {
  if (suits_short_sums(gemm, gpu)) return launch_short_sums(gemm, gpu);
  dispatch_float(gemm.lhs.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (std::is_same_v<T, float>) {
      if constexpr (kWithWgmma) {
        if (gpu.hopper) return launch_block_gemm<T, WidenedProduct>(gemm, gpu);
      }
      launch_block_gemm<T, Float32Product>(gemm, gpu);
    } else {
      launch_block_gemm<T, TensorCoreProduct>(gemm, gpu);
    }
  });
}

}  // namespace paddle_ops
