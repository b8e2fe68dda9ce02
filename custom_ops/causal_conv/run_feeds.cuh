// How one channel's run of tokens gets from channel-last memory into a thread's registers and back,
// a round of tokens at a time.
#pragma once

#include "causal_conv/kernels.cuh"
#include "common/cuda/mma.cuh"

namespace paddle_ops {

constexpr int kRound = kWideLags;
using Round = Floats<kRound>;

// A run's tokens in one tensor. With a 32-bit step, an address takes one instruction.
template <typename T>
struct Tokens {
  T* first;
  int step_bytes;

  __device__ __forceinline__ T* operator[](int i) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + int64_t{i} * step_bytes);
  }

  __device__ __forceinline__ Tokens operator+(int i) const { return {(*this)[i], step_bytes}; }

  // Calls f(i, i < count). Full rounds need no checks.
  template <typename F>
  __device__ __forceinline__ static void for_each(int count, F&& f) {
    if (count >= kRound) {
#pragma unroll
      for (int i = 0; i < kRound; ++i) f(i, true);
    } else {
#pragma unroll
      for (int i = 0; i < kRound; ++i) f(i, i < count);
    }
  }

  // Zeros from `count` on.
  __device__ __forceinline__ Scalars<T, kRound> read(int count) const {
    Scalars<T, kRound> loaded;
    for_each(count,
             [&](int i, bool inside) { loaded.of[i] = Scalar<T>::load_if(inside, (*this)[i]); });
    return loaded;
  }

  __device__ __forceinline__ void write(int count, const Round& values) const {
    for_each(count, [&](int i, bool inside) {
      if (inside) store_one((*this)[i], values[i]);
    });
  }

  // A warp's lanes share out the tokens.
  __device__ __forceinline__ void prefetch(int count) const {
    const int i = threadIdx.x % kRound;
    if (i < count) prefetch_to_l2((*this)[i]);
  }
};

// Backward's tensors, element by element: any dtype and alignment.
template <typename Element>
struct DirectFeed {
  using T = Element;
  Tokens<T> x, dy, dx;

  __device__ __forceinline__ static int64_t channel_of(int64_t thread) { return thread; }

  // `left` counts the tokens that are still to be read.
  __device__ __forceinline__ void start(int left) {}

  __device__ __forceinline__ void read(int left, Round& inputs, Round& doutputs) {
    const auto x_loaded = x.read(left), dy_loaded = dy.read(left);
    x = x + kRound, dy = dy + kRound;
    x.prefetch(left - kRound);
    dy.prefetch(left - kRound);
    inputs = x_loaded.values(), doutputs = dy_loaded.values();
  }

  __device__ __forceinline__ void write(int count, const Round& dinputs) {
    dx.write(count, dinputs);
    dx = dx + kRound;
  }
};

// The same in a tenth of the instructions, on Hopper, where a warp's channels are four aligned
// vectors of 16-bit elements. Lane l copies vector l mod 4 of tokens l / 4 and 8 + l / 4, a round
// ahead. Transposed as 8 × 8 blocks, they give it element l / 4 of that vector in every token.
template <typename Element>
struct StagedFeed {
  using T = Element;
  enum Stage { kX, kDy, kDx };
  static constexpr int kHalf = kRound / 2;
  Tokens<T> x, dy, dx;

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ static int64_t channel_of(int64_t thread) {
    return thread - lane() + lane() % 4 * 8 + lane() / 4;
  }

  __device__ __forceinline__ static uint4* vector(Stage stage, int half, int index = lane()) {
    __shared__ uint4 memory[kThreads / kWarpSize][3][2][kWarpSize];
    return &memory[threadIdx.x / kWarpSize][stage][half][index];
  }

  // A block's lines are the four vectors of two tokens.
  __device__ __forceinline__ static uint4* line(Stage stage, int half) {
    return vector(stage, half, (lane() / 8 * 2 + lane() % 2) * 4 + lane() % 8 / 2);
  }

  __device__ __forceinline__ void send_for(int left) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool inside = half * kHalf + lane() / 4 < left;
      copy_async(vector(kX, half), x[half * kHalf], inside);
      copy_async(vector(kDy, half), dy[half * kHalf], inside);
    }
    commit_copies();
    x = x + kRound, dy = dy + kRound;
  }

  __device__ __forceinline__ void start(int left) {
    for (Tokens<T>* each : {&x, &dy, &dx}) each->first = (*each)[lane() / 4] - lane() / 4;
    send_for(left);
  }

  __device__ __forceinline__ static Round take(Stage stage) {
    const uint4 a = load_four_blocks<true>(line(stage, 0)),
                b = load_four_blocks<true>(line(stage, 1));
    return widen(Packed<T, kRound>{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
  }

  __device__ __forceinline__ void read(int left, Round& inputs, Round& doutputs) {
    wait_for_copies<0>();
    __syncwarp();
    inputs = take(kX), doutputs = take(kDy);
    __syncwarp();
    if (left > kRound) send_for(left - kRound);
  }

  __device__ __forceinline__ void write(int count, const Round& dinputs) {
#if PADDLE_OPS_HOPPER_CODE
    const Packed<T, kRound> packed = narrow<T>(dinputs);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* words = packed.words + 4 * half;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(line(kDx, half))),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kHalf + lane() / 4 >= count) break;
      *reinterpret_cast<uint4*>(dx[half * kHalf]) = *vector(kDx, half);
    }
    dx = dx + kRound;
#endif
  }
};

}  // namespace paddle_ops
