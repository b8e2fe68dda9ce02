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

// How long memory takes, at its peak rate, to bring every SM this many bytes.
inline double microseconds_to_deliver(int64_t bytes_per_sm, const Gpu& gpu) {
  thread_local int card = -1, kilohertz = 0, bits = 0;
  if (card != gpu.index) {  // asking for the clock is slow
    const char* doing = "reading the card's memory rate";
    check_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, gpu.index), doing);
    check_cuda(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, gpu.index), doing);
    card = gpu.index;
  }
  const double bytes_per_microsecond = 2 * (kilohertz / 1e3) * (bits / 8);
  return bytes_per_microsecond > 0 ? bytes_per_sm * gpu.sm_count / bytes_per_microsecond : 0;
}

// For blocks that read `bytes` in each of their turns. The limits were measured on an H100, where
// they stand for 24 and 32 KB. As times, they leave a card with faster memory more in flight.
inline Refill refill_for(int64_t bytes, int turns, const Gpu& gpu) {
  if (!gpu.hopper || turns < 8) return Refill::kAtOnce;
  const double turn = microseconds_to_deliver(bytes, gpu);
  return turn < 0.94 ? Refill::kAtOnce : turn < 1.25 ? Refill::kAfterWriting : Refill::kOnArrival;
}

}  // namespace paddle_ops
