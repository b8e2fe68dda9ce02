// How a channel-first call is cut up. A channel is one run of `spatial` elements, or in batch norm
// one a sample.
#pragma once

#include "channel_norm/schedule.cuh"
#include "common/error.h"

namespace paddle_ops {

struct ChannelFirstPlan : Schedule {
  static constexpr int kRegisterDepth = 4;

  int64_t spatial, sample_stride, elements;
  int64_t run_gap;  // from the end of one run's pieces to the next run
  int run_slack;    // how many more elements its pieces have than a run
  uint32_t group_channels, all_groups;
  Divisor groups;           // in a set
  Divisor run_pieces;       // pieces that cover a run
  Divisor channel_threads;  // a power of two, or a multiple of 32
  Divisor lanes;            // threads of one block on one group; likewise
  uint32_t inner_pieces;    // of a run: those after the first that are whole at any phase
  int64_t step;          // from a thread's piece to its next, if no further run ends between them
  uint32_t step_within;  // the same, in the pieces of a run
  uint32_t turn_mask;    // 7 where a channel is one run and has eight threads or more, else 0
  uint32_t block_groups;
  uint32_t rounds, extra;  // each thread has `rounds` pieces, and the first `extra` one more

  explicit ChannelFirstPlan(const Job& job) {
    const ChannelShape& shape = job.shape;
    spatial = shape.spatial;
    sample_stride = shape.channels * spatial;
    elements = job.elements();
    group_channels = shape.group_channels;
    all_groups = shape.sets() * shape.groups();
    groups = shape.groups();
    // Runs that do not start and end at multiples of 16 bytes are covered with aligned pieces, of
    // which the outer ones count only in part.
    ragged = spatial % job.vector != 0;
    takes_hints = !ragged;
    const int64_t worst_phase = ragged ? job.vector - (spatial & -spatial) : 0;
    const int64_t covering = ceil_div(worst_phase + spatial, job.vector);
    const int64_t pieces = covering * shape.samples_per_set();
    if (pieces > INT32_MAX) fail<ValueError>("a channel of x must be under 32 GiB on the GPU");
    whole_lines = spatial % (kLineBytes / kPieceBytes * job.vector) == 0;
    run_pieces = covering;
    run_gap = sample_stride - covering * job.vector;
    run_slack = covering * job.vector - spatial;

    if (!job.sums || !plan_for_a_cluster(job, pieces)) plan_for_the_card(job, pieces);
    const int64_t per_channel = channel_threads.value;
    block_groups = members.value > 1 ? 1 : std::max<int>(1, kLeastThreads / lanes.value);
    threads = lanes.value * block_groups;
    teams = ceil_div(all_groups, block_groups);
    inner_pieces = std::max<int64_t>(spatial / job.vector - 1, 0);
    step = per_channel * job.vector + per_channel / covering * run_gap;
    step_within = per_channel % covering;
    turn_mask = shape.samples_per_set() == 1 && per_channel >= 8 ? 7 : 0;
    rounds = pieces / per_channel;
    extra = pieces % per_channel;
    parts = group_channels > 1 ? ceil_div(per_channel, kWarpSize) : 1;
  }

 private:
  static constexpr int kLeastThreads = 128;

  // A thread needs about 8 slots to repay its share of the merging, and 16 where few blocks fit on
  // an SM. In registers 4 pieces do, and a call that cannot fill the card is best spread thinner.
  int depth_for(const Job& job, int64_t pieces) const {
    const int64_t group_pieces = group_channels * pieces;
    if (job.small()) {
      const int64_t depth =
          std::max(ceil_div(all_groups * group_pieces, 8192), ceil_div(group_pieces, 256));
      return std::min<int64_t>(depth, kRegisterDepth);
    }
    if (group_pieces * job.slot_bytes() > 32 << 10) return 16 / job.inputs;
    return ragged ? 8 / job.inputs : kRegisterDepth;
  }

