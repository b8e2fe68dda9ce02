// How a call is cut up, whatever its layout. A block works on one tile at a time, the tiles that
// share groups form a team, and each thread walks over 16-byte pieces of its tile.
#pragma once

#include <algorithm>

#include "channel_norm/formulas.h"
#include "channel_norm/team.cuh"
#include "common/divisor.h"

namespace paddle_ops {

constexpr int kPieceBytes = 16;
constexpr int kLineBytes = 128;
constexpr int kLargestCluster = 8;  // larger ones leave too many SMs unused

// Elements [begin, end) of the vector at `offset`.
struct Piece {
  int64_t offset;
  int begin, end;

  __device__ bool has(int i) const { return ((1u << end) - (1u << begin)) & 1u << i; }
  __device__ bool is_whole(int vector) const { return end - begin == vector; }
};

// Where a channel's parameters and statistics are.
struct Site {
  uint32_t set, channel, group;
  bool leads;  // this is the one thread that writes what the group has only once
};

enum Steps { kSum = 1, kMerge = 2, kApply = 4 };

// What a plan is made for.
struct Job {
  ChannelShape shape;
  int vector;       // elements in a piece
  int inputs;       // tensors of x's shape that are read
  int total_bytes;  // of the pass's Total
  bool sums;        // whether anything is summed over groups
  const Gpu& gpu;

  int64_t elements() const { return shape.samples * shape.channels * shape.spatial; }
  int slot_bytes() const { return inputs * kPieceBytes; }

  // So small that it takes as long as its slowest thread, not as long as its bytes.
  bool small() const { return elements() / vector <= gpu.sm_count * 2048; }

  bool outgrows_l2() const {
    return elements() / vector * (inputs + 1) * kPieceBytes > gpu.l2_bytes;
  }

  // With the largest tiles: two, so that one merges while the other moves data.
  int blocks_per_sm() const { return gpu.shared_bytes_per_sm >= 160 << 10 ? 2 : 1; }
  int resident_blocks() const { return gpu.sm_count * blocks_per_sm(); }
  int shared_bytes_per_block(int blocks) const {
    constexpr int kStaticAndReserved = 2048;
    return gpu.shared_bytes_per_sm / blocks - kStaticAndReserved;
  }
};

struct Schedule {
  int steps = kSum | kMerge | kApply;
  int threads = 0;
  int64_t teams = 0;
  Divisor members;  // tiles in a team
  uint32_t tiles = 0;
  bool stays = false;  // the blocks are as many as the card holds, and take tile after tile
  // A thread takes its pieces in batches of `depth`, which is what it can keep in shared memory.
  int depth = 0;
  int batches = 1;
  int least_slots = 0;  // that the layout needs, however few pieces there are
  // While a block merges, it asks L2 for the first pieces of the tile that will take its place.
  int lookahead = 0;
  bool looks_early = false;  // it asks before the sums
  uint32_t resident_tiles = 0;
  bool whole_lines = false;  // no line of memory is shared between teams
  bool ragged = false;       // some pieces count only in part
  bool takes_hints = true;   // whether hints pay
  bool hints = false;        // L2 is told to evict first what will not be read again
  int parts = 1;             // rows of partial parameter gradients in a set
  int table_bytes = 0;       // shared memory for the layout's own use
  Teams meeting;

  size_t shared_bytes(const Job& job) const {
    return table_bytes + threads * std::max(depth * job.inputs, least_slots) * kPieceBytes;
  }

  void set_pieces(int64_t pieces, int most_depth) {
    batches = ceil_div(pieces, most_depth);
    depth = std::min<int64_t>(pieces, most_depth);
  }
};

// The small and flat kernels cut a run into pieces of 16 bytes, of 8, or else of one element.
inline int piece_length(int64_t run, int whole_vector) {
  return run % whole_vector == 0       ? whole_vector
         : 2 * run % whole_vector == 0 ? whole_vector / 2
                                       : 1;
}

// The flat kernels take group norm of [samples, channels], if a block has a thread for each piece
// of a group.
constexpr int kMostFlatThreads = 512;

inline bool is_flat(const ChannelShape& x, int whole_vector) {
  return !x.across_samples && x.spatial == 1 &&
         x.group_channels / piece_length(x.group_channels, whole_vector) <= kMostFlatThreads;
}

template <typename T, typename F>
void dispatch_piece_length(int length, F&& f) {
  dispatch_int<kVectorLength<T>, kVectorLength<T> / 2, 1>(length, f);
}

inline int64_t next_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

// The next number of threads that merge_threads can take.
inline int64_t whole_lanes(int64_t threads) {
  return threads < kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);
}

}  // namespace paddle_ops
