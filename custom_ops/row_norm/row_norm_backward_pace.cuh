// How far ahead the teams read. With more in flight than keeps memory busy, some blocks run ahead
// of the others, and the call waits for the last: up to 5% on large inputs.
#pragma once

#include "common/cuda/launch.cuh"

namespace paddle_ops {

// When a warp asks for its next row, from the most in flight to the least.
enum class Refill {
  kAtOnce,        // as soon as it has read a row out of its ring
  kAfterWriting,  // that row's results
  kOnArrival,     // of the row that it asked for last
};

inline bool is_worth_pacing(int turns, const Gpu& gpu) { return gpu.hopper && turns >= 8; }

// For blocks that read `bytes` in each of their turns. The limits were measured on an H100, where
// they stand for 24 and 32 KB. As times, they leave a card with faster memory more in flight.
inline Refill refill_for(int64_t bytes, int turns, const Gpu& gpu) {
  if (!is_worth_pacing(turns, gpu)) return Refill::kAtOnce;
  const double turn = bytes * gpu.sm_count / gpu.peak_bytes_per_microsecond;
  return turn < 0.94 ? Refill::kAtOnce : turn < 1.25 ? Refill::kAfterWriting : Refill::kOnArrival;
}

// Aligned rows can reach the memory's full rate, so their warps keep in step by the clock. One that
// is early has a row in flight, and one that is late has two. None ever waits for the clock, so
// inputs that are in L2 still come faster, and a wrong rate only loses the gain.
class Timetable {
 public:
  // For turns in which the whole grid moves `bytes`. Zero means that there is no timetable.
  static unsigned nanoseconds_a_turn(int64_t bytes, int turns, const Gpu& gpu) {
    constexpr double kShareOfPeak = 0.915;  // on an H100, 0.885 to 0.93 all gain
    if (!is_worth_pacing(turns, gpu)) return 0;
    return 1e3 * bytes / (kShareOfPeak * gpu.peak_bytes_per_microsecond);
  }

  __device__ __forceinline__ explicit Timetable(unsigned turn)
      : turn_(turn), due_(turn ? now() + kFirstTrip : 0) {}

  // Once for each turn.
  __device__ __forceinline__ Refill next_refill() {
    if (turn_ == 0) return Refill::kAtOnce;
    due_ += turn_;
    return int(now() - due_) > 0 ? Refill::kAtOnce : Refill::kOnArrival;
  }

 private:
  static constexpr unsigned kFirstTrip = 1000;  // to memory and back

  // In nanoseconds. It wraps around, so only differences count.
  __device__ __forceinline__ static unsigned now() {
    unsigned time;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
    return time;
  }

  unsigned turn_, due_;
};

}  // namespace paddle_ops
