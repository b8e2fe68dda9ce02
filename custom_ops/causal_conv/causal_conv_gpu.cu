// Chooses the kernels of a call, and makes the links that they obey.
#include "causal_conv/links.cuh"
#include "causal_conv/sequence.h"

namespace paddle_ops {
namespace {

// Whether the output at a time reads the input `shift` tokens before it.
struct Reader {
  Sequence sequence;
  int64_t head;

  __device__ __forceinline__ bool operator()(int64_t time, int64_t shift) const {
    const int64_t output = time - sequence.start;
    return output >= head && output >= shift && sequence.reads(output, output - shift);
  }
};

__global__ void links_kernel(const __grid_constant__ ConvArgs args, int64_t head, Links* links) {
  const int64_t token = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (token >= args.batch * args.length) return;
  const int64_t time = token % args.length;
  const Reader reads{Sequence::around(args, token / args.length, time), head};
  unsigned bits = 0;
#pragma unroll
  for (int lag = 0; lag < kMostLags; ++lag) {
    if (lag < args.width) bits |= reads(time, lag * args.dilation) << lag;
  }
  links[token] = bits;
}

// A block makes one lag's words of one tile, with a warp for each bit.
constexpr int kBitsInUse = TileLinks::kBits + 1;

__global__ void tile_links_kernel(const __grid_constant__ ConvArgs args, int64_t head,
                                  TileLinks links) {
  __shared__ uint32_t bits[2][kBitsInUse][kWarpSize];
  const unsigned lane = threadIdx.x, bit = threadIdx.y, lag = blockIdx.y;
  const unsigned row = blockIdx.x / links.per_row;
  const unsigned start = blockIdx.x % links.per_row * TileLinks::kTokens;
  const int64_t time = start + bit * kWarpSize + lane, shift = lag * args.dilation;
  const Reader reads{Sequence::around(args, row, time), head};
  const bool back = reads(time, shift), ahead = reads(time + shift, shift);
  bits[0][bit][lane] = back << bit;
  bits[1][bit][lane] = ahead << bit;
  __syncthreads();
  if (threadIdx.y >= 2) return;
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kBitsInUse; ++i) word |= bits[threadIdx.y][i][lane];
  links.at(row, start)[(2 * lag + threadIdx.y) * kWarpSize + lane] = word;
}

struct Kernels {
  decltype(&rows_forward) forward;
  decltype(&rows_backward) backward;
};

constexpr Kernels kRows{rows_forward, rows_backward}, kTiles{tiles_forward, tiles_backward},
    kWholeRows{rows_forward, whole_rows_backward}, kSlabs{slabs_forward, slabs_backward},
    kShort{short_forward, short_backward},
    kChannelLast{channel_last_forward, channel_last_backward}, kWide{wide_forward, wide_backward},
    kColumns{columns_forward, columns_backward}, kSmall{small_forward, small_backward};

// Null stands for the general kernels. `other` is dy, or x again.
const Kernels* choose(const ConvArgs& args, const Signal& other, bool linked, bool backward) {
  // The fast kernels number their pieces, runs and tokens in 31 bits.
  constexpr int64_t kMostItems = 1 << 30;
  const int64_t rows = args.batch * args.channels;
  if (rows * args.length == 0) return nullptr;
  if (args.channel_last) {
    if (std::max(args.batch * args.length, args.channels) > kMostItems) return nullptr;
    if (args.width <= kMostLags) return &kChannelLast;
    if (!linked && wide_takes(args, other)) return &kWide;
    if (args.width <= kWidestColumn && !linked) return &kColumns;
  }
  if (std::max(rows * ceil_div(args.length, 32), args.length) > kMostItems) return nullptr;
  if (!args.channel_last && !linked && slabs_take(args, other, backward)) return &kSlabs;
  if (!args.channel_last && rows_take(args, other, linked)) {
    return whole_rows_take(args) ? &kWholeRows : &kRows;
  }
  if (!args.channel_last && !linked && short_takes(args)) return &kShort;
  return tiles_take(args, linked) ? &kTiles : nullptr;
}

}  // namespace

const Links* make_links(const Gpu& gpu, const ConvArgs& args, int64_t head) {
  if (!needs_links(args, head)) return nullptr;
  const int64_t tokens = args.batch * args.length;
  Links* links = gpu.scratch<Links>(tokens);
  launch(links_kernel, gpu, {dim3(ceil_div(tokens, kThreads)), dim3(kThreads)}, args, head, links);
  return links;
}

TileLinks make_tile_links(const Gpu& gpu, const ConvArgs& args, int64_t head) {
  if (!needs_links(args, head)) return {};
  TileLinks links{nullptr, static_cast<unsigned>(ceil_div(args.length, TileLinks::kTokens)),
                  2 * args.width * kWarpSize};
  const int64_t tiles = args.batch * links.per_row;
  links.words = gpu.scratch<uint32_t>(tiles * links.per_tile);
  launch(tile_links_kernel, gpu, {dim3(tiles, args.width), dim3(kWarpSize, kBitsInUse)}, args, head,
         links);
  return links;
}

void conv_forward_gpu(const Gpu& gpu, const ConvArgs& args) {
  const bool linked = needs_links(args, 0);
  const Kernels* fast = args.y ? choose(args, args.x, linked, false) : nullptr;
  if (fast && !linked && small_forward_takes(args)) fast = &kSmall;
  if (fast) {
    fast->forward(gpu, args);
  } else if (args.y) {
    general_forward(gpu, args);
  }
  ends_forward(gpu, args, fast && args.initial_states);
}

void conv_backward_gpu(const Gpu& gpu, const ConvArgs& args, const ConvGradients& grads) {
  const bool has_ends = args.initial_states || grads.dfinal_states;
  const bool linked = needs_links(args, head_length(args));
  const Kernels* fast = choose(args, grads.dy, linked, true);
  if (fast && !linked && small_backward_takes(args, grads.dy)) fast = &kSmall;
  if (!fast || (has_ends && args.width > kMostLags)) return general_backward(gpu, args, grads);
  const Partials partials = fast->backward(gpu, args, grads);
  if (has_ends) ends_backward(gpu, args, grads, partials);
  if (partials.dweight) partials.add_up(gpu, args, grads.dweight, grads.dbias);
}

}  // namespace paddle_ops
