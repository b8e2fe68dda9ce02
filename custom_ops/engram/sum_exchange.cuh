// The shared memory through which the warps and blocks of a row pass their sums.
#pragma once

#include "common/cuda/async_copy.cuh"
#include "engram/sweep.cuh"

namespace paddle_ops {

// Every thread of the cluster constructs one, and goes through the same rounds. A block barrier
// must come before the first.
class SumExchange {
 public:
  // No block may leave while its stores to the others are under way.
  __device__ void finish() const {
#if PADDLE_OPS_HOPPER_CODE
    if (sweep_.exchange == Exchange::kCluster) synchronise_cluster();
#endif
  }

 protected:
  __device__ SumExchange(const Sweep& sweep, char* shared)
      : sweep_(sweep), shared_(shared + sweep.sums_offset) {
    for (int i = threadIdx.x; i < 2 * sweep.padded_sums; i += blockDim.x) slots()[i] = 0;
#if PADDLE_OPS_HOPPER_CODE
    if (sweep.exchange == Exchange::kCluster) {
      if (threadIdx.x == 0) barriers()[0].init(1), barriers()[1].init(1);
      publish_barriers();
      synchronise_cluster();
    }
#endif
  }

  // Rounds alternate between two sets, since a warp is never more than one round ahead of another.
  __device__ float* slots() const {
    return reinterpret_cast<float*>(shared_ + kBarrierBytes) + round_ % 2 * sweep_.padded_sums;
  }

  // This round's sums, where the kernel runs twice.
  __device__ float* global_slots() const {
    const int64_t round = int64_t{blockIdx.z * gridDim.y + blockIdx.y} * sweep_.rounds + round_;
    return sweep_.global_sums + round * sweep_.sums_per_round;
  }

#if PADDLE_OPS_HOPPER_CODE
  // By one thread of each block, once a round.
  __device__ void expect_cluster() const {
    barriers()[round_ % 2].arrive_expecting(sweep_.sums_per_round * sizeof(float));
  }

  // st.async signals the receiver's barrier itself. A cluster barrier would also wait for all of
  // the thread's stores to global memory.
  __device__ void send(int block, const float* slot, float value) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
                 :
                 : "r"(address_in(block, slot)), "r"(address_in(block, barriers() + round_ % 2)),
                   "f"(value)
                 : "memory");
  }

  __device__ void send(int block, const float* slot, const Floats<4>& values) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%2, %3, %4, %5}, [%1];"
        :
        : "r"(address_in(block, slot)), "r"(address_in(block, barriers() + round_ % 2)),
          "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
        : "memory");
  }

  __device__ void wait_for_cluster() const { barriers()[round_ % 2].wait(round_ / 2 % 2); }
#else
  __device__ void expect_cluster() const { __trap(); }
  template <typename Values>
  __device__ void send(int, const float*, const Values&) const {}
  __device__ void wait_for_cluster() const { __trap(); }
#endif

  const Sweep& sweep_;
  unsigned round_ = 0;

 private:
#if PADDLE_OPS_HOPPER_CODE
  __device__ Barrier* barriers() const { return reinterpret_cast<Barrier*>(shared_); }

  __device__ static uint32_t address_in(int block, const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(block));
    return address;
  }

  __device__ static void synchronise_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
#endif

  char* shared_;
};

}  // namespace paddle_ops
