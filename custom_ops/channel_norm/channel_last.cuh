// [samples, spatial, channels], seen as rows of channels. A tile is a strip of channels in some of
// a set's rows. A thread stays in one 16-byte column of the strip, and takes every n-th row.
#pragma once

#include <numeric>
#include <utility>

#include "channel_norm/schedule.cuh"

namespace paddle_ops {

// Spreads what neighbouring threads keep for their 4 or 8 channels over the banks.
__host__ __device__ constexpr int padded(int index) { return index + index / 8; }

struct ChannelLastPlan : Schedule {
  static constexpr int kThreads = 256;
  static constexpr int kWidestStrip = 512;

  bool ragged;         // pieces are not aligned, so they move element by element
  bool lone_channels;  // each group is one channel of x
  uint32_t channels, groups;
  Divisor group_channels;
  // A team has a span of whole groups. That is one strip, unless a group is wider than any.
  uint32_t span;
  Divisor spans, strips, width;
  // So many rows are taken as one, if that makes an odd number of channels fill whole pieces.
  int fold = 1;
  Divisor columns;
  uint32_t block_rows;
  int64_t set_stride, row_stride, step;
  uint32_t rounds, extra;  // each thread has `rounds` rows, and the first `extra` one more
  int staged_at, channel_totals_at, group_totals_at;  // places in shared memory

  static bool suits(const Job& job) {
    const ChannelShape& shape = job.shape;
    if (!shape.across_samples) return shape.channel_last;
    // A small [N, C] is over sooner in the register kernel, though each element is a piece there.
    const bool few = job.elements() <= 1 << 15 && shape.samples <= 1024;
    if (shape.spatial == 1 && few && job.sums) return false;
    // Tiny planes are mostly ragged ends. As columns of rows [C · spatial], each channel a group of
    // them, they fill whole pieces: 7×7 runs 1.4 to 1.8 times as fast.
    const bool tiny = shape.spatial < kWidestStrip / 8 && shape.spatial % (2 * job.vector) != 0;
    const int64_t row = shape.channels * shape.spatial;
    return shape.channel_last || (tiny && row % job.vector == 0 && row < INT32_MAX / 2);
  }

  explicit ChannelLastPlan(const Job& job) {
    const ChannelShape& shape = job.shape;
    const int64_t plane = shape.channel_last ? 1 : shape.spatial;
    lone_channels = shape.group_channels == 1;
    channels = shape.channels * plane;
    groups = shape.groups();
    group_channels = shape.group_channels * plane;
    const int64_t rows = shape.samples_per_set() * shape.spatial / plane;
    set_stride = rows * channels;

    // Strips of 128 bytes still read at full speed, and make the smallest teams. If even so the
    // card holds only a few, their merging leaves memory idle, and it is faster for all to stream
    // at once.
    int64_t row_parts = cut(job, rows, job.sums ? 8 * job.vector : 32 * job.vector);
    if (job.sums) {
      const auto blocks = [&] {
        return std::max<int64_t>(job.resident_blocks() / strips.value, 1);
      };
      int64_t at_once = std::min(blocks() / row_parts, teams);
      if (at_once < std::min<int64_t>(teams, kLeastTeamsAtOnce)) {
        cut(job, rows, 32 * job.vector);
        at_once = ceil_div(teams, ceil_div(teams, blocks()));
      }
      if (row_parts > 1 || at_once == teams) {
        row_parts = std::min(blocks() / at_once,
                             ceil_div(rows / fold, block_rows * std::min(most_depth, 4)));
      }
    }
    members = row_parts * strips.value;
    const int64_t team_rows = row_parts * block_rows;
    step = team_rows * row_stride;
    rounds = rows / fold / team_rows;
    extra = rows / fold % team_rows;
    set_pieces(rounds + (extra > 0), most_depth);
    parts = lone_channels ? 1 : row_parts;
  }

 private:
  static constexpr int kLeastTeamsAtOnce = 12;

  int most_depth;

