// One token in one cooperative launch. Most blocks multiply, which is bound by reading the
// projection matrices, and leave v and each tile's share of the row sums. Meanwhile the others move
// the old state and convolve it, so that little is left to do after the grid's one barrier.
#include <cooperative_groups.h>

#include "common/cuda/hints.cuh"
#include "common/cuda/launch.cuh"
#include "common/divisor.h"
#include "engram/cuda/kernels.cuh"
#include "engram/cuda/tile_product.cuh"

namespace paddle_ops {
namespace {

// Matrix g < G gives k of branch g, and matrix G gives v.
struct DecodePlan {
  unsigned movers;  // the first blocks, which do not multiply
  unsigned tiles, chunks, segments;
  Divisor tiles_down, tiles_across;
  Divisor chunks_per_state;            // a block moves a chunk at a time
  Divisor segments_per_row, branches;  // a warp finishes a segment of y at a time
  float* v;                            // [B, d]
  float4* sums;                        // [B, G + 1, tiles across]: Σh², Σk² or Σv², Σh·k·w
};

// How many elements a thread moves with one access, and how many it finishes.
template <typename Product>
constexpr int kMovedAtOnce = Product::kAligned ? 8 : 1;
template <typename Product>
constexpr int kFinishedAtOnce = Product::kAligned ? Product::kColumns / 16 : 1;
constexpr int kMovesInFlight = 4;

// A chunk of a new state's rows but the last.
template <typename T, int N>
__device__ void move_state(const Decode& args, const DecodePlan& plan, unsigned chunk) {
  const int64_t start = int64_t{plan.chunks_per_state.take_from(chunk)} * kMovesInFlight;
  const int64_t b = chunk, size = (args.final_rows - 1) * args.channels();
  const int64_t zeros = size - args.initial_rows * args.channels();
  const T* from = args.initial_state.as<T>() + (b + 1) * args.initial_rows * args.channels() - size;
  T* to = args.final_state.as<T>() + b * args.final_rows * args.channels();
  const auto at = [&](int i) { return ((start + i) * kTileThreads + threadIdx.x) * N; };
  Packed<T, N> moved[kMovesInFlight];
#pragma unroll
  for (int i = 0; i < kMovesInFlight; ++i) {
    moved[i] = at(i) >= zeros && at(i) < size ? load<N>(from + at(i)) : Packed<T, N>{};
  }
#pragma unroll
  for (int i = 0; i < kMovesInFlight; ++i) {
    if (at(i) < size) store(opaque(to + at(i)), moved[i]);
  }
}

// Elements of a parameter, which is T or float32. There is no branch on that, so nothing waits for
// the loads before floats() is called.
template <typename T, int N>
class Parameter {
 public:
  __device__ Parameter(Buffer from, int64_t i, bool exists)
      : is_wider_(sizeof(T) == 2 && from.dtype == DType::kFloat32) {
    const T* first = from.as<T>() + (i << is_wider_);
    if (exists) halves_[0] = load<N>(first);
    if (exists && is_wider_) halves_[1] = load<N>(first + N);
  }

  __device__ Floats<N> floats() const {
    if constexpr (sizeof(T) == 2) {
      if (is_wider_) return bit_cast<Floats<N>>(halves_);
    }
    return widen(halves_[0]);
  }

 private:
  bool is_wider_;
  Packed<T, N> halves_[2] = {};
};

template <typename T, typename Product>
__device__ void project(const Decode& args, const DecodePlan& plan, unsigned tile) {
  constexpr int kColumns = Product::kColumns, N = kColumns / kWarpSize;
  // Not TileShare<kColumns>: a local constant in that array's bound crashes nvcc 12.1 to 12.8.
  using Share = TileShare<Product::kColumns>;
  // Neighbours share their columns, so that a large batch finds the matrix in L2.
  const unsigned down = plan.tiles_down.take_from(tile), across = plan.tiles_across.take_from(tile);
  const unsigned branch = tile;
  const int64_t first_row = int64_t{down} * kTileRows, first_column = int64_t{across} * kColumns;
  const bool is_key = branch < args.branches;
  const Rows& matrix = is_key ? args.k_matrix : args.v_matrix;
  const TileProduct<T> product{args.e.first.as<T>() + first_row * args.e.token_stride,
                               matrix.first.as<T>() + branch * matrix.branch_stride + first_column,
                               args.e.token_stride,
                               matrix.token_stride,
                               args.memory_width,
                               static_cast<int>(min(args.batch - first_row, int64_t{kTileRows})),
                               static_cast<int>(min(args.width - first_column, int64_t{kColumns}))};

  // These arrive while the matrix does.
  constexpr int kRowsPerWarp = kTileRows / kTileWarps;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t j = first_column + lane * N;
  const bool inside = lane * N < product.columns, gated = inside && is_key;
  const Parameter<T, N> w_h(args.w_h, branch * args.width + j, gated);
  const Parameter<T, N> w_k(args.w_k, branch * args.width + j, gated);
  Packed<T, N> hs[kRowsPerWarp];
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const int row = warp + i * kTileWarps;
    const int64_t at = (first_row + row) * args.h.token_stride + branch * args.h.branch_stride + j;
    hs[i] = gated && row < product.rows ? load<N>(args.h.first.as<T>() + at) : Packed<T, N>{};
  }

