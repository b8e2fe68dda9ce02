// Forward for short aligned rows: Qwen3's norm of each head (128 columns), Swin (192) and ViT-B
// (768).
//
// A group of 4 to 32 lanes holds a row in registers, so the sums need no barrier, and a block takes
// several rows. That keeps more bytes in flight than an SM's 32 blocks would with a row each.

#include "row_norm/cuda/forward_aligned.cuh"

namespace paddle_ops {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kLineVectors = 8;  // in a cache line, which as many lanes move together

// A block is [lane of a group, row]. Each kLineVectors lanes take kVectors lines, one after
// another. With two vectors, a group is that large at most.
template <int kVectorsPerLane>
struct LaneGroupLayout {
  static constexpr int kVectors = kVectorsPerLane;
  static constexpr bool kEarlyParameters = false;

  __device__ __forceinline__ static bool exists(unsigned row, unsigned rows) { return row < rows; }
  __device__ __forceinline__ static int step() { return kVectors == 2 ? blockDim.x : kLineVectors; }

  __device__ __forceinline__ static unsigned first() {
    if (kVectors == 2) return threadIdx.x;
    return threadIdx.x / kLineVectors * kLineVectors * kVectors + threadIdx.x % kLineVectors;
  }

  // The whole warp must take part in the shuffles, so its rows decide together.
  __device__ __forceinline__ static bool any(bool flag) { return __any_sync(kAllLanes, flag); }

  // The row's means, from sums_of(v) for each vector. RMS norms get zero for the first.
  template <bool kCenter, int, typename F>
  __device__ __forceinline__ static Floats<2> means(float inverse_width, F&& sums_of) {
    Floats<2> own = sums_of(0);
#pragma unroll
    for (int v = 1; v < kVectors; ++v) own += sums_of(v);
    __builtin_assume(blockDim.x >= (kVectors == 2 ? 4 : kLineVectors));
    __builtin_assume(blockDim.x <= (kVectors == 2 ? kLineVectors : kWarpSize));
    const auto mean = [&](int i) { return __fmul_rn(warp_sum(own[i], blockDim.x), inverse_width); };
    return {kCenter ? mean(0) : 0, mean(1)};
  }
};

// How many blocks an SM must hold. That bounds the plain kernels to 32, 40 or 48 registers, which
// decides how many rows are in flight.
template <typename Variant, int kVectors>
constexpr int kResidentBlocks = !Variant::kPlain ? 1
                                : kVectors <= 3  ? (Variant::kCenter ? 12 : 16)
                                                 : (Variant::kCenter ? 10 : 12);

template <typename Variant, int kVectors>
__global__ void __launch_bounds__(kBlockThreads,
                                  PADDLE_OPS_HOPPER_CODE ? (kResidentBlocks<Variant, kVectors>) : 1)
    row_norm_forward_narrow_kernel(const typename Variant::Params args) {
  using Layout = LaneGroupLayout<kVectors>;
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  normalise_row<Layout, Variant::kExtra, Variant::kCenter>(
      args, row, read_row<Layout, Variant::kExtra>(args, row));
}

int lanes_for(int64_t vectors, int vectors_per_lane) {
  int lanes = 4;  // three of which write the statistics
  while (lanes * vectors_per_lane < vectors) lanes *= 2;
  return lanes;
}

template <typename Variant, int kVectors>
void launch_kernel(const RowNormForward& args, const Gpu& gpu) {
  const int lanes = lanes_for(vectors_in_row(args.width, args.x.dtype), kVectors);
  const int rows_per_block = kBlockThreads / lanes;
  launch(row_norm_forward_narrow_kernel<Variant, kVectors>, gpu,
         {dim3(ceil_div(args.rows, rows_per_block)), dim3(lanes, rows_per_block)},
         Variant::Params::of(args));
}

}  // namespace

void forward_narrow(const RowNormForward& args, const Gpu& gpu) {
  dispatch_forward_variant(args, [&](auto variant) {
    if (vectors_in_row(args.width, args.x.dtype) <= 2 * kLineVectors)
      return launch_kernel<decltype(variant), 2>(args, gpu);
    if constexpr (decltype(variant)::kPlain) {
      // Widths such as 192 and 768 need only three, and the registers saved gain 5%.
      const int64_t vectors = vectors_in_row(args.width, args.x.dtype);
      if (lanes_for(vectors, 3) == lanes_for(vectors, 4))
        return launch_kernel<decltype(variant), 3>(args, gpu);
    }
    launch_kernel<decltype(variant), 4>(args, gpu);
  });
}

}  // namespace paddle_ops