  // Shapes a block for strips of about this width. Returns how many it takes to hold the rows.
  int64_t cut(const Job& job, int64_t rows, int wanted_width) {
    choose_strips(job, rows, wanted_width);
    row_stride = int64_t{channels} * fold;
    columns = ceil_div(width.value * fold, job.vector);
    teams = job.shape.sets() * spans.value;
    meeting.groups = span / group_channels.value;
    block_rows = std::min<int64_t>(kThreads / columns.value, rows / fold);
    threads = round_up(block_rows * columns.value, kWarpSize);
    place_tables(job);
    most_depth = (job.shared_bytes_per_block() - table_bytes) / (threads * job.slot_bytes());
    if (!job.sums) most_depth = 8 / job.inputs;
    return ceil_div(rows / fold, block_rows * most_depth);
  }

  void choose_strips(const Job& job, int64_t rows, int wanted) {
    const int64_t group = group_channels.value, aligned = std::lcm(group, job.vector);
    const int needed_fold = job.vector / std::gcd(channels, job.vector);

    if (needed_fold > 1 && rows % needed_fold == 0 && channels <= kWidestStrip &&
        channels * needed_fold <= kThreads * job.vector) {
      fold = needed_fold;
      span = channels;
    } else {
      const int64_t unit = needed_fold == 1 && aligned <= kWidestStrip ? aligned : group;
      const int64_t units = ceil_div(channels, unit);
      span = unit *
             ceil_div(units, ceil_div(units, std::min(ceil_div(wanted, unit),
                                                      std::max<int64_t>(kWidestStrip / unit, 1))));
    }
    ragged = fold == 1 && (needed_fold > 1 || span % job.vector != 0);
    spans = ceil_div(channels, span);
    strips = ceil_div(span, kWidestStrip);
    width = strips.value > 1 ? round_up(ceil_div(span, strips.value), job.vector) : span;
  }

  void place_tables(const Job& job) {
    const auto place = [&](int bytes) {
      return std::exchange(table_bytes, table_bytes + round_up(bytes, kPieceBytes));
    };
    table_bytes = 0;
    place(padded(width.value) * job.state_bytes);
    if (!job.sums) return;
    // The threads' totals, and later the team's.
    staged_at = place(std::max<int>(padded(threads * job.vector) * job.brief_bytes,
                                    meeting.groups * sizeof(Moments)));
    channel_totals_at = place(width.value * sizeof(Moments));
    group_totals_at =
        group_channels.value > 1 ? place(meeting.groups * sizeof(Moments)) : channel_totals_at;
  }
};

// One thread's part of one tile. What belongs to a channel is worked out by one thread, and
// handed to the others through a table in shared memory.
template <int kVector, bool kRagged>
class ChannelLast {
 public:
  using Plan = ChannelLastPlan;
  static constexpr int kChannels = kVector;
  static constexpr int kMostThreads = 2 * Plan::kThreads;  // leaves registers for two blocks
  static constexpr bool kMasked = false;  // columns past the last are summed, but never read
  static constexpr bool kAligned = !kRagged;

  int pieces;

  __device__ __forceinline__ ChannelLast(const Plan& plan, uint32_t tile) : plan_(&plan) {
    team_ = tile / plan.members;
    member_ = tile % plan.members;
    set_ = team_ / plan.spans;
    part_ = member_ / plan.strips;
    const uint32_t span_start = team_ % plan.spans * plan.span;
    first_channel_ = span_start + member_ % plan.strips * plan.width.value;
    width_ = min(plan.width.value, min(span_start + plan.span, plan.channels) - first_channel_);
    column_ = threadIdx.x % plan.columns * kVector;
    const uint32_t row = threadIdx.x / plan.columns;
    start_ = set_ * plan.set_stride + (part_ * plan.block_rows + row) * plan.row_stride +
             first_channel_ + column_;
    pieces = row < plan.block_rows && column_ < width_ * plan.fold ? rows_of(row) : 0;
  }

  __device__ __forceinline__ Piece piece(int k) const {
    return {start_ + k * plan_->step, 0, kRagged ? min(width_ - column_, kVector) : kVector};
  }

