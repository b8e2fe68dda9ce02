// Which GPU kernel takes a call. can_run says what is correct, and select what is fast.
//
// A row's result and its dx must not depend on how many rows there are. So the count of rows only
// chooses between kernels that round alike.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "common/kernel_choice.h"
#include "row_norm/args.h"

namespace paddle_ops {

// A vector is 16 bytes of the activations.
inline int64_t vectors_in_row(int64_t width, DType dtype) {
  return ceil_div(width * size_of(dtype), 16);
}

// Whether every row of these tensors can be moved a vector at a time.
inline bool are_aligned(int64_t width, DType dtype, std::initializer_list<Rows> tensors) {
  const int length = 16 / size_of(dtype);
  return width % length == 0 && std::all_of(tensors.begin(), tensors.end(), [&](const Rows& rows) {
           return is_aligned(rows.data, 16) && rows.stride % length == 0;
         });
}

inline bool have_32_bit_strides(std::initializer_list<Rows> tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const Rows& rows) { return std::abs(rows.stride) <= INT32_MAX; });
}

// Forward

enum class ForwardKernel { kGeneral, kNarrow, kWide };
constexpr KernelNames<3> kForwardKernels{"row_norm_forward", {"general", "narrow", "wide"}};

inline bool has_aligned_inputs(const RowNormForward& args) {
  return are_aligned(
      args.width, args.x.dtype,
      {args.x, args.residual, args.weight, args.bias, args.gate, args.x_gate, args.row_gate});
}

// What the narrow and the wide kernel both need.
inline bool fits_aligned_forward(const RowNormForward& args) {
  if (args.writes_fp8 || (args.bias && !args.center)) return false;
  if (args.interleaved || args.activation.before_norm) return false;
  if (args.residual && args.residual.dtype != args.x.dtype) return false;
  return args.rows <= INT32_MAX && has_aligned_inputs(args) &&
         have_32_bit_strides({args.x, args.residual, args.weight, args.bias, args.gate, args.x_gate,
                              args.row_gate});
}

// How many vectors of a row fit in the registers of one of the wide kernel's threads.
constexpr int most_vectors_per_thread(bool has_residual_or_gate, bool has_wider_parameters) {
  return has_residual_or_gate || has_wider_parameters ? 4 : 8;
}

inline bool can_run(ForwardKernel kernel, const RowNormForward& args, const Device&) {
  const int64_t vectors = vectors_in_row(args.width, args.x.dtype);
  switch (kernel) {
    case ForwardKernel::kNarrow:  // one warp of four vectors a lane, at most
      return vectors <= 32 * 4 && fits_aligned_forward(args);
    case ForwardKernel::kWide: {  // from two warps of two vectors a lane, to a whole block
      const int most = most_vectors_per_thread(args.residual || args.gate || args.row_gate,
                                               args.parameter_dtype(args.x.dtype) != args.x.dtype);
      return vectors > 32 * 2 && vectors <= 1024 * most && fits_aligned_forward(args);
    }
    default:
      return true;
  }
}

inline ForwardKernel select(const RowNormForward& args, const Device& device) {
  // The narrow kernel gives a row eight vectors' room at least, and these would leave half empty.
  if (vectors_in_row(args.width, args.x.dtype) <= 4) return ForwardKernel::kGeneral;
  // Against `wide`, it gains 6% at 768 bfloat16 columns and loses 5% at 1,024.
  const bool short_rows = vectors_in_row(args.width, args.x.dtype) <= 96;
  if (short_rows && can_run(ForwardKernel::kNarrow, args, device)) return ForwardKernel::kNarrow;
  // One row of 4,096 takes 40% less than in the general kernel.
  if (can_run(ForwardKernel::kWide, args, device)) return ForwardKernel::kWide;
  return ForwardKernel::kGeneral;
}

// Whether the wide kernel's threads should hold four vectors. Two, with `threads` to a row, have
// the lower latency, and four keep more rows in flight once the rows fill the SMs.
inline bool prefers_four_vectors(const RowNormForward& args, int64_t threads,
                                 const Device& device) {
  if (threads <= 3 * 32) return false;  // too many of the four would be empty
  return args.rows * threads > device.sm_count * 768;
}

// Backward

enum class BackwardKernel { kGeneral, kManyRows, kSeparateRows };
constexpr KernelNames<3> kBackwardKernels{"row_norm_backward",
                                          {"general", "many_rows", "separate_rows"}};

// In many_rows and separate_rows, each warp takes a segment of a row: two chunks of 32 vectors.
constexpr int kChunksPerWarp = 2, kChunkVectors = 32;

inline int64_t warps_in_row(const RowNormBackward& args) {
  return ceil_div(vectors_in_row(args.width, args.dy.dtype), kChunksPerWarp * kChunkVectors);
}

