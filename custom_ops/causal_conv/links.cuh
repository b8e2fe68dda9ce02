// Which taps count, for the fast kernels. Those that do not are skipped rather than zeroed, so that
// NaN stays in its own sequence. The first `head` outputs of each sequence count as absent.
#pragma once

#include "causal_conv/kernels.cuh"

namespace paddle_ops {

inline bool needs_links(const ConvArgs& args, int64_t head) {
  return args.seq_idx || args.cu_seqlens || head > 0;
}

// One byte a token, [batch, length]. Bit `lag` says that this token's output reads the input `lag`
// taps back.
using Links = uint8_t;
static_assert(kMostLags <= 8 * sizeof(Links));

__device__ __forceinline__ bool reads_back(unsigned links, int lag) { return links >> lag & 1; }

// The same for any width, in the order that a tile's lanes want. Bit i of a lane's word stands for
// its i-th token, and the bit after the last for its first token in the next tile. A lag has two
// words: whether that token's output reads the input so far back, and whether the output so far
// ahead reads its input.
struct TileLinks {
  static constexpr int kBits = 17, kTokens = kBits * kWarpSize;

  uint32_t* words = nullptr;  // [batch, tiles, width, 2, lanes]
  unsigned per_row = 0;
  int per_tile = 0;

  // Of the tile that holds a token.
  __device__ __forceinline__ uint32_t* at(unsigned row, unsigned time) const {
    return words + int64_t{row * per_row + time / kTokens} * per_tile;
  }
};

// Both give null where every tap counts.
const Links* make_links(const Gpu& gpu, const ConvArgs& args, int64_t head);
TileLinks make_tile_links(const Gpu& gpu, const ConvArgs& args, int64_t head);

}  // namespace paddle_ops
