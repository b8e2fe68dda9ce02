// How the warps of a team tell each other their sums. A team is the threads of one threadIdx.y, or,
// for rows that one block cannot hold, all the threads of a cluster.
#pragma once

#include "common/cuda/cluster.cuh"
#include "row_norm/row_norm_backward_chunks.cuh"

namespace paddle_ops {

constexpr int kTeamBlockWarps = 16;  // the most, over all of a block's teams
constexpr int kMostTeamBlocks = 8;

template <typename T>
__device__ __forceinline__ T* same_in_warp(T* in_shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(unsigned(same_in_warp(shared_address(in_shared)))));
}

template <typename Gradient>
class TeamExchange {
  static constexpr int kWarpSlots = kChunksPerWarp * Gradient::kSums;
  static constexpr int kSlots = kMostTeamBlocks * kTeamBlockWarps * kWarpSlots;
  static_assert(kMostTeamBlocks <= Gradient::kLanesPerSum, "a lane sends to one block");

 public:
  // Turns alternate between two sets, since a warp is never more than one turn ahead of another.
  struct Shared {
    float slots[2][kSlots];
#if PADDLE_OPS_HOPPER_CODE
    Barrier arrived[2];
#endif
  };

  // Every thread constructs one, and calls close() last. `warp` is its place in a team that has
  // this many `blocks`.
  __device__ __forceinline__ TeamExchange(Shared& shared, int blocks, int warp)
      : blocks_(blocks),
        warps_(same_in_warp(blocks * blockDim.x / kWarpSize)),
        team_(same_in_warp(threadIdx.y)),
        slots_(same_in_warp(shared.slots[0] + team_ * warps_ * kWarpSlots)),
        own_(Gradient::slot(warp)) {
#if PADDLE_OPS_HOPPER_CODE
    if (blocks == 1) return;
    if (threadIdx.x == 0) {
      for (Barrier& barrier : shared.arrived) barrier.init(1);
    }
    publish_barriers();
    meet_cluster();
#endif
  }

  // Work done before collect() hides the exchange.
  __device__ __forceinline__ void post(unsigned turn, const Gradient& gradient) const {
    const float total = gradient.warp_total();
    float* slot = slots(turn) + own_;
    const int block = threadIdx.x % Gradient::kLanesPerSum;
    if (blocks_ == 1) {
      if (block == 0) *slot = total;
      return;
    }
#if PADDLE_OPS_HOPPER_CODE
    if (threadIdx.x == 0) arrived(turn).arrive_expecting(warps_ * kWarpSlots * sizeof(float));
    if (block >= blocks_) return;
    store_in_block(slot, Floats<1>{total}, arrived(turn), block);
#endif
  }

  // Waits for all the team's posts. `share` is 1 / width.
  __device__ __forceinline__ void collect(unsigned turn, Gradient& gradient, float share) const {
    if (blocks_ > 1) {
#if PADDLE_OPS_HOPPER_CODE
      arrived(turn).wait(turn / 2 % 2);
#endif
    } else if (warps_ > 1) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + team_), "r"(blockDim.x) : "memory");
    }
    __syncwarp();
    gradient.template gather<kMostTeamBlocks * kTeamBlockWarps, kTeamBlockWarps>(slots(turn),
                                                                                 warps_, share);
  }

  // No block may leave while its stores to the others are under way.
  __device__ __forceinline__ void close() const {
#if PADDLE_OPS_HOPPER_CODE
    if (blocks_ > 1) meet_cluster();
#endif
  }

 private:
  __device__ __forceinline__ float* slots(unsigned turn) const {
    return slots_ + turn % 2 * kSlots;
  }

#if PADDLE_OPS_HOPPER_CODE
  // A cluster has one team, whose slots are the first.
  __device__ __forceinline__ Barrier& arrived(unsigned turn) const {
    return reinterpret_cast<Shared*>(slots_)->arrived[turn % 2];
  }

  __device__ __forceinline__ static void meet_cluster() {
    arrive_at_cluster();
    wait_for_cluster();
  }
#endif

  int blocks_, warps_, team_;
  float* slots_;
  int own_;
};

}  // namespace paddle_ops
