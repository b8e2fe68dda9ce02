// Which GPU kernels take a call. can_run says what is correct, and select what is fast.
#pragma once

#include "common/kernel_choice.h"
#include "delta_rule/args.h"

namespace paddle_ops {

enum class Kernel { kGeneral, kChunks };
constexpr KernelNames<2> kForwardKernels{"delta_rule_forward", {"general", "chunks"}};
constexpr KernelNames<2> kBackwardKernels{"delta_rule_backward", {"general", "chunks"}};

constexpr int kChunkTokens = 64, kChunkHeadWidth = 128;

inline bool can_run(Kernel kernel, const DeltaRule& args, bool by_token, const Device& device) {
  if (kernel == Kernel::kGeneral) return true;
  return device.hopper && !by_token && is_half(args.v.dtype) && args.tokens > 0 &&
         args.key_dim == kChunkHeadWidth && args.value_dim == kChunkHeadWidth;
}

inline Kernel select(const DeltaRule& args, bool by_token, const Device& device) {
  // Each sequence takes a whole chunk's time and scratch, so very short ones go token by token.
  const bool fills_chunks = args.tokens >= int64_t{args.sequences} * (kChunkTokens / 8);
  return fills_chunks && can_run(Kernel::kChunks, args, by_token, device) ? Kernel::kChunks
                                                                          : Kernel::kGeneral;
}

}  // namespace paddle_ops
