// How a channel-last call is cut up. x is seen as rows of channels, and a tile is a strip of
// channels in some of a set's rows.
#pragma once

#include <cmath>
#include <numeric>
#include <utility>

#include "channel_norm/schedule.cuh"

namespace paddle_ops {

struct ChannelLastPlan : Schedule {
  // A block has a thread for each channel of its strip. Two small blocks share an SM.
  static constexpr int kLargeBlock = 512, kSmallBlock = 256;
  static constexpr int kWidestStrip = kLargeBlock;

  bool lone_channels;  // each group is one channel of x
  Divisor channels, group_channels;
  uint32_t groups;
  // A team has a span of whole groups. That is one strip, unless a group is wider than any.
  uint32_t span;
  Divisor spans, strips, width;
  // So many rows are taken as one, so that a small odd number of channels fills whole pieces.
  int fold = 1;
  // The same for batch norm of more channels, whose joined rows are then cut in strips of whole
  // lines. To a block, each copy of a channel is another channel, and all blocks are one team.
  uint32_t wrap = 1, wrapped_channels;
  Divisor columns, pitch;  // a row of the tile, in pieces and in elements
  // The last joined row of a set lacks so many, and is in this block of those that share the rows.
  uint32_t missing_rows, short_part;
  uint32_t block_rows, team_rows;
  uint32_t third_of_rows;
  int64_t set_stride, row_stride, step;
  uint32_t rounds, extra;  // each thread has `rounds` rows, and the first `extra` one more
  Divisor sum_parts;       // a block's rows are added up in so many parts, and then the parts
  int parts_at, channel_totals_at, group_totals_at;  // places in shared memory

  // The numbers that a channel's thread hands to the others: backward has a slope and an offset
  // too.
  __host__ __device__ static constexpr int shared_fields(int inputs) { return inputs == 1 ? 3 : 5; }

  static bool suits(const Job& job) {
    const ChannelShape& shape = job.shape;
    if (shape.channel_last || !shape.across_samples) return shape.channel_last;
    // Small planes are mostly ragged ends. As columns of rows [C · spatial], each channel a group
    // of them, they fill whole pieces. 14×14 gains by that only in large batches.
    const int64_t row = shape.channels * shape.spatial;
    if (row % job.vector != 0 || row >= INT32_MAX / 2) return false;
    if (shape.spatial < kWidestStrip / 8) return shape.spatial % (2 * job.vector) != 0;
    return job.sums && shape.spatial % job.vector != 0 && shape.samples >= 192 && !job.small() &&
           std::lcm(shape.spatial, job.vector) <= kWidestStrip;
  }

  explicit ChannelLastPlan(const Job& job) {
    const ChannelShape& shape = job.shape;
    const int64_t plane = shape.channel_last ? 1 : shape.spatial;
    lone_channels = shape.group_channels == 1;
    channels = wrapped_channels = shape.channels * plane;
    groups = shape.groups();
    group_channels = shape.group_channels * plane;
    rows = shape.samples_per_set() * shape.spatial / plane;
    set_stride = rows * channels.value;
    third_of_rows = std::min<int64_t>(rows / 3, INT32_MAX / 2);

    int64_t row_parts = 1;
    const int wrapped_strip_bytes = choose_wrap(job);
    if (!job.sums) {
      cut(job, 4 * kLineBytes, kSmallBlock);
      most_depth = 8 / job.inputs;
      row_parts = ceil_div(ceil_div(folded_rows(), most_depth) + period - 1, block_rows);
      row_parts = std::min(row_parts, ceil_div(folded_rows(), block_rows));
    } else if (wrap > 1) {
      cut(job, wrapped_strip_bytes, kLargeBlock);
      meeting.senders = wrap;
      meeting.relayed = ceil_div(groups, strips.value);
    } else if (!plan_lone_tiles(job)) {
      row_parts = plan_teams(job);
    }
    members = row_parts * strips.value;
    team_rows = rows_at_once(row_parts);
    step = team_rows * row_stride;
    rounds = folded_rows() / team_rows;
    extra = folded_rows() % team_rows;
    missing_rows = folded_rows() * fold * wrap - rows;
    short_part = (folded_rows() - 1) % team_rows / block_rows;
    set_pieces(rounds + (extra > 0), most_depth);
    parts = lone_channels ? 1 : row_parts;
    whole_lines = is_line_aligned(job);
  }

 private:
  static constexpr int kLinePieces = kLineBytes / kPieceBytes;
  static constexpr int kFewestWrappedChannels = 96;
  static constexpr int kLeastDepth = 4;           // a tile is not spread thinner than this
  static constexpr int kLeastRaggedColumns = 15;  // so that few of them are outer ones

  int64_t rows;
  int most_depth;
  int period;  // rows that lie so far apart start at the same phase of a piece

  int64_t folded_rows() const { return ceil_div(rows, fold * wrap); }

