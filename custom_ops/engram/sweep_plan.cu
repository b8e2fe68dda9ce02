#include <climits>

#include "engram/sweep.cuh"

namespace paddle_ops {
namespace {

constexpr int kLargestCluster = 16;
constexpr int kMostGridRows = 65535;
constexpr int kLongestPiece = 1024;
constexpr int kShortestPiece = 64;

// An adder that also sweeps holds the others up, but one more warp may halve the blocks of an SM.
bool has_room_for_adder(const Sweep& sweep, const SweepNeeds& needs, const Gpu& gpu) {
  const int most = needs.most_threads / kWarpSize;
  if (needs.sums_per_block == 0 || sweep.warps == most) return false;
  return sweep.positions < 4 * gpu.sm_count || 2 * (most / (sweep.warps + 1)) > most / sweep.warps;
}

// Fills in the block, the column tiles and shared memory. False if they do not fit the card.
bool lay_out(SweepPlan& plan, int64_t row_warps, int most_warps, const SweepNeeds& needs,
             bool aligned, const Gpu& gpu) {
  Sweep& sweep = plan.sweep;
  const int64_t tiles = ceil_div(row_warps, most_warps);
  const int warps = ceil_div(row_warps, tiles);
  const bool clustered = gpu.hopper && tiles > 1 && tiles <= kLargestCluster;
  sweep.exchange = tiles == 1  ? Exchange::kBlock
                   : clustered ? Exchange::kCluster
                               : Exchange::kWriteOnly;
  plan.shape.grid.x = tiles;
  sweep.warps = warps;
  // Unless the warps are a multiple of four, the fourth has the least busy scheduler.
  sweep.adder = has_room_for_adder(sweep, needs, gpu) ? warps : std::min(warps - 1, 3);
  sweep.finder = clustered && sweep.adder < warps ? std::max(sweep.adder - 1, 0) : sweep.adder;
  plan.shape.block = std::max(warps, sweep.adder + 1) * kWarpSize;
  plan.shape.cluster = clustered ? tiles : 1;

  const int of_warps = tiles * warps * needs.sums_per_warp;
  sweep.sums_per_round = of_warps + tiles * needs.sums_per_block;
  sweep.padded_sums = sweep.exchange == Exchange::kWriteOnly
                          ? 0
                          : round_up(of_warps, kSumsPerGather) +
                                round_up(tiles, kBlocksPerGather) * needs.sums_per_block;
  sweep.sums_offset = warps * needs.ring_rows * ring_row_bytes(aligned);
  sweep.table_offset = sweep.sums_offset + kBarrierBytes + 2 * sweep.padded_sums * sizeof(float);
  // Unless a block has its SM to itself, a small table leaves room for more of them.
  const int entry = needs.table_entry_bytes;
  const int room = gpu.shared_bytes_per_block - sweep.table_offset;
  const int share = sweep.table_offset > room ? room : sweep.sums_offset / 4;
  const int wanted = std::clamp(share / entry, kShortestPiece, kLongestPiece);
  sweep.piece = std::min(wanted, room / entry - kTableMargin);
  plan.shape.shared_bytes = sweep.table_offset + (sweep.piece + kTableMargin) * entry;
  return sweep.piece >= kShortestPiece;
}

int inner_tokens(const GateConv& args, std::initializer_list<Rows> inputs) {
  const int64_t margin = 32 / size_of(args.h.first.dtype);
  int64_t outer = 0;
  for (const Rows& rows : inputs) {
    if (rows.token_stride <= 0) return 0;
    outer = std::max(outer, ceil_div(margin, rows.token_stride));
  }
  return std::max<int64_t>(args.tokens() - outer, 0);
}

}  // namespace

bool can_sweep(const GateConv& args, std::initializer_list<Rows> inputs) {
  const auto fits = [](const Rows& rows) { return std::abs(rows.token_stride) < INT_MAX / 4; };
  const int most_taps = is_vector_aligned(args, inputs) ? kMostTaps : kUsualTaps;
  return args.taps <= most_taps && args.tokens() < INT_MAX / 4 && args.channels() < INT_MAX / 4 &&
         args.branches <= kMostGridRows && std::all_of(inputs.begin(), inputs.end(), fits);
}

bool is_vector_aligned(const GateConv& args, std::initializer_list<Rows> inputs) {
  const int vector = 16 / size_of(args.h.first.dtype);
  for (const Rows& rows : inputs) {
    if (rows.token_stride % vector || rows.branch_stride % vector) return false;
    if (!is_aligned(rows.first.data, 16)) return false;
  }
  for (const Buffer& parameter : {args.w_h, args.w_k, args.w_v, args.conv_w}) {
    if (!is_aligned(parameter.data, 16)) return false;
  }
  return args.width % vector == 0;
}

SweepPlan plan_sweep(const GateConv& args, std::initializer_list<Rows> inputs,
                     const SweepNeeds& needs, bool aligned, const void* kernel, const Gpu& gpu) {
  SweepPlan plan{};
  Sweep& sweep = plan.sweep;
  sweep.length = args.length;
  sweep.dilation = args.taps > 1 ? std::min(args.dilation, args.length) : 1;
  sweep.chain_length = ceil_div(sweep.length, sweep.dilation);
  sweep.positions = args.batch * sweep.dilation * sweep.chain_length;
  sweep.sums_per_block = needs.sums_per_block;
  sweep.lanes = needs.lanes;
  if (!aligned) sweep.inner_tokens = inner_tokens(args, inputs);

  const int64_t row_warps = ceil_div(args.width * size_of(args.h.first.dtype), 16 * sweep.lanes);
  // The largest blocks that fit: smaller ones in larger clusters were up to 48% slower.
  int most_warps = needs.most_threads / kWarpSize;
  if (needs.sums_per_block > 0 && row_warps > 2 * most_warps) --most_warps;  // for the adder
  while (!lay_out(plan, row_warps, most_warps, needs, aligned, gpu)) --most_warps;
  const int resident = detail::resident_blocks(kernel, gpu, plan.shape);
  if (resident == 0 && gpu.hopper) {  // part of a card may have no room for a large cluster
    Gpu without_clusters = gpu;
    without_clusters.hopper = false;
    return plan_sweep(args, inputs, needs, aligned, kernel, without_clusters);
  }

  dim3& grid = plan.shape.grid;
  grid.y = ceil_div(args.branches, needs.branches_per_warp);
  const int runs = std::max<int64_t>(resident / (int64_t{grid.x} * grid.y), 1);
  sweep.run = std::max(ceil_div(sweep.positions, runs), needs.shortest_run);
  const int piece = ceil_div(sweep.run, ceil_div(sweep.run, sweep.piece));
  plan.shape.shared_bytes -= (sweep.piece - piece) * needs.table_entry_bytes;
  sweep.piece = piece;
  grid.z = ceil_div(sweep.positions, sweep.run);
  if (sweep.exchange == Exchange::kWriteOnly) {
    sweep.rounds = ceil_div(sweep.run, sweep.piece) *
                   ceil_div(sweep.piece + kMostTaps, needs.tokens_per_round);
    sweep.global_sums =
        gpu.scratch<float>(int64_t{grid.z} * grid.y * sweep.rounds * sweep.sums_per_round);
  }
  return plan;
}

}  // namespace paddle_ops
