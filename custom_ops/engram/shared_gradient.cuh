// How backward adds up dv over the branches of a warp.
#pragma once

#include "engram/columns.cuh"

namespace paddle_ops {

// A warp holds all branches of its columns, so that dv is a sum over lanes.
constexpr int kMostBranches = 8;

// A thread's floats in its chunks of several rows of shared memory.
template <int N, int kBytesApart>
struct Parked {
  void* chunk;

  __device__ float* four(int i) const { return static_cast<float*>(chunk) + i * kBytesApart / 4; }

  __device__ void write(const Floats<N>& values) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      store(four(i), narrow<float>(Floats<4>::from([&](int j) { return values[4 * i + j]; })));
    }
  }

  __device__ Floats<N> read() const {
    return Floats<N>::from([&](int i) { return widen(load<4>(four(i / 4)))[i % 4]; });
  }
};

// dv, which is the sum of what the warp's branches each found. Each of the first branches adds up
// and writes four elements.
template <typename T, bool kAligned, int kLanes, int kGap>
class SharedGradient {
 public:
  static constexpr int N = kVectorLength<T>;

  __device__ SharedGradient(const GateConvBackward& args, const Columns<T, kAligned>& columns)
      : branches_(args.branches),
        // Unaligned, each branch has one chunk more.
        apart_(4 * (columns.lanes + !kAligned)),
        first_(pinned(columns.branch * (kGap - apart_))),
        output_(args.dv, args.width,
                columns.branch < N / 4 ? columns.apart(4 * columns.branch) : -1,
                from_element(columns, 4 * columns.branch)) {}

  // It overwrites the thread's chunks of two rows, which lie kGap floats apart.
  __device__ void write(int token, const Floats<N>& dv, T* chunk) const {
    if (is_alone()) return output_.write_through(chunk, token, dv);
    Parked<N, kGap * sizeof(float)>{chunk}.write(dv);
    __syncwarp();
    const float* first = reinterpret_cast<const float*>(chunk) + first_;
    const auto of = [&](int branch, bool exists) {
      return widen(exists ? load<4>(first + branch * apart_) : Packed<float, 4>{});
    };
    if (output_.writes()) {
      Floats<4> total = (of(0, true) + of(1, true)) + (of(2, branches_ > 2) + of(3, branches_ > 3));
      if (branches_ > 4) {
        total +=
            (of(4, true) + of(5, branches_ > 5)) + (of(6, branches_ > 6) + of(7, branches_ > 7));
      }
      output_.write(token, total);
    }
    __syncwarp();
  }

  __device__ void write_zeros(int token) const {
    is_alone() ? output_.write(token, Floats<N>{}) : output_.write(token, Floats<4>{});
  }

 private:
  __device__ bool is_alone() const { return kLanes == kWarpSize || (kAligned && branches_ == 1); }

  __device__ static Columns<T, kAligned> from_element(Columns<T, kAligned> columns, int i) {
    if constexpr (!kAligned) columns.left -= columns.apart(i);
    return columns;
  }

  int branches_, apart_;
  int first_;  // from the thread's chunk to the first branch's part of its sum
  Output<T, kAligned> output_;
};

}  // namespace paddle_ops