  extern __shared__ __align__(16) char shared[];
  Product::multiply(product, shared + warp * Product::kWarpBytes);
  __syncthreads();

  const Floats<N> w = w_h.floats() * w_k.floats();
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const int row = warp + i * kTileWarps;
    if (row >= product.rows) break;
    Floats<N> x{};
#pragma unroll
    for (int from = 0; from < kTileWarps; ++from) {
      const auto* share = reinterpret_cast<Share*>(shared + from * Product::kWarpBytes);
      x += widen(load<N>(&(*share)[row][lane * N]));
    }
    if (!inside) x = {};
    if (inside && !is_key)
      store(opaque(plan.v + (first_row + row) * args.width + j), narrow<float>(x));
    const Floats<N> h = widen(hs[i]);
    const Floats<3> sums = warp_sum(Floats<3>{sum(h * h), sum(x * x), sum(h * x * w)});
    const int64_t at = (first_row + row) * (args.branches + 1) + branch;
    if (lane == 0)
      plan.sums[at * plan.tiles_across.value + across] = {sums[0], sums[1], sums[2], 0};
  }
  __syncthreads();
}

// A warp's columns of one row of y. Construction does all that needs no projection.
template <typename T, int N>
class Segment {
 public:
  __device__ Segment(const Decode& args, const DecodePlan& plan, unsigned segment)
      : args_(args), plan_(plan) {
    j_ = (int64_t{plan.segments_per_row.take_from(segment)} * kWarpSize + lane()) * N;
    branch_ = plan.branches.take_from(segment), b_ = segment;
    inside_ = j_ < args.width;
    const Parameter<T, N> w_v(args.w_v, branch_ * args.width + j_, inside_);
    const Parameter<T, N> last_tap(args.conv_w, args.tap_offset(0, branch_) + j_, inside_);
    constexpr int kInFlight = 3;
#pragma unroll 1
    for (int64_t first = 1; first < args.taps; first += kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t lag = first + i, source = -lag * args.dilation;
        const bool seen = inside_ && lag < args.taps && source >= -args.initial_rows;
        const T* n = args.initial_state.as<T>() + state_offset(args.initial_rows, source);
        const Parameter<T, N> tap(args.conv_w, args.tap_offset(lag, branch_) + j_, seen);
        z_ += tap.floats() * widen(seen ? load<N>(n) : Packed<T, N>{});
      }
    }
    w_v_ = w_v.floats(), last_tap_ = last_tap.floats();
  }

  __device__ void finish(const Gate<float>& gate) const {
    const float* v_at = plan_.v + b_ * args_.width + j_;
    const Floats<N> v = widen(inside_ ? load<N>(v_at) : Packed<float, N>{});
    const unsigned tiles = plan_.tiles_across.value;
    const float4* of_k = plan_.sums + (b_ * (args_.branches + 1) + branch_) * tiles;
    const float4* of_v = plan_.sums + ((b_ + 1) * (args_.branches + 1) - 1) * tiles;
    constexpr int kInFlight = 3;
    Floats<4> sums{};
#pragma unroll 1
    for (unsigned first = 0; first < tiles; first += kInFlight * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned tile = first + i * kWarpSize + lane();
        const float4 key = tile < tiles ? of_k[tile] : float4{};
        sums += Floats<4>{key.x, key.y, key.z, tile < tiles ? of_v[tile].y : 0};
      }
    }
    sums = warp_sum(sums);
    const auto statistics = gate.statistics(sums[0], sums[1], sums[2], sums[3], false);
    const Floats<N> n = v * statistics.scale() * w_v_, z = z_ + last_tap_ * n;
    const auto y = Floats<N>::from([&](int i) { return silu(z[i]) + statistics.alpha * v[i]; });
    if (!inside_) return;
    store(opaque(args_.y.as<T>() + state_offset(1, -1)), narrow<T>(y));
    if (args_.final_rows == 0) return;
    store(opaque(args_.final_state.as<T>() + state_offset(args_.final_rows, -1)), narrow<T>(n));
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // In a [B, rows, G, d] tensor, of a row counted from the end.
  __device__ int64_t state_offset(int64_t rows, int64_t row) const {
    return (((b_ + 1) * rows + row) * args_.branches + branch_) * args_.width + j_;
  }

  const Decode& args_;
  const DecodePlan& plan_;
  int64_t b_, branch_, j_;
  bool inside_;
  Floats<N> w_v_, last_tap_, z_{};
};

