// How a channel-first call of a few microseconds is cut up: a group lies in one block's registers,
// and a channel has whole warps.
#pragma once

#include "channel_norm/schedule.cuh"

namespace paddle_ops {

// A block is [threads of a channel, channels of a group, sets]. The grid is [sets, groups].
struct SmallPlan {
  static constexpr int kMostThreads = 1024;

  uint32_t pieces;  // of a channel
  uint32_t spatial, sample_stride;
  uint32_t run_gap;  // from the end of one sample's run to the next
  Divisor run_pieces;
  uint32_t channel_warps, group_warps;
  uint32_t channel_parts;  // warps, of a block or a cluster, that add to one parameter's gradient
  float group_size;
  int vector;  // elements in a piece: 16 bytes, 8, or one element
  Launch shape;

  // Pieces for a thread.
  __host__ __device__ static constexpr int depth(bool whole_vectors) {
    return whole_vectors ? 2 : 4;
  }

  static bool suits(const Job& job) {
    const ChannelShape& x = job.shape;
    if (!job.sums) return false;
    // Each element of [N, C] is in a sector of its own.
    if (x.channel_last && !(x.spatial == 1 && x.across_samples && job.elements() <= 1 << 15)) {
      return false;
    }
    const int64_t threads = channel_threads(job) * x.group_channels;
    // The other kernels are so slow on long channels of odd planes that several waves still pay.
    const bool odd = x.across_samples && vector_for(job) < job.vector && threads >= 128;
    const int64_t most_threads = job.gpu.sm_count * kMostThreads * (odd ? 8 : 1);
    return (odd || job.small()) && threads <= kMostThreads &&
           threads * x.sets() * x.groups() <= most_threads;
  }

  explicit SmallPlan(const Job& job) {
    const ChannelShape& x = job.shape;
    vector = vector_for(job);
    spatial = x.spatial;
    sample_stride = x.channels * x.spatial;
    run_gap = sample_stride - spatial;
    run_pieces = spatial / vector;
    pieces = x.samples_per_set() * run_pieces.value;
    group_size = x.group_size();
    channel_warps = channel_threads(job) / kWarpSize;
    group_warps = channel_warps * x.group_channels;
    shape = {dim3(x.sets(), x.groups()), dim3(channel_warps * kWarpSize, x.group_channels)};
    if (job.inputs > 1) join_sets(job);
  }

  // Of partial parameter gradients.
  int64_t rows() const { return shape.grid.x / shape.cluster; }

 private:
  static int vector_for(const Job& job) { return piece_length(job.shape.spatial, job.vector); }

  static int64_t channel_threads(const Job& job) {
    const int vector = vector_for(job);
    const int64_t pieces = job.shape.samples_per_set() * job.shape.spatial / vector;
    return round_up(ceil_div(pieces, depth(vector == job.vector)), kWarpSize);
  }

  // If a block or a cluster has a group's every sample, the gradients need no second kernel.
  void join_sets(const Job& job) {
    const int sets = job.shape.sets();
    const int most = std::clamp<int>(16 / group_warps, 1, sets);
    int joined = most == sets ? sets : ceil_div(sets, kLargestCluster);
    while (joined <= most && sets % joined != 0) ++joined;
    if (joined > most) joined = 1;
    shape.block.z = joined;
    shape.grid.x = sets / joined;
    if (job.gpu.hopper && shape.grid.x <= kLargestCluster) shape.cluster = shape.grid.x;
    channel_parts = channel_warps * joined * shape.cluster;
  }
};

}  // namespace paddle_ops
