// How far ahead the teams read. With more in flight than keeps memory busy, some blocks run ahead
// of the others, and the call waits for the last: about 2% on large inputs.
#pragma once

#include "common/cuda/launch.cuh"

namespace paddle_ops {

// When a warp asks for its next row, from the most in flight to the least.
enum class Refill {
  kAtOnce,        // as soon as it has read a row out of its ring
  kAfterWriting,  // that row's results
  kOnArrival,     // of the row that it asked for last
};

// For blocks that read `bytes` in each of their turns. The limits were measured on an H100, where
// they stand for 24 and 32 KB. As times, they leave a card with faster memory more in flight.
inline Refill refill_for(int64_t bytes, int turns, const Gpu& gpu) {
  if (!gpu.hopper || turns < 8) return Refill::kAtOnce;
  const double turn = bytes * gpu.sm_count / gpu.peak_bytes_per_microsecond;
  return turn < 0.94 ? Refill::kAtOnce : turn < 1.25 ? Refill::kAfterWriting : Refill::kOnArrival;
}

}  // namespace paddle_ops
