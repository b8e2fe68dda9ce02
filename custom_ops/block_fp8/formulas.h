// A block's scale, from its largest magnitude.
#pragma once

#include "common/fp8.h"

namespace paddle_ops {

// NaN if that is NaN or infinite, so that the whole block becomes NaN.
PADDLE_OPS_INLINE float block_scale(float largest, bool power_of_two) {
  if (!(largest < INFINITY)) return NAN;
  const float scale = (largest > 1e-10f ? largest : 1e-10f) / 448;
  return power_of_two ? bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7fffff) & 0x7f800000)
                      : scale;
}

}  // namespace paddle_ops
