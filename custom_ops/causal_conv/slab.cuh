// A slab is the rows of 32 consecutive channels in one batch row. Those of a contiguous tensor are
// one run of aligned vectors, whatever their length. Elements have 16 bits.
#pragma once

#include "causal_conv/kernels.cuh"
#include "common/cuda/async_copy.cuh"
#include "common/cuda/straight_code.cuh"

namespace paddle_ops {

constexpr int kSlabRows = kWarpSize, kSlabVector = 8;

// A block takes the same slab of a group of batch rows, and lane i has its row i. A row is δ lines,
// each of every δ-th token. A warp takes the same segment of them all.
struct Slabs {
  Divisor per_batch_row;
  Divisor padded_every;  // vectors; rows that would all start in the same banks get a spare one
  int pitch_bytes;       // from row to row in shared memory
  int group_rows;
  int in_line, long_lines;  // the first `long_lines` have one token more than `in_line`
  int segment;              // tokens of a line; whole rounds
};

// One lane's line in shared memory. Written in C++, each access takes twice the instructions.
template <typename T>
struct SharedLine {
  uint32_t first, step;  // an address, and bytes

  // Tokens from `start` on, with zeros where exists(i) is false. It may be so at one end only.
  template <int N, typename Exists>
  __device__ __forceinline__ Floats<N> read(int start, Exists&& exists) const {
    Floats<N> values;
    for_each<N>(start, exists, [&](int i, uint32_t at, int inside) {
#define PADDLE_OPS_READ_IF(widen)                                        \
  asm volatile(                                                          \
      "{ .reg .pred p; .reg .b16 h; setp.ne.b32 p, %2, 0; mov.b16 h, 0;" \
      " @p ld.shared.b16 h, [%1]; " widen "; }"                          \
      : "=f"(values[i])                                                  \
      : "r"(at), "r"(inside))
      if constexpr (std::is_same_v<T, Half>) {
        PADDLE_OPS_READ_IF("cvt.f32.f16 %0, h");
      } else {
        PADDLE_OPS_READ_IF("mov.b32 %0, {0, h}");
      }
#undef PADDLE_OPS_READ_IF
    });
    return values;
  }

  template <int N, typename Exists>
  __device__ __forceinline__ void write(int start, Exists&& exists, const Floats<N>& values) const {
    for_each<N>(start, exists, [&](int i, uint32_t at, int inside) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.u16 [%1], %0; }" ::"h"(
                       narrow<T>(Floats<1>{values[i]}).words[0]),
                   "r"(at), "r"(inside));
    });
  }

 private:
  // A branch round the checks pays only in long rounds.
  template <int N, typename Exists, typename F>
  __device__ __forceinline__ void for_each(int start, Exists&& exists, F&& f) const {
    const uint32_t at = first + start * step;
    if (N >= 8 && exists(0) && exists(N - 1)) {
#pragma unroll
      for (int i = 0; i < N; ++i) f(i, at + i * step, true);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) f(i, at + i * step, exists(i));
    }
  }
};

// One block's slabs on their way through shared memory.
template <typename T, int kInputs>
struct Slab {
  static constexpr int N = kSlabVector;

  const ConvArgs& args;
  const Slabs& slabs;
  const unsigned group = blockIdx.x / slabs.per_batch_row;
  const int first_channel = blockIdx.x % slabs.per_batch_row * kSlabRows;
  const int channels = min(static_cast<int>(args.channels) - first_channel, kSlabRows);
  const int first_row = group * slabs.group_rows;
  const int rows = min(static_cast<int>(args.batch) - first_row, slabs.group_rows);
  const int lane = threadIdx.x % kWarpSize;
  const int skipped = same_in_warp(threadIdx.x / kWarpSize) * slabs.segment;  // other warps' tokens

  // A lane past the last channel works on what happens to lie in its row, and nobody reads that.
  __device__ __forceinline__ int channel() const { return first_channel + min(lane, channels - 1); }

  __device__ __forceinline__ static char* memory() {
    extern __shared__ float4 vectors[];
    return reinterpret_cast<char*>(vectors);
  }

  // Calls f(taps, first input's line, last input's line, tokens) for each line of each batch row. f
  // leaves the output in place of the last input.
  template <int kLags, typename F>
  __device__ __forceinline__ void for_each_line(const Signal& first, const Signal& last,
                                                const Signal& output, F&& f) const {
    const auto in = [&](const Signal& signal) {
      return settled(signal.as<T>() + signal.offset(first_row, first_channel, 0));
    };
    const T *from_first = in(first), *from_last = in(last);
    T* to = in(output);
    const unsigned vectors = channels * static_cast<int>(args.length) / N;
    const int to_last = (kInputs - 1) * kSlabRows * slabs.pitch_bytes;
    const unsigned lines = args.dilation, step = lines * sizeof(T);
    const uint32_t slab = same_in_warp(shared_address(memory()));
    // A thread refills only what it has just emptied, so this needs no barrier of its own.
    const auto exchange = [&](bool writes, bool reads) {
#pragma unroll 1
      for (unsigned v = threadIdx.x; v < vectors; v += blockDim.x) {
        const auto own =
            static_cast<char*>(__cvta_shared_to_generic(slab + (v + v / slabs.padded_every) * 16));
        if (writes) store(settled(to + v * N), load<N>(reinterpret_cast<T*>(own + to_last)));
        if (reads && kInputs > 1) copy_async(own, from_first + v * N);
        if (reads) copy_async(own + to_last, from_last + v * N);
      }
      commit_copies();
      from_first = settled(from_first + first.batch_stride);
      from_last = settled(from_last + last.batch_stride);
    };

    exchange(false, true);
    const auto taps = load_taps<T, kLags>(args, channel());
    for (int row = 0; row < rows; ++row, to = settled(to + output.batch_stride)) {
      wait_for_copies<0>();
      __syncthreads();
      uint32_t at = slab + lane * slabs.pitch_bytes;
#pragma unroll 1
      for (int line = 0; line < lines; ++line, at += sizeof(T)) {
        f(taps, SharedLine<T>{at, step}, SharedLine<T>{at + to_last, step},
          slabs.in_line + (line < slabs.long_lines));
      }
      __syncthreads();
      exchange(bool(output), row + 1 < rows);
    }
  }
};

}  // namespace paddle_ops
