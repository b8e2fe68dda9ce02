// Which kernel takes a backward call. A row's dx must not depend on how many rows there are, so
// that only chooses between the two kernels that round alike.

#include "row_norm/row_norm_backward_chunks.cuh"
#include "row_norm/row_norm_columns.cuh"

namespace paddle_ops {
namespace {

bool suits_chunks(const RowNormBackward& args, const Gpu& gpu) {
  // Rows of one chunk or less would leave most of a warp idle. Rows are counted in 32 bits: more of
  // a greater width would take over 512 GiB.
  if (args.width * size_of(args.dy.dtype) <= kChunkBytes || args.rows > kMaxBlocks / 2)
    return false;
  if (args.dbias && !args.center) return false;
  return (!args.modulated || suits_single_rows(args)) && suits_teams(args, gpu);
}

}  // namespace

bool has_aligned_inputs(const RowNormBackward& args) {
  return are_aligned(args.width, 16 / size_of(args.dy.dtype),
                     {args.s, args.dy, args.dsum, args.weight, args.bias, args.gate});
}

void row_norm_backward_gpu(const RowNormBackward& args, const Gpu& gpu) {
  if (suits_tiles(args)) return backward_by_tiles(args, gpu);
  if (!suits_chunks(args, gpu)) return backward_in_general(args, gpu);
  const bool frozen = !args.modulated && !args.dweight && !args.dbias;
  if ((frozen || args.rows_per_sample == 1) && suits_single_rows(args))
    return backward_by_single_rows(args, gpu);
  backward_by_teams(args, gpu);
}

}  // namespace paddle_ops
