// trans_lhs with so few tiles that most of the card would idle. The groups are cut into pieces of
// one length, whose products are kept in float32 and then added in a fixed order.
#include "grouped_gemm/groups.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = 256, kPiecesInFlight = 8;

// Block (b, g) adds up some elements of group g's matrices. Its rows of threads share the pieces.
template <int N>
__global__ void __launch_bounds__(kThreads)
    add_pieces_kernel(const __grid_constant__ GroupSizes sizes, Divisor piece_rows,
                      const float* products, int elements, Buffer out) {
  const int group = blockIdx.y;
  int first_piece = 0, end_piece = 0;
  for (GroupWindow window; window.first_group + kWarpSize <= group;) {
    window.advance(sizes);
    const int pieces = pieces_of(window.end_row - window.first_row, piece_rows);
    first_piece += __reduce_add_sync(kAllLanes, window.group() < group ? pieces : 0);
    end_piece += __reduce_add_sync(kAllLanes, window.group() <= group ? pieces : 0);
  }

  const int element = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  if (element >= elements) end_piece = 0;
  Floats<N> total{};
  for (int first = first_piece + threadIdx.y; first < end_piece;
       first += kPiecesInFlight * blockDim.y) {
    Packed<float, N> loaded[kPiecesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const int piece = first + i * blockDim.y;
      if (piece < end_piece) loaded[i] = load<N>(products + int64_t{piece} * elements + element);
    }
#pragma unroll
    for (const auto& one : loaded) total += widen(one);
  }

  __shared__ Packed<float, N> totals[kThreads];
  totals[threadIdx.y * blockDim.x + threadIdx.x] = narrow<float>(total);
  __syncthreads();
  if (threadIdx.y > 0 || element >= elements) return;
#pragma unroll 1
  for (int other = 1; other < blockDim.y; ++other) {
    total += widen(totals[other * blockDim.x + threadIdx.x]);
  }
  const int64_t at = int64_t{group} * elements + element;
  if (out.dtype == DType::kBFloat16) return store(out.as<BFloat16>() + at, narrow<BFloat16>(total));
  if (out.dtype == DType::kFloat16) return store(out.as<Half>() + at, narrow<Half>(total));
  store(out.as<float>() + at, narrow<float>(total));
}

}  // namespace

int64_t choose_piece_rows(const GroupedGemm& gemm, const Gpu& gpu, int64_t shortest_groups) {
  constexpr int64_t kFewestRows = 256, kRowStep = 64;
  if (gemm.form != Form::kTransposedLhs || usual_depth(gemm) < shortest_groups) return 0;
  const int64_t groups = gemm.groups.count, m = gemm.groups.rows;
  const int64_t affordable = affordable_scratch(gemm) / sizeof(float) / (gemm.k * gemm.n);
  // As many as fill the card once, with the tallest tiles for which there is scratch.
  const auto filling = [&](int tile_rows) {
    return gpu.sm_count / (ceil_div(gemm.k, tile_rows) * ceil_div(gemm.n, 128));
  };
  int tile_rows = 256;
  while (tile_rows > 64 && filling(tile_rows) > affordable) tile_rows /= 2;
  const int64_t pieces = std::min(filling(tile_rows), affordable);
  // Tiles of 128 rows are about as fast as taller ones, so pieces gain nothing once they fill it.
  if (std::min(pieces, filling(128)) < 2 * groups) return 0;
  // Each group but one may add a short piece.
  return std::max(round_up(ceil_div(m, pieces - groups + 1), kRowStep), kFewestRows);
}

void grouped_gemm_in_pieces(const GroupedGemm& gemm, const Gpu& gpu, int64_t piece_rows) {
  const int64_t pieces = std::max<int64_t>(most_pieces(gemm.groups, piece_rows), 1);
  const int64_t elements = gemm.k * gemm.n;
  GroupedGemm products = gemm;
  products.out = Buffer{gpu.scratch<float>(pieces * elements)};
  products.piece_rows = piece_rows;
  grouped_gemm_large(products, gpu);

  dim3 block(kThreads, 1);
  while (block.x > kWarpSize && kPiecesInFlight * block.y * gemm.groups.count < pieces)
    block.x /= 2, block.y *= 2;
  const bool vectors = elements % 4 == 0 && is_aligned(gemm.out.data, 16);
  const dim3 grid(ceil_div(elements, (vectors ? 4 : 1) * block.x), gemm.groups.count);
  launch(vectors ? add_pieces_kernel<4> : add_pieces_kernel<1>, gpu, {grid, block},
         GroupSizes(gemm.groups, gpu), piece_rows, products.out.as<float>(), elements, gemm.out);
}

}  // namespace paddle_ops
