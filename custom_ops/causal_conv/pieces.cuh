// How the kernels that run along time share out the rows.
#pragma once

#include "causal_conv/links.cuh"

namespace paddle_ops {

// Rows are cut into pieces. A team of blockDim.x lanes takes the same piece of one channel in a
// group of batch rows.
struct Pieces {
  unsigned count;
  Divisor per_row, channels;
  int span;  // tokens in a piece
  int group_rows;
  bool block_per_channel = false;  // else a block's teams take consecutive pieces

  static Pieces of(const ConvArgs& args, int64_t per_row, int span, int group_rows) {
    const int64_t count = ceil_div(args.batch, group_rows) * args.channels * per_row;
    return {static_cast<unsigned>(count), per_row, args.channels, span, group_rows};
  }

  int64_t parts() const { return count / channels.value; }

  Launch launch(int lanes, int threads, size_t shared_bytes = 0) const {
    const int teams = threads / lanes;
    return {dim3(ceil_div(count, teams)), dim3(lanes, teams), shared_bytes};
  }
};

// Backward takes up to `wanted` rows at a time, as far as that leaves `teams` busy. It spreads the
// cost of a team's sums, and keeps their scratch small.
inline int rows_per_group(const ConvArgs& args, int64_t wanted, int64_t teams) {
  const int64_t rows = std::min(wanted, args.batch * args.channels / teams);
  return ceil_div(args.batch, ceil_div(args.batch, std::max<int64_t>(rows, 1)));
}

// One team's piece in its first row. Offsets count tokens from the piece's start.
struct Piece {
  bool exists;  // a team past the last one sees the last piece, but no tokens
  unsigned row, rows, channel, index, part;
  unsigned rows_done = 0;
  int start;       // in the row
  int begin, end;  // of the row

  // Pieces start at a multiple of `vector` elements of x's memory, so the first may precede its
  // row.
  __device__ __forceinline__ Piece(const ConvArgs& args, const Pieces& pieces, int vector = 1) {
    const unsigned id = pieces.block_per_channel ? threadIdx.y * gridDim.x + blockIdx.x
                                                 : blockIdx.x * blockDim.y + threadIdx.y;
    const unsigned nearest = min(id, pieces.count - 1);
    const unsigned line = nearest / pieces.per_row, group = line / pieces.channels;
    exists = id < pieces.count;
    channel = line % pieces.channels;
    index = nearest % pieces.per_row;
    part = group * pieces.per_row.value + index;
    row = group * pieces.group_rows;
    rows = min(static_cast<unsigned>(args.batch) - row, pieces.group_rows);
    start = index * pieces.span - (args.x.offset(row, channel, 0) & (vector - 1));
    begin = -start;
    end = exists ? args.length - start : 0;
  }

  // The same piece of the group's next row, or after its last the piece that follows all the row's
  // teams. It has no tokens if that lies past the row's end.
  __device__ __forceinline__ Piece next(const Pieces& pieces) const {
    Piece next = *this;
    ++next.row;
    if (++next.rows_done < rows) return next;
    const int step = pieces.per_row.value * pieces.span;
    next.row -= rows, next.rows_done = 0;
    next.start += step, next.begin -= step, next.end -= step;
    return next;
  }

  // Where time has stride 1.
  template <typename T>
  __device__ __forceinline__ T* in(const Signal& signal) const {
    return signal.as<T>() + (signal.offset(row, channel, 0) + start);
  }

  __device__ __forceinline__ const Links* in(const ConvArgs& args, const Links* links) const {
    return links + row * args.length + start;
  }
};

// Over the lanes of a team. All the sums go down the tree together, which hides its latency.
template <int kLags>
__device__ __forceinline__ Taps<kLags> team_sum(Taps<kLags> sums) {
#pragma unroll 1
  for (int step = blockDim.x / 2; step > 0; step /= 2) {
    const auto other = [&](float own) { return __shfl_xor_sync(kAllLanes, own, step); };
    sums.at += Floats<kLags>::from([&](int lag) { return other(sums.at[lag]); });
    sums.bias += other(sums.bias);
  }
  return sums;
}

}  // namespace paddle_ops
