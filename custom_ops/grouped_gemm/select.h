// Which GPU kernel takes a call. can_run says what is correct, and select what is fast.
//
// `padded` and `split` turn a product into others, which are chosen for in the same way.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/gemm/schedule.h"
#include "common/kernel_choice.h"
#include "grouped_gemm/padding.h"

namespace paddle_ops {

enum class Kernel { kGeneral, kWgmma, kMedium, kSmall, kSplit, kPadded };
constexpr KernelNames<6> kKernels{"grouped_gemm",
                                  {"general", "wgmma", "medium", "small", "split", "padded"}};

// Whether both operands consist of whole, aligned 16-byte vectors.
inline bool loads_vectors(const GroupedGemm& gemm) {
  const int length = 16 / size_of(gemm.lhs.dtype);
  return has_aligned_rows(gemm.lhs) && has_aligned_rows(gemm.rhs) && gemm.k % length == 0 &&
         (gemm.form == Form::kTransposedRhs || gemm.n % length == 0);
}

// Whether the result does too, in the operands' dtype.
inline bool stores_vectors(const GroupedGemm& gemm) {
  return gemm.out.dtype == gemm.lhs.dtype && has_aligned_rows({gemm.out, gemm.n});
}

// Whether all of a product's tensors do.
inline bool is_in_vectors(const GroupedGemm& gemm) {
  return loads_vectors(gemm) && stores_vectors(gemm) && is_aligned(gemm.bias.data, 16);
}

// The bytes of scratch that a product may use only to be faster: a tenth of its operands, within
// limits.
inline int64_t affordable_scratch(const GroupedGemm& gemm) {
  const int64_t rhs_rows =
      gemm.form == Form::kTransposedLhs ? gemm.groups.rows : gemm.groups.count * gemm.k;
  const int64_t elements = gemm.groups.rows * gemm.k + rhs_rows * gemm.n;
  return std::clamp<int64_t>(elements * size_of(gemm.lhs.dtype) / 10, 4 << 20, 256 << 20);
}

constexpr int kSmallTileSide = 32, kMediumTileSide = 64, kMostPlacedGroups = 32;

struct TileGrid {
  int64_t across, down, groups;
};

// A grid with a block for each square tile. It needs a few sizes, on the host, that leave no rows
// over.
inline std::optional<TileGrid> grid_of_tiles(const GroupedGemm& gemm, int side, int most_blocks) {
  const int64_t *sizes = gemm.groups.host_sizes, groups = gemm.groups.count;
  if (!sizes || groups > kMostPlacedGroups) return {};
  if (std::accumulate(sizes, sizes + groups, int64_t{0}) < gemm.groups.rows) return {};
  const int64_t height =
      gemm.form == Form::kTransposedLhs ? gemm.k : *std::max_element(sizes, sizes + groups);
  const int64_t across = ceil_div(gemm.n, side), down = ceil_div(height, side);
  if (across * down * groups > most_blocks) return {};
  return TileGrid{across, down, groups};
}

// Past two blocks for each SM, reading the operands so often costs more than the latency saved.
inline std::optional<TileGrid> small_grid(const GroupedGemm& gemm, const Device& device) {
  return grid_of_tiles(gemm, kSmallTileSide, 2 * device.sm_count);
}

inline Schedule medium_schedule(const GroupedGemm& gemm) {
  return {gemm, {kMediumTileSide, kMediumTileSide, kMediumTileSide, 16}};
}

// Tiles this small read the operands too often, unless they are few or their sums short.
inline bool prefers_medium(const GroupedGemm& gemm, const Device& device) {
  const int64_t tiles = medium_schedule(gemm).most_tiles(gemm.groups), depth = usual_depth(gemm);
  if (depth > 1024) return 2 * tiles <= device.sm_count;
  return tiles <= (depth > 128 ? 3 : 8) * device.sm_count;
}

// Zero unless there is room for two splits a group, on the device and in scratch.
inline int64_t choose_split_rows(const GroupedGemm& gemm, const Device& device) {
  constexpr int64_t kFewestRows = 256, kRowStep = 64;
  if (gemm.form != Form::kTransposedLhs || gemm.split_rows > 0) return 0;
  const int64_t groups = gemm.groups.count, m = gemm.groups.rows;
  const int64_t affordable = affordable_scratch(gemm) / sizeof(float) / (gemm.k * gemm.n);
  // As many as fill the device once, with the tallest tiles for which there is scratch.
  const auto filling = [&](int tile_rows) {
    return device.sm_count / (ceil_div(gemm.k, tile_rows) * ceil_div(gemm.n, 128));
  };
  int tile_rows = 256;
  while (tile_rows > 64 && filling(tile_rows) > affordable) tile_rows /= 2;
  const int64_t splits = std::min(filling(tile_rows), affordable);
  // Tiles of 128 rows are about as fast as taller ones, so splits gain nothing once they fill it.
  if (std::min(splits, filling(128)) < 2 * groups) return 0;
  // Each group but one may add a short split.
  return std::max(round_up(ceil_div(m, splits - groups + 1), kRowStep), kFewestRows);
}

inline bool can_run(Kernel kernel, const GroupedGemm& gemm, const Device& device) {
  const bool has_16_bits = size_of(gemm.lhs.dtype) == 2,
             stacked = gemm.form == Form::kTransposedLhs;
  switch (kernel) {
    case Kernel::kWgmma:  // TMA needs no whole vector at a row's end
      return device.hopper && has_16_bits && can_map(gemm.lhs) && can_map(gemm.rhs) &&
             (stacked || gemm.rhs.group_stride > 0) &&
             (gemm.out.dtype == DType::kFloat32 || can_map({gemm.out, gemm.n}));
    case Kernel::kMedium:
      return device.hopper && has_16_bits && is_in_vectors(gemm);
    case Kernel::kSmall:
      return is_in_vectors(gemm) && gemm.split_rows == 0 && small_grid(gemm, device);
    case Kernel::kSplit:
      return choose_split_rows(gemm, device) > 0;
    case Kernel::kPadded:
      return gemm.split_rows == 0 && gemm.k > 0 && PaddedPart(gemm).needs_copies() &&
             largest_part(gemm);
    default:
      return true;
  }
}

inline Kernel select(const GroupedGemm& gemm, const Device& device) {
  const auto runs = [&](Kernel kernel) { return can_run(kernel, gemm, device); };
  const bool wgmma = runs(Kernel::kWgmma), small = runs(Kernel::kSmall);
  // Read element by element, 16-bit operands take eight times as long, and float32 ones up to
  // twice. Under 2^24 multiply-adds, the copies' launches cost more than they save.
  const bool padding_gains =
      size_of(gemm.lhs.dtype) == 2 && (device.hopper ? !wgmma : !loads_vectors(gemm));
  if (padding_gains && 1.0 * gemm.groups.rows * gemm.k * gemm.n >= 1 << 24 &&
      runs(Kernel::kPadded)) {
    return Kernel::kPadded;
  }
  // Adding up splits costs about 3 µs, in which the faster kernels get further.
  if (usual_depth(gemm) >= (small || wgmma ? 4096 : 1024) && runs(Kernel::kSplit))
    return Kernel::kSplit;
  if (runs(Kernel::kMedium) && prefers_medium(gemm, device)) return Kernel::kMedium;
  if (small && !wgmma) return Kernel::kSmall;
  return wgmma ? Kernel::kWgmma : Kernel::kGeneral;
}

}  // namespace paddle_ops