  // Of so many blocks. If a thread has more than one row, they must lie whole periods apart.
  int64_t rows_at_once(int64_t row_parts) const {
    const int64_t all = row_parts * block_rows;
    return all >= folded_rows() ? all : all - all % period;
  }

  int64_t pieces_in_one_block() const { return ceil_div(folded_rows(), rows_at_once(1)); }

  bool is_line_aligned(const Job& job) const {
    const int line = kLinePieces * job.vector;
    return width.value == wrapped_channels ||
           (width.value % line == 0 && wrapped_channels % line == 0);
  }

  // How many rows fill whole runs of so many elements.
  int rows_to_fill(int elements) const { return elements / std::gcd(channels.value, elements); }

  // Returns the bytes of a strip, if rows are wrapped. There is then about a strip for each SM.
  int choose_wrap(const Job& job) {
    const int line = kLinePieces * job.vector, blocks = job.gpu.sm_count;
    const bool one_set_of_channels = job.shape.sets() == 1 && group_channels.value == 1;
    if (!one_set_of_channels || job.small() || blocks <= 2 * kLargestCluster) return 0;
    if (channels.value < kFewestWrappedChannels || rows_to_fill(line) == 1) return 0;
    // Rows of whole pieces gain less, and only from whole lines. Others gain from any run.
    const bool whole_pieces = rows_to_fill(job.vector) == 1;
    if (whole_pieces && (!job.sums || 2 * rows < channels.value)) return 0;
    const int least_run = whole_pieces ? line : job.vector;
    for (int run = line; run >= least_run; run /= 2) {
      const int64_t unit = int64_t{channels.value} * rows_to_fill(run);
      if (unit > blocks * kWidestStrip) continue;
      float best_use = 0;
      int best_strip = 0;
      // Each channel of a strip costs a letter, so a wider one must be clearly better.
      for (int strip = 2 * line; strip <= kWidestStrip; strip += line) {
        const int64_t units = blocks * strip / unit;
        const float use = float(units * unit) / (blocks * strip);
        if (use <= best_use * 1.05f) continue;
        best_use = use, best_strip = strip;
        wrapped_channels = units * unit;
      }
      wrap = wrapped_channels / channels.value;
      return best_strip / job.vector * kPieceBytes;
    }
    return 0;
  }

  // Strips that share pieces write parts of sectors, which is slow unless they meet in L2.
  bool cuts_pieces() const { return ragged && spans.value > 1; }

  // Takes the widest strips of which a small block holds every row, if they fill the card.
  bool plan_lone_tiles(const Job& job) {
    for (int lines = job.small() ? 1 : 4; lines >= 1; lines /= 2) {
      cut(job, lines * kLineBytes, kSmallBlock);
      const int64_t pieces = pieces_in_one_block();
      if (cuts_pieces() && lines * job.inputs < 4 && !job.small()) break;
      if (threads > kSmallBlock || strips.value > 1 || pieces > most_depth) continue;
      if (lines > 1 ? teams >= job.resident_blocks()
                    : teams >= job.gpu.sm_count || pieces <= kLeastDepth) {
        return true;
      }
    }
    return false;
  }

  // Large blocks that stay. Chooses the strips and how many teams work at once, and returns among
  // how many blocks a team shares its rows. Strips under a line would waste half of memory's rate.
  int64_t plan_teams(const Job& job) {
    stays = true;
    float least_time = INFINITY;
    int best_lines = 1;
    int64_t best_parts = 1;
    for (int lines = 1; lines <= (job.small() ? 1 : 8); lines *= 2) {
      cut(job, lines * kLineBytes, kLargeBlock);
      const int blocks = std::max<int>(job.gpu.sm_count / strips.value, 1);
      const int64_t pieces = ceil_div(folded_rows(), block_rows);
      int row_parts = std::min<int64_t>(blocks, ceil_div(pieces, kLeastDepth));
      for (; row_parts >= 1; row_parts = blocks / (blocks / row_parts + 1)) {
        const int at_once = std::min<int64_t>(blocks / row_parts, teams);
        const float share = float(block_rows) / rows_at_once(row_parts);
        const float time = estimate(job, pieces * share, row_parts, at_once);
        if (time < least_time) least_time = time, best_lines = lines, best_parts = row_parts;
        if (at_once == teams) break;
      }
      if (spans.value == 1) break;
    }
    cut(job, best_lines * kLineBytes, kLargeBlock);
    return best_parts;
  }