  // Groups that one block holds, two to an SM, or a cluster of blocks that fit four or five to one.
  bool plan_for_a_cluster(const Job& job, int64_t pieces) {
    constexpr int kLargestLoneTile = 96 << 10, kLargestClusterTile = 54 << 10,
                  kBestClusterTile = 44 << 10;
    const int wanted_depth = depth_for(job, pieces);
    channel_threads = threads_for(job, pieces, wanted_depth);
    const int64_t per_group = int64_t{channel_threads.value} * group_channels;
    const int64_t bytes = per_group * ceil_div(pieces, channel_threads.value) * job.slot_bytes();
    int64_t blocks = ceil_div(per_group, job.small() ? 1024 : 512);
    if (blocks > 1 || bytes > std::min(kLargestLoneTile,
                                       job.shared_bytes_per_block(job.blocks_per_sm()) * 7 / 8)) {
      const bool fits = blocks <= kLargestCluster && bytes <= kLargestCluster * kLargestClusterTile;
      if (!job.gpu.hopper || !fits) return false;
      blocks = std::clamp<int64_t>(ceil_div(bytes, kBestClusterTile), blocks, kLargestCluster);
    }
    share_among(blocks, pieces, wanted_depth);
    if (!job.small()) lookahead = depth * job.inputs > 8 ? 2 * job.inputs : 1;  // gains 2 to 5%
    // An SM holds only two such tiles, so memory would idle during the sums.
    if (blocks == 1 && bytes > kLargestClusterTile && job.inputs == 1 && whole_lines &&
        job.outgrows_l2()) {
      hints = looks_early = true;
      lookahead = depth * 5 / 8;
    }
    return true;
  }

  // Larger groups wait longer for their team, which the largest tiles repay best. A team takes
  // blocks that no other could use, and streams if the whole card is too small.
  void plan_for_the_card(const Job& job, int64_t pieces) {
    const int block_threads = job.sums ? 512 : 256;
    const int most_depth = !job.sums ? 8 / job.inputs
                                     : job.shared_bytes_per_block(job.blocks_per_sm()) /
                                           (block_threads * job.slot_bytes());
    int64_t per_channel = threads_for(job, pieces, most_depth);
    if (job.sums) {
      const int64_t needed = ceil_div(per_channel * group_channels, block_threads);
      // Two teams that each leave a little to L2 beat one that merges alone.
      const int64_t fitting = std::max<int64_t>(job.resident_blocks() / needed,
                                                8 * needed <= 5 * job.resident_blocks() ? 2 : 1);
      const int64_t at_once = std::min<int64_t>(fitting, all_groups);
      const int64_t room = job.resident_blocks() / at_once * block_threads / group_channels;
      const int64_t whole_room =
          room < kWarpSize ? next_power_of_two(room + 1) / 2 : room / kWarpSize * kWarpSize;
      per_channel = std::clamp<int64_t>(whole_room, 1, threads_for(job, pieces, 4));
    }
    channel_threads = per_channel;
    share_among(ceil_div(per_channel * group_channels, block_threads), pieces, most_depth);
    stays = job.sums && members.value > 1;
  }

  void share_among(int64_t blocks, int64_t pieces, int most_depth) {
    const int64_t per_group = int64_t{channel_threads.value} * group_channels;
    lanes = whole_lanes(ceil_div(per_group, blocks));
    members = ceil_div(per_group, lanes.value);
    if (group_channels == 1) channel_threads = members.value * lanes.value;
    set_pieces(ceil_div(pieces, channel_threads.value), most_depth);
  }

  // Short channels get more threads than their depth calls for, to read whole sectors together.
  static int64_t threads_for(const Job& job, int64_t pieces, int depth) {
    const int64_t together = std::min<int64_t>(4 * job.inputs, ceil_div(pieces * job.inputs, 4));
    return whole_lanes(std::max(ceil_div(pieces, depth), together));
  }
};

}  // namespace paddle_ops
