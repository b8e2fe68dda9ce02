// How a channel-first call is cut up. A channel is one run of `spatial` elements, or in batch norm
// one a sample.
#pragma once

#include "channel_norm/cuda/schedule.cuh"

namespace paddle_ops {

struct ChannelFirstPlan : Schedule {
  int64_t spatial, sample_stride, elements;
  int64_t run_gap;  // from the end of one run's vectors to the next run
  int run_slack;    // how many more elements its vectors have than a run
  uint32_t group_channels, all_groups;
  Divisor groups;           // in a set
  Divisor run_vectors;      // vectors that cover a run
  Divisor channel_threads;  // a power of two, or a multiple of 32
  Divisor lanes;            // threads of one block on one group; likewise
  uint32_t inner_vectors;   // of a run: those after the first that are whole at any phase
  int64_t step;          // from a thread's vector to its next, if no further run ends between them
  uint32_t step_within;  // the same, in the vectors of a run
  uint32_t rotation_mask;  // 7 where a channel is one run and has eight threads or more, else 0
  uint32_t groups_per_block;
  uint32_t rounds, extra;  // each thread has `rounds` vectors, and the first `extra` one more

  ChannelFirstPlan(const Job& job, Kernel kernel) {
    const ChannelShape& shape = job.shape;
    spatial = shape.spatial;
    sample_stride = shape.channels * spatial;
    elements = job.elements();
    group_channels = shape.group_channels;
    all_groups = shape.sets() * shape.groups();
    groups = shape.groups();
    // Runs that do not start and end at multiples of 16 bytes are covered with aligned vectors, of
    // which the outer ones count only in part.
    ragged = spatial % job.vector_length() != 0;
    const int64_t worst_phase = ragged ? job.vector_length() - (spatial & -spatial) : 0;
    const int64_t covering = ceil_div(worst_phase + spatial, job.vector_length());
    const int64_t vectors = covering * shape.samples_per_set();
    whole_lines = spatial % (kLineBytes / kVectorBytes * job.vector_length()) == 0;
    run_vectors = covering;
    run_gap = sample_stride - covering * job.vector_length();
    run_slack = covering * job.vector_length() - spatial;

    if (kernel == Kernel::kRegisters) {
      channel_threads = channel_threads_for(job, vectors, kRegisterDepth);
      share_among(1, vectors, kRegisterDepth);
    } else if (!job.sums || !plan_for_a_cluster(job, vectors)) {
      plan_for_the_device(job, vectors);
    }
    const int64_t per_channel = channel_threads.value;
    groups_per_block = members.value > 1 ? 1 : std::max<int>(1, kLeastThreads / lanes.value);
    threads = lanes.value * groups_per_block;
    block_groups = ceil_div(all_groups, groups_per_block);
    inner_vectors = std::max<int64_t>(spatial / job.vector_length() - 1, 0);
    step = per_channel * job.vector_length() + per_channel / covering * run_gap;
    step_within = per_channel % covering;
    rotation_mask = shape.samples_per_set() == 1 && per_channel >= 8 ? 7 : 0;
    rounds = vectors / per_channel;
    extra = vectors % per_channel;
    parts = group_channels > 1 ? ceil_div(per_channel, kWarpSize) : 1;
  }

 private:
  static constexpr int kLeastThreads = 128;

  // A thread needs about 8 slots to repay its share of the merging, and 16 where few blocks fit on
  // an SM. A call that cannot fill the device is best spread thinner.
  int depth_for(const Job& job, int64_t vectors) const {
    const int64_t group_vectors = group_channels * vectors;
    if (job.small()) {
      const int64_t depth =
          std::max(ceil_div(all_groups * group_vectors, 8192), ceil_div(group_vectors, 256));
      return std::min<int64_t>(depth, kRegisterDepth);
    }
    if (group_vectors * job.slot_bytes() > 32 << 10) return 16 / job.inputs;
    return ragged ? 8 / job.inputs : kRegisterDepth;
  }

  // Groups that one block holds, two to an SM, or a cluster of blocks that fit four or five to one.
  bool plan_for_a_cluster(const Job& job, int64_t vectors) {
    constexpr int kLargestLoneTile = 96 << 10, kLargestClusterTile = 54 << 10;
    // Smaller tiles gain backward 3 to 7% on small planes, and cost forward 3%.
    const int best_cluster_tile = (job.inputs == 1 ? 44 : 27) << 10;
    const int wanted_depth = depth_for(job, vectors);
    channel_threads = channel_threads_for(job, vectors, wanted_depth);
    const int64_t per_group = int64_t{channel_threads.value} * group_channels;
    const int64_t bytes = per_group * ceil_div(vectors, channel_threads.value) * job.slot_bytes();
    int64_t blocks = ceil_div(per_group, job.small() ? 1024 : 512);
    if (blocks > 1 || bytes > std::min(kLargestLoneTile,
                                       job.shared_bytes_per_block(job.blocks_per_sm()) * 7 / 8)) {
      const bool fits = blocks <= kLargestCluster && bytes <= kLargestCluster * kLargestClusterTile;
      if (!job.device.hopper || !fits) return false;
      blocks = std::clamp<int64_t>(ceil_div(bytes, best_cluster_tile), blocks, kLargestCluster);
    }
    share_among(blocks, vectors, wanted_depth);
    if (!job.small()) lookahead = depth * job.inputs > 8 ? 2 * job.inputs : 1;  // gains 2 to 5%
    // An SM holds only two such tiles, so memory would idle during the sums.
    if (blocks == 1 && bytes > kLargestClusterTile && job.inputs == 1 && whole_lines &&
        job.outgrows_l2()) {
      hints = looks_early = true;
      lookahead = depth * 5 / 8;
    }
    return true;
  }

  // Larger groups wait longer for their block group, which the largest tiles repay best. A block
  // group takes blocks that no other could use, and streams if the whole device is too small.
  void plan_for_the_device(const Job& job, int64_t vectors) {
    const int block_threads = job.sums ? 512 : 256;
    const int most_depth = !job.sums ? 8 / job.inputs
                                     : job.shared_bytes_per_block(job.blocks_per_sm()) /
                                           (block_threads * job.slot_bytes());
    int64_t per_channel = channel_threads_for(job, vectors, most_depth);
    if (job.sums) {
      const int64_t needed = ceil_div(per_channel * group_channels, block_threads);
      // Two block groups that each leave a little to L2 beat one that merges alone.
      const int64_t fitting = std::max<int64_t>(job.resident_blocks() / needed,
                                                8 * needed <= 5 * job.resident_blocks() ? 2 : 1);
      const int64_t at_once = std::min<int64_t>(fitting, all_groups);
      const int64_t room = job.resident_blocks() / at_once * block_threads / group_channels;
      const int64_t whole_room =
          room < kWarpSize ? next_power_of_two(room + 1) / 2 : room / kWarpSize * kWarpSize;
      per_channel = std::clamp<int64_t>(whole_room, 1, channel_threads_for(job, vectors, 4));
    }
    channel_threads = per_channel;
    share_among(ceil_div(per_channel * group_channels, block_threads), vectors, most_depth);
    stays = job.sums && members.value > 1;
  }

  void share_among(int64_t blocks, int64_t vectors, int most_depth) {
    const int64_t per_group = int64_t{channel_threads.value} * group_channels;
    lanes = whole_lanes(ceil_div(per_group, blocks));
    members = ceil_div(per_group, lanes.value);
    if (group_channels == 1) channel_threads = members.value * lanes.value;
    set_vectors(ceil_div(vectors, channel_threads.value), most_depth);
  }
};

}  // namespace paddle_ops