  template <typename Pass>
  __device__ __forceinline__ void prepare(const Pass& pass, char* tables,
                                          typename Pass::State (&own)[kVector]) const {
    __syncthreads();
    share(tables, own, [&](int c, auto& channel) { channel = pass.prepare(site(c)); });
  }

  // Leaves the totals of this block's threads in the group table, and sends them to the team.
  template <typename Pass, typename Total>
  __device__ __forceinline__ void gather(const Pass& pass, char* tables,
                                         const typename Pass::State (&)[kVector],
                                         Total (&totals)[kVector]) const {
    auto* staged = reinterpret_cast<typename Total::Brief*>(tables + plan_->staged_at);
    auto* of_channel = reinterpret_cast<Total*>(tables + plan_->channel_totals_at);
    auto* of_group = reinterpret_cast<Total*>(tables + plan_->group_totals_at);
#pragma unroll
    for (int i = 0; i < kVector; ++i) staged[padded(threadIdx.x * kVector + i)] = totals[i].brief();
    __syncthreads();

    const int group_channels = plan_->group_channels.value;
    const int pitch = plan_->fold > 1 ? width_ : plan_->columns.value * kVector;
    const int fold_shift = __ffs(plan_->fold) - 1;
    merge_lists<Total>(
        width_, plan_->block_rows * plan_->fold,
        [&](int c, int row) {
          return Total::from(staged[padded(row * pitch + c)], rows_of(row >> fold_shift));
        },
        [&](int c, const Total& total) {
          const bool weighs = Pass::kWeighsChannels && !plan_->lone_channels;
          of_channel[c] =
              weighs ? pass.weigh(site(c), part_, table<typename Pass::State>(tables, c), total)
                     : total;
        });
    const int groups = max(width_ / plan_->group_channels, 1);
    if (group_channels > 1) {
      merge_lists<Total>(
          groups, min(group_channels, width_),
          [&](int group, int c) { return of_channel[group * group_channels + c]; },
          [&](int group, const Total& total) { of_group[group] = total; });
    }
    if (plan_->members.value == 1) return;
    for (int group = threadIdx.x; group < plan_->meeting.groups; group += blockDim.x) {
      if (group >= groups) of_group[group] = {};
    }
    plan_->meeting.send(team_, member_, of_group);
  }

  template <typename Pass, typename Total>
  __device__ __forceinline__ void finish(const Pass& pass, char* tables,
                                         typename Pass::State (&own)[kVector],
                                         Total (&)[kVector]) const {
    auto* of_group = reinterpret_cast<Total*>(tables + plan_->group_totals_at);
    if (plan_->members.value > 1) {
      auto* of_team = reinterpret_cast<Total*>(tables + plan_->staged_at);
      plan_->meeting.collect(team_, member_, of_group, of_team);
      of_group = of_team;
    }
    share(tables, own, [&](int c, auto& channel) {
      pass.finish(site(c), channel, of_group[c / plan_->group_channels]);
    });
  }

 private:
  __device__ __forceinline__ int rows_of(int block_row) const {
    return plan_->rounds + (part_ * plan_->block_rows + block_row < plan_->extra);
  }

  __device__ __forceinline__ Site site(int c) const {
    const uint32_t channel = first_channel_ + c;
    const uint32_t group = channel / plan_->group_channels;
    return {set_, plan_->lone_channels ? group : channel, set_ * plan_->groups + group,
            part_ == 0 && channel % plan_->group_channels == 0};
  }

  template <typename State>
  __device__ __forceinline__ static State& table(char* tables, int c) {
    return reinterpret_cast<State*>(tables)[padded(c)];
  }

  // Updates each channel of the table, then gives every thread its own.
  template <typename State, typename Update>
  __device__ __forceinline__ void share(char* tables, State (&own)[kVector], Update update) const {
    for (int c = threadIdx.x; c < width_; c += blockDim.x) update(c, table<State>(tables, c));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) own[i] = table<State>(tables, (column_ + i) % plan_->width);
  }

  const Plan* plan_;
  uint32_t team_, member_, set_, part_, first_channel_;
  int width_, column_;
  int64_t start_;
};

}  // namespace paddle_ops