template <typename T, typename Product>
__global__ void __launch_bounds__(kTileThreads, 2)
    decode_kernel(const __grid_constant__ DecodePlan plan, const __grid_constant__ Decode args,
                  const __grid_constant__ Gate<float> gate) {
  if (blockIdx.x >= plan.movers) {
    for (unsigned i = blockIdx.x - plan.movers; i < plan.tiles; i += gridDim.x - plan.movers) {
      project<T, Product>(args, plan, i);
    }
  } else {
    for (unsigned i = blockIdx.x; i < plan.chunks; i += plan.movers) {
      move_state<T, kMovedAtOnce<Product>>(args, plan, i);
    }
  }

  // Whole blocks go round, so that each meets the barrier once.
  bool projected = false;
#pragma unroll 1
  for (unsigned first = blockIdx.x * kTileWarps; first < plan.segments;
       first += gridDim.x * kTileWarps) {
    const unsigned own = first + threadIdx.x / kWarpSize;
    const Segment<T, kFinishedAtOnce<Product>> segment(args, plan, min(own, plan.segments - 1));
    if (!projected) cooperative_groups::this_grid().sync();
    projected = true;
    if (own < plan.segments) segment.finish(gate);
  }
  if (!projected) cooperative_groups::this_grid().sync();
}

template <typename T, typename Product>
void launch_decode(const Decode& args, const Gpu& gpu) {
  const int64_t across = ceil_div(args.width, Product::kColumns);
  const int64_t down = ceil_div(args.batch, kTileRows), matrices = args.branches + 1;
  const int64_t tiles = across * matrices * down;
  const int64_t moved = std::max<int64_t>(args.final_rows - 1, 0) * args.channels();
  const int64_t per_state = ceil_div(moved, kMovesInFlight * kTileThreads * kMovedAtOnce<Product>);
  const int64_t per_row = ceil_div(args.width, kWarpSize * kFinishedAtOnce<Product>);
  const int64_t chunks = args.batch * per_state, segments = args.batch * args.branches * per_row;
  if (std::max({tiles, chunks, segments}) > kMaxBlocks) {
    fail<ValueError>("a batch of ", args.batch, " is too large to decode in one call");
  }

  Launch shape{{}, kTileThreads, kTileWarps * Product::kWarpBytes};
  shape.cooperative = true;
  const int64_t resident = resident_blocks(decode_kernel<T, Product>, gpu, shape);
  // The movers get what the tiles leave of the device, and a sixth of it at least.
  const int64_t movers = std::min(std::max(chunks, ceil_div(segments, kTileWarps)),
                                  std::max(resident - tiles, ceil_div(resident, 6)));
  shape.grid = std::min(movers + tiles, resident);

  const int64_t sums = args.batch * matrices * across;
  float* scratch = gpu.scratch<float>(4 * sums + args.batch * args.width);
  DecodePlan plan;
  plan.movers = movers, plan.tiles = tiles, plan.chunks = chunks, plan.segments = segments;
  plan.tiles_down = down, plan.tiles_across = across;
  plan.chunks_per_state = std::max<int64_t>(per_state, 1);
  plan.segments_per_row = per_row, plan.branches = args.branches;
  plan.sums = reinterpret_cast<float4*>(scratch), plan.v = scratch + 4 * sums;
  launch(decode_kernel<T, Product>, gpu, shape, plan, args, Gate<float>(args));
}

}  // namespace

void decode(DecodeKernel kernel, const Decode& args, const Gpu& gpu) {
  dispatch_float(args.y.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (sizeof(T) == 2) {
      if (kernel == DecodeKernel::kMma) return launch_decode<T, MmaProduct<T>>(args, gpu);
    }
    launch_decode<T, FmaProduct<T>>(args, gpu);
  });
}

}  // namespace paddle_ops
