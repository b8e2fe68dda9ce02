// [samples, channels, spatial]. A thread stays within one channel of one group, and takes every
// n-th piece of it. A channel is one run of `spatial` elements, or in batch norm one a sample.
#pragma once

#include "channel_norm/schedule.cuh"
#include "common/error.h"

namespace paddle_ops {

struct ChannelFirstPlan : Schedule {
  static constexpr int kRegisterDepth = 4;

  // Runs do not start and end at multiples of 16 bytes. They are then covered with aligned pieces,
  // of which the outer ones count only in part.
  bool ragged;
  int64_t spatial, sample_stride, elements;
  int64_t run_gap;  // from the end of one run's pieces to the next run
  int run_slack;    // how many more elements its pieces have than a run
  uint32_t group_channels, all_groups;
  Divisor groups;           // in a set
  Divisor run_pieces;       // pieces that cover a run
  Divisor channel_threads;  // a power of two, or a multiple of 32
  Divisor lanes;            // threads of one block on one group; likewise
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
    ragged = spatial % job.vector != 0;
    const int64_t worst_phase = ragged ? job.vector - (spatial & -spatial) : 0;
    const int64_t covering = ceil_div(worst_phase + spatial, job.vector);
    const int64_t pieces = covering * shape.samples_per_set();
    if (pieces > INT32_MAX) fail<ValueError>("a channel of x must be under 32 GiB on the GPU");
    run_pieces = covering;
    run_gap = sample_stride - covering * job.vector;
    run_slack = covering * job.vector - spatial;

    if (!job.sums || !plan_for_a_cluster(job, pieces)) plan_for_the_card(job, pieces);
    const int64_t per_channel = channel_threads.value;
    block_groups = members.value > 1 ? 1 : std::max<int>(1, kLeastThreads / lanes.value);
    threads = lanes.value * block_groups;
    teams = ceil_div(all_groups, block_groups);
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
    if (blocks > 1 || bytes > std::min(kLargestLoneTile, job.shared_bytes_per_block() * 7 / 8)) {
      const bool fits = blocks <= kLargestCluster && bytes <= kLargestCluster * kLargestClusterTile;
      if (!job.gpu.hopper || !fits) return false;
      blocks = std::clamp<int64_t>(ceil_div(bytes, kBestClusterTile), blocks, kLargestCluster);
    }
    share_among(blocks, pieces, wanted_depth);
    if (!job.small()) lookahead = depth * job.inputs > 8 ? 2 * job.inputs : 1;  // gains 2 to 5%
    return true;
  }

  // Larger groups wait longer for their team, which the largest tiles repay best. A team takes
  // blocks that no other could use, and streams if the whole card is too small.
  void plan_for_the_card(const Job& job, int64_t pieces) {
    const int block_threads = job.sums ? 512 : 256;
    const int most_depth = !job.sums
                               ? 8 / job.inputs
                               : job.shared_bytes_per_block() / (block_threads * job.slot_bytes());
    int64_t per_channel = threads_for(job, pieces, most_depth);
    if (job.sums) {
      const int64_t needed = ceil_div(per_channel * group_channels, block_threads);
      const int64_t at_once = std::clamp<int64_t>(job.resident_blocks() / needed, 1, all_groups);
      const int64_t room = job.resident_blocks() / at_once * block_threads / group_channels;
      const int64_t whole_room =
          room < kWarpSize ? next_power_of_two(room + 1) / 2 : room / kWarpSize * kWarpSize;
      per_channel = std::clamp<int64_t>(whole_room, 1, threads_for(job, pieces, 4));
    }
    channel_threads = per_channel;
    share_among(ceil_div(per_channel * group_channels, block_threads), pieces, most_depth);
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

  static int64_t whole_lanes(int64_t threads) {
    return threads < kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);
  }
};

// One thread's part of one tile.
template <int kVector, bool kRagged, bool kInTeams = true>
class ChannelFirst {
 public:
  using Plan = ChannelFirstPlan;
  static constexpr int kChannels = 1;
  static constexpr int kMostThreads = 1024;
  static constexpr bool kMasked = kRagged;  // only part of a piece may count in the sums
  static constexpr bool kAligned = true;