  // In µs, fitted to an H100. Each round of teams pays for a merge. What a block cannot hold is
  // read again, at first from L2.
  float estimate(const Job& job, float pieces, int row_parts, int at_once) const {
    constexpr float kBytesPerMicrosecond = 23e3;  // an SM's share
    const float beyond = std::max(pieces - most_depth, 0.f),
                cached = std::min(beyond, most_depth / 2.f);
    // Many small teams fall out of step, so that one's merge hides behind the others' traffic.
    const bool hidden = beyond == 0 && row_parts <= (is_line_aligned(job) ? 4 : 2);
    const float merge = hidden ? 2.5f : row_parts <= 4 ? 5 : 6;
    const float read_again = 0.3f * cached + 1.15f * (beyond - cached);
    const bool one_line = at_once == 1 && columns.value * kPieceBytes <= kLineBytes;
    const float shared_columns = !cuts_pieces()               ? 1
                                 : at_once < int(spans.value) ? 20
                                                              : 8 / job.inputs;
    const float waste = !is_line_aligned(job)         ? 1 + shared_columns / columns.value
                        : one_line && spans.value > 1 ? 1.04f
                                                      : 1;
    const float moved = waste * pieces * (job.inputs + 1) + read_again * job.inputs;
    return std::ceil(float(teams) / at_once) *
           (merge + moved * (block_rows * columns.value * kPieceBytes) / kBytesPerMicrosecond);
  }

  // Shapes a block for strips of about so many bytes.
  void cut(const Job& job, int strip_bytes, int most_threads) {
    choose_strips(job, strip_bytes / kPieceBytes * job.vector);
    row_stride = int64_t{wrapped_channels} * fold;
    period = job.vector / std::gcd(row_stride, job.vector);
    const int64_t set_start = job.shape.sets() > 1 ? set_stride : 0;
    const int64_t span_start = spans.value > 1 ? span : 0;
    const int worst_phase =
        job.vector - std::gcd(job.vector / period, std::gcd(set_start, span_start));
    ragged = worst_phase > 0 || wrap > 1 || rows % fold != 0;
    columns = ceil_div(worst_phase + width.value * fold, job.vector);
    pitch = columns.value * job.vector;
    teams = job.shape.sets() * spans.value;
    meeting.groups = span / wrap / group_channels.value;
    block_rows =
        std::min<int64_t>(std::max<int>(most_threads / columns.value, period), folded_rows());
    // It is 2 to 4% faster if the rows of each block are whole lines.
    const int line_rows = kLinePieces / std::gcd(columns.value, kLinePieces);
    if (fold > 1 && !ragged && block_rows >= 8 * line_rows) block_rows -= block_rows % line_rows;
    threads = round_up(std::max(block_rows * columns.value, width.value), kWarpSize);
    place_tables(job);
    const int room =
        job.shared_bytes_per_block(most_threads == kLargeBlock ? 1 : job.blocks_per_sm());
    most_depth = (room - table_bytes) / (threads * job.slot_bytes());
  }

  void choose_strips(const Job& job, int wanted) {
    if (wrap > 1) {
      span = wrapped_channels;
      width = wanted;
      strips = ceil_div(span, wanted);
      return;
    }
    const int64_t group = group_channels.value, aligned = std::lcm(group, job.vector);
    const int needed_fold = rows_to_fill(job.vector);
    const bool even = needed_fold == 1 && (aligned <= kWidestStrip || group % job.vector == 0);
    // A ragged row needs a column more.
    const int widest = even ? kWidestStrip : kWidestStrip - job.vector;

    if (needed_fold > 1 && channels.value <= widest &&
        channels.value * needed_fold < kSmallBlock * job.vector) {
      fold = needed_fold;
      if (job.shape.sets() > 1 && rows % fold != 0 && !job.small()) {
        fold *= ceil_div(kLeastRaggedColumns * job.vector, channels.value * fold);
      }
      span = channels.value;
    } else {
      if (!even) wanted -= job.vector;
      const int64_t unit = even && aligned <= kWidestStrip ? aligned : group;
      const int64_t units = ceil_div(channels.value, unit);
      const int64_t most = std::min(ceil_div(wanted, unit), std::max<int64_t>(widest / unit, 1));
      span = unit * ceil_div(units, ceil_div(units, most));
    }
    spans = ceil_div(channels.value, span);
    strips = ceil_div(span, widest);
    width = strips.value > 1 ? round_up(ceil_div(span, strips.value), job.vector) : span;
  }

  void place_tables(const Job& job) {
    const auto place = [&](int bytes) {
      return std::exchange(table_bytes, table_bytes + round_up(bytes, kLineBytes));
    };
    table_bytes = 0;
    place(shared_fields(job.inputs) * (pitch.value + (ragged ? columns.value : 0)) * sizeof(float));
    if (!job.sums) return;
    least_slots = job.vector / 2;
    sum_parts = std::max(std::min<int>(threads / pitch.value, std::sqrt(block_rows / fold)), 1);
    const int shared_groups = wrap > 1 ? 0 : meeting.groups;
    // The sums of the parts, and later the team's totals.
    parts_at = place(std::max<int>(sum_parts.value * pitch.value * sizeof(float2),
                                   shared_groups * job.total_bytes));
    channel_totals_at = place(width.value * job.total_bytes);
    group_totals_at =
        group_channels.value > 1 ? place(meeting.groups * job.total_bytes) : channel_totals_at;
  }
};

}  // namespace paddle_ops