inline bool has_aligned_inputs(const RowNormBackward& args) {
  return are_aligned(args.width, args.dy.dtype,
                     {args.s, args.dy, args.dsum, args.weight, args.bias, args.gate, args.x,
                      args.x_gate, args.row_gate});
}

constexpr int most_warps_in_separate_row(bool modulated) { return modulated ? 16 : 32; }

// Whether separate_rows could take one of these rows.
inline bool fits_separate_row(const RowNormBackward& args) {
  return warps_in_row(args) <= most_warps_in_separate_row(args.modulated) &&
         args.s.dtype == args.dy.dtype && !args.dsum && !args.dresidual &&
         has_aligned_inputs(args) &&
         have_32_bit_strides({args.s, args.dy, args.weight, args.bias, args.gate});
}

constexpr int kMostBlockWarps = 16, kMostClusterBlocks = 8;  // of many_rows
constexpr int kRingStages = 2;  // with three or four, blocks drift apart and lose up to 5%

// Where the parts of a many_rows warp's shared memory start, in bytes. The ring of s comes first.
struct WarpMemory {
  int dy, results, dsum, end;

  // `widening` is the size of an element of s over that of dy.
  static constexpr WarpMemory of(int widening, bool aligned, bool has_dsum) {
    const int bytes = kChunksPerWarp * kChunkVectors * 16, padding = aligned ? 0 : 32;
    const int s_stage = widening * bytes + padding, dy = kRingStages * s_stage;
    const int results = dy + kRingStages * (bytes + padding);
    const int dsum = results + (aligned ? 0 : s_stage);
    return {dy, results, dsum, dsum + (has_dsum ? kRingStages * s_stage : 0)};
  }
};

// How many_rows divides a row. The warps of one row are a warp group, which may span a cluster.
struct WarpGroups {
  int64_t blocks;  // of a group
  int warps;       // of a group, in each of its blocks
  int warp_bytes;  // of shared memory
  int most;        // groups in a block

  WarpGroups(const RowNormBackward& args, const Device& device)
      : blocks(ceil_div(warps_in_row(args), kMostBlockWarps)),
        warps(ceil_div(warps_in_row(args), blocks)) {
    constexpr int kStaticSharedBytes = 6 << 10;  // at least what the kernel declares
    const int widening = size_of(args.s.dtype) / size_of(args.dy.dtype);
    warp_bytes = WarpMemory::of(widening, has_aligned_inputs(args), bool(args.dsum)).end;
    const int warps_that_fit = (device.shared_bytes_per_block - kStaticSharedBytes) / warp_bytes;
    most = std::min(warps_that_fit, kMostBlockWarps) / warps;
  }
};

inline bool can_run(BackwardKernel kernel, const RowNormBackward& args, const Device& device) {
  if (kernel == BackwardKernel::kGeneral) return true;
  if (args.x_gate || args.row_gate) return false;
  // Both count rows in 32 bits, and neither has an RMS norm with a bias.
  if (args.rows > INT32_MAX / 2 || (args.dbias && !args.center)) return false;
  if (kernel == BackwardKernel::kSeparateRows) {
    const bool frozen = !args.modulated && !args.dweight && !args.dbias;
    return (frozen || args.rows_per_sample == 1) && fits_separate_row(args);
  }
  if (!has_aligned_inputs(args) && (args.modulated || args.s.dtype != args.dy.dtype)) return false;
  const WarpGroups groups(args, device);
  const int most_blocks = device.hopper && !args.modulated ? kMostClusterBlocks : 1;
  return groups.blocks <= most_blocks && groups.most > 0;
}

inline BackwardKernel select(const RowNormBackward& args, const Device& device) {
  // Rows of one chunk or less would leave half of a warp's segment empty, or more.
  if (vectors_in_row(args.width, args.dy.dtype) <= kChunkVectors) return BackwardKernel::kGeneral;
  // The other two round alike, so a row takes one of them for every count of rows, or never.
  if (!can_run(BackwardKernel::kManyRows, args, device)) return BackwardKernel::kGeneral;
  if (args.modulated && !fits_separate_row(args)) return BackwardKernel::kGeneral;
  // With nothing to sum over rows, short-lived blocks are 6% faster.
  if (can_run(BackwardKernel::kSeparateRows, args, device)) return BackwardKernel::kSeparateRows;
  return BackwardKernel::kManyRows;
}

// Whether a many_rows warp should let its copies drain in every other iteration, when its block
// reads `bytes` in each. With more in flight than keeps memory busy, some blocks run ahead and the
// call waits for the last, which costs long runs 2%.
inline bool prefers_throttling(int64_t bytes, int iterations, const Device& device) {
  constexpr double kLatency = 1.25;  // in µs, of busy memory: 32 KB for each SM of an H100
  return device.hopper && iterations >= 8 &&
         bytes * device.sm_count >= kLatency * device.peak_bytes_per_microsecond;
}

}  // namespace paddle_ops