  int pieces;

  __device__ __forceinline__ ChannelFirst(const Plan& plan, uint32_t tile) : plan_(&plan) {
    team_ = kInTeams ? tile / plan.members : tile;
    member_ = kInTeams ? tile % plan.members : 0;
    const uint32_t group = team_ * plan.block_groups + threadIdx.x / plan.lanes;
    const uint32_t in_group = member_ * plan.lanes.value + threadIdx.x % plan.lanes;
    const uint32_t channel = in_group / plan.channel_threads;
    active_ = group < plan.all_groups && channel < plan.group_channels;
    site_ = {group / plan.groups, group % plan.groups * plan.group_channels + channel, group,
             in_group == 0};
    first_ = in_group % plan.channel_threads;
    start_ = site_.set * plan.sample_stride + site_.channel * plan.spatial;
    pieces = active_ ? plan.rounds + (first_ < plan.extra) : 0;
  }

  __device__ __forceinline__ Piece piece(int k) const {
    const uint32_t index = first_ + k * plan_->channel_threads.value;
    const uint32_t run = index / plan_->run_pieces;
    const int64_t offset = start_ + int64_t{index} * kVector + run * plan_->run_gap;
    if constexpr (!kRagged) return {offset, 0, kVector};
    const int phase = offset & (kVector - 1), within = index % plan_->run_pieces;
    const int pieces_left = min(plan_->run_pieces.value - within, 3);
    const int left = pieces_left * kVector + phase - plan_->run_slack;
    return {offset - phase, within == 0 ? phase : 0, max(min(left, kVector), 0)};
  }

  // Whether x ends inside this piece.
  __device__ __forceinline__ bool is_cut_short(Piece piece) const {
    return piece.offset + kVector > plan_->elements;
  }

  template <typename Pass>
  __device__ __forceinline__ void prepare(const Pass& pass, char*,
                                          typename Pass::State (&own)[1]) const {
    if (active_) own[0] = pass.prepare(site_);
  }

  // Leaves the total of this block's threads in totals[0], and sends it to the team.
  template <typename Pass, typename Total>
  __device__ __forceinline__ void gather(const Pass& pass, char*,
                                         const typename Pass::State (&own)[1],
                                         Total (&totals)[1]) const {
    Total& total = totals[0];
    if (Pass::kWeighsChannels && plan_->group_channels > 1) {
      const int lanes = min(plan_->channel_threads.value, kWarpSize);
      const Total of_channel = total.merged_in_warp(lanes);
      const bool first = active_ && (first_ & (lanes - 1)) == 0;
      total = first ? pass.weigh(site_, first_ / kWarpSize, own[0], of_channel) : Total{};
    }
    total = merge_threads(total, plan_->lanes.value, threadIdx.x % plan_->lanes);
    if (!kInTeams || plan_->members.value == 1) return;
    if (threadIdx.x == 0) shared_totals<Total>()[0] = total;
    plan_->meeting.send(team_, member_, shared_totals<Total>());
  }

  template <typename Pass, typename Total>
  __device__ __forceinline__ void finish(const Pass& pass, char*, typename Pass::State (&own)[1],
                                         Total (&totals)[1]) const {
    if (kInTeams && plan_->members.value > 1) {
      __syncthreads();
      plan_->meeting.collect(team_, member_, shared_totals<Total>(), shared_totals<Total>() + 1);
      totals[0] = shared_totals<Total>()[1];
    }
    if (active_) pass.finish(site_, own[0], totals[0]);
  }

 private:
  // This block's, and the team's.
  template <typename Total>
  __device__ __forceinline__ static Total* shared_totals() {
    __shared__ Total totals[2];
    return totals;
  }

  const Plan* plan_;
  uint32_t team_, member_;
  bool active_;
  Site site_;
  uint32_t first_;  // this thread's first piece of the channel
  int64_t start_;   // the channel's first element
};

}  // namespace paddle_ops
