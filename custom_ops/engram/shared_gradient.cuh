// How backward adds up dv over the branches of a warp.
#pragma once

#include "engram/columns.cuh"
#include "engram/parked.cuh"

namespace paddle_ops {

// A warp holds all branches of its columns, so that dv is a sum over lanes.
constexpr int kMostBranches = 8;

// An unaligned ring has no room for lanes that are left over.
__host__ __device__ constexpr int lanes_per_branch(int branches, bool aligned) {
  while (!aligned && kWarpSize % branches) ++branches;
  return kWarpSize / branches;
}

// dv, which is the sum of what the warp's branches each found. The first 2, 4 or 8 branches share
// out the adding and the writing.
template <typename T, bool kAligned, int kLanes, int kGap>
class SharedGradient {
 public:
  static constexpr int N = kVectorLength<T>;

  __device__ SharedGradient(const GateConvBackward& args, const Columns<T, kAligned>& columns)
      : SharedGradient(args, columns, columns.branch * share(kLanes ? 1 : args.branches)) {}

  // It overwrites the thread's chunks of two rows, which lie kGap floats apart.
  __device__ void write(int token, const Floats<N>& dv, T* chunk) const {
    if (kLanes == kWarpSize || (kAligned && branches_ == 1)) return output_.write(token, dv);
    Parked<N, kGap * sizeof(float)>{chunk}.write(dv);
    __syncwarp();
    const float* first = reinterpret_cast<const float*>(chunk) + first_;
    if (output_.writes()) add_and_write<2, kMostBranches>(token, first);
    __syncwarp();
  }

  __device__ void write_zeros(int token) const { output_.write_zeros(token, share(branches_)); }

 private:
  // How many of a thread's elements each branch takes.
  __host__ __device__ static constexpr int share(int branches) {
    return branches < 2 ? N : branches < 4 ? N / 2 : branches < 8 || N < 8 ? N / 4 : 1;
  }

  // In floats, between the chunks of two branches. Unaligned, each has one chunk more.
  __host__ __device__ static constexpr int apart(int branches) {
    return 4 * (lanes_per_branch(branches, kAligned) + !kAligned);
  }

  __device__ SharedGradient(const GateConvBackward& args, const Columns<T, kAligned>& columns,
                            int element)
      : branches_(kLanes ? 1 : args.branches),
        first_(pinned(element / 4 * kGap + element % 4 -
                      columns.branch * 4 * (columns.lanes + !kAligned))),
        output_(args.dv, args.width, element < N ? columns.apart(element) : -1,
                from_element(columns, element)) {}

  // For kFewest to kMost branches. Each count has its own code, since working out the addresses
  // would cost more than the adding.
  template <int kFewest, int kMost>
  __device__ void add_and_write(int token, const float* first) const {
    if constexpr (kFewest < kMost) {
      constexpr int kMiddle = (kFewest + kMost + 1) / 2;
      branches_ < kMiddle ? add_and_write<kFewest, kMiddle - 1>(token, first)
                          : add_and_write<kMiddle, kMost>(token, first);
    } else {
      auto total = widen(load<share(kMost)>(first));
#pragma unroll
      for (int i = 1; i < kMost; ++i) total += widen(load<share(kMost)>(first + i * apart(kMost)));
      output_.write(token, total);
    }
  }

  __device__ static Columns<T, kAligned> from_element(Columns<T, kAligned> columns, int i) {
    if constexpr (!kAligned) columns.left -= columns.apart(i);
    return columns;
  }

  int branches_;
  int first_;  // from the thread's chunk to the first branch's part of its sum
  Output<T, kAligned> output_;
};

}  // namespace paddle_ops
