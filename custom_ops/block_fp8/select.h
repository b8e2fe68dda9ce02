// Which GPU kernel takes a call. Each fast one is taken wherever it can run.
#pragma once

#include <algorithm>

#include "block_fp8/args.h"
#include "common/kernel_choice.h"

namespace paddle_ops {

enum class QuantizeKernel { kGeneral, kSegments, kSquares };
constexpr KernelNames<3> kQuantizeKernels{"quantize_fp8", {"general", "segments", "squares"}};

// Whether values and codes can be moved eight at a time, within a block.
inline bool in_vectors(const Blocks& step) {
  const Matrices& codes = step.codes;
  return has_aligned_rows(step.values) && is_aligned(codes.data, 8) &&
         (step.columns | step.block_columns | codes.row_stride | codes.group_stride) % 8 == 0;
}

inline bool can_run(QuantizeKernel kernel, const Quantize& step) {
  if (kernel == QuantizeKernel::kGeneral) return !step.positions;
  if (!in_vectors(step) || step.block_columns != std::min<int64_t>(kScaleBlock, step.columns))
    return false;
  return kernel == QuantizeKernel::kSquares
             ? step.block_rows == kScaleBlock
             : step.block_rows == 1 && step.matrices == 1 && step.columns % 16 == 0;
}

inline QuantizeKernel select(const Quantize& step) {
  if (can_run(QuantizeKernel::kSegments, step)) return QuantizeKernel::kSegments;
  return can_run(QuantizeKernel::kSquares, step) ? QuantizeKernel::kSquares
                                                 : QuantizeKernel::kGeneral;
}

enum class Fp8Kernel { kGeneral, kFast };
constexpr KernelNames<2> kFp8GemmKernels{"fp8_gemm", {"general", "wgmma"}};
// `general` quantises, multiplies and activates in turn.
constexpr KernelNames<2> kFp8ExpertsKernels{"fp8_moe", {"general", "fused"}};

inline bool can_take_wgmma(const Fp8Gemm& gemm, const Device& device) {
  return device.hopper && can_map(gemm.lhs) && can_map(gemm.rhs) && gemm.rhs.group_stride > 0 &&
         gemm.k % 2 == 0 && gemm.n % 8 == 0;
}

// Up's rows must begin a block of scales.
inline bool can_fuse_experts(const Matrices& gate_up, int64_t hidden, int64_t width,
                             const Device& device) {
  return device.hopper && can_map(gate_up) && gate_up.group_stride > 0 && hidden % 16 == 0 &&
         width % kScaleBlock == 0;
}

inline bool takes_fast_kernel(const KernelNames<2>& pass, bool can_run) {
  const auto runs = [&](Fp8Kernel kernel) { return kernel == Fp8Kernel::kGeneral || can_run; };
  return choose_kernel(pass, can_run ? Fp8Kernel::kFast : Fp8Kernel::kGeneral, runs) ==
         Fp8Kernel::kFast;
}

}  // namespace paddle_ops
