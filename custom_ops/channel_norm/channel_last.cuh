// [samples, spatial, channels]. A thread stays in one 16-byte column of a strip of channels, and
// takes every n-th row. Ragged rows, which do not start and end at multiples of 16 bytes, are
// covered with aligned pieces. A thread's rows all start at the same phase, so it still keeps its
// channels, and the outer columns count only in part.
#pragma once

#include "channel_norm/channel_last_plan.cuh"
#include "channel_norm/slots.cuh"

namespace paddle_ops {

// One thread's part of one tile. What belongs to a channel is worked out by one thread, and
// handed to the others through a table in shared memory.
template <typename T, bool kRagged>
class ChannelLast {
 public:
  using Plan = ChannelLastPlan;
  static constexpr int kVector = kVectorLength<T>, kChannels = kVector;
  static constexpr int kMostThreads = Plan::kLargeBlock;

  int pieces;

  __device__ __forceinline__ ChannelLast(const Plan& plan, uint32_t tile) : plan_(&plan) {
    team_ = tile / plan.members;
    member_ = tile % plan.members;
    set_ = team_ / plan.spans;
    part_ = member_ / plan.strips;
    const uint32_t span_start = team_ % plan.spans * plan.span;
    first_channel_ = span_start + member_ % plan.strips * plan.width.value;
    width_ =
        min(plan.width.value, min(span_start + plan.span, plan.wrapped_channels) - first_channel_);
    const uint32_t row = threadIdx.x / plan.columns;
    column_ = threadIdx.x % plan.columns * kVector - phase(row);
    start_ = row_start(row) + column_;
    pieces = row < block_rows() && column_ < width_ * plan.fold ? rows_of(row) : 0;
    if (!kRagged) return;
    // The last of a set's folded or wrapped rows may be short.
    const auto first_of = [](int64_t count) { return (1u << min(count, int64_t{kVector})) - 1; };
    const int64_t set_end = (set_ + 1) * plan.set_stride;
    if (pieces > 0 && cursor(pieces - 1) >= set_end) --pieces;
    if (pieces == 0) return;
    mask_ = first_of(width_ * plan.fold - column_) & ~first_of(max(-column_, 0));
    last_mask_ = mask_ & first_of(set_end - cursor(pieces - 1));
    last_inside_ = set_end - kVector;
  }

  // A cursor is a piece's offset.
  __device__ __forceinline__ int64_t cursor(int k) const { return start_ + k * plan_->step; }
  __device__ __forceinline__ void advance(int64_t& at) const { at += plan_->step; }
  __device__ __forceinline__ int64_t offset(int64_t at) const { return at; }

  __device__ __forceinline__ bool is_inner(int64_t at) const { return piece(at).mask == kWhole; }

  // Whether all 16 bytes are inside the set.
  __device__ __forceinline__ bool is_readable(int64_t at) const {
    return !kRagged || at <= last_inside_;
  }

  __device__ __forceinline__ MaskedPiece piece(int64_t at) const {
    return {at, !kRagged ? kWhole : is_readable(at) ? mask_ : last_mask_};
  }

  // Of the channel that this thread looks after.
  template <typename Pass>
  __device__ __forceinline__ typename Pass::State prepare(const Pass& pass) const {
    if (threadIdx.x >= width_) return {};
    if (!Pass::kFindsMean || pass.frozen) return pass.prepare(site());
    // The sums are taken about a median. Each block takes other rows, so that an unlucky choice
    // spoils little.
    const uint32_t third = plan_->third_of_rows, row = part_ < third ? part_ : 0;
    const T* x = pass.inputs[0].template as<T>() + set_ * plan_->set_stride + own_channel();
    const auto sample = [&](int i) {
      return load<1>(x + int64_t{row + i * third} * plan_->channels.value);
    };
    const Packed<T, 1> a = sample(0), b = sample(1), c = sample(2);
    typename Pass::State channel = pass.prepare(site());
    channel.mean = median(widen(a)[0], widen(b)[0], widen(c)[0]);
    return channel;
  }

  // Hands every thread the channels of its column, with the weight folded into rstd.
  template <typename Pass>
  __device__ __forceinline__ void share(char* tables, const Channel<float>& channel,
                                        Channel<float> (&own)[kVector]) const {
    constexpr int kFields = Plan::shared_fields(Pass::kInputs);
    const float fields[] = {channel.mean, channel.scale(),
                            channel.bias - channel.mean_rest * channel.scale(), channel.slope,
                            channel.offset};
    float* table = reinterpret_cast<float*>(tables);
    const int pitch = spread(plan_->pitch.value);
    __syncthreads();
#pragma unroll 1
    for (int c = threadIdx.x; threadIdx.x < width_ && c < width_ * plan_->fold; c += width_) {
#pragma unroll
      for (int field = 0; field < kFields; ++field)
        table[field * pitch + spread(c)] = fields[field];
    }
    __syncthreads();
    const auto field = [&](int at) {
      if (at >= kFields) return Floats<kVector>{};
      const float* row = table + at * pitch;
      if (!kRagged) return widen(load<kVector>(row + column_));
      return Floats<kVector>::from([&](int i) { return row[spread(max(column_ + i, 0))]; });
    };
    const Floats<kVector> mean = field(0), scale = field(1), bias = field(2), slope = field(3),
                          offset = field(4);
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      own[i] = {mean[i], scale[i], 0, 1, bias[i], slope[i], offset[i]};
  }

  // Leaves the totals of this block's threads in the group table, and sends them to the team.
  template <typename Pass, typename Total = typename Pass::Total>
  __device__ __forceinline__ Total sum(const Pass& pass, const Slots<T, Pass::kInputs>& slots,
                                       char* tables, const typename Pass::State& channel) const {
    Channel<float> own[kVector];
    share<Pass>(tables, channel, own);
    // What lies past the set was copied as zeros. That adds nothing in backward, nor the mean here.
    if (kRagged && Pass::kFindsMean && last_mask_ != mask_) {
      T* x = slots.x_in(pieces - 1 - (plan_->batches - 1) * plan_->depth);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (!(last_mask_ & 1u << i)) x[i] = T(own[i].mean);
      }
    }
    Floats<2> sums[kVector] = {};
    for (int batch = plan_->batches - 1; batch >= 0; --batch) {
      Floats<2> of_batch[kVector] = {};
      const Refill<ChannelLast> next{*this, batch - 1, CachePolicy(plan_->hints && batch == 1)};
      slots.turn(*this, batch, next, pass.activation_in_sums(),
                 [&](auto activation, int64_t, auto x, auto dy) {
#pragma unroll
                   for (int i = 0; i < kVector; ++i)
                     of_batch[i] += pass.terms(activation, own[i], x[i], dy[i]);
                 });
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[i] += of_batch[i];
    }
    const Floats<2> of_block = add_rows(sums, slots.memory(), tables);

    if (wraps()) {
      if (threadIdx.x >= width_) return {};
      const uint32_t copy = (first_channel_ + threadIdx.x) / plan_->channels;
      plan_->meeting.letter(0, own_channel(), copy)
          .send(pass.total(channel, of_block, rows_of_x()));
      return {};
    }

    auto* of_channel = reinterpret_cast<Total*>(tables + plan_->channel_totals_at);
    auto* of_group = reinterpret_cast<Total*>(tables + plan_->group_totals_at);
    if (threadIdx.x < width_) {
      const Total total = pass.total(channel, of_block, rows_of_x());
      const bool weighs = Pass::kWeighsChannels && !plan_->lone_channels;
      of_channel[threadIdx.x] = weighs ? pass.weigh(site(), part_, channel, total) : total;
    }
    const int group_channels = plan_->group_channels.value;
    const int groups = max(width_ / plan_->group_channels, 1);
    if (group_channels > 1) {
      __syncthreads();
      merge_lists<Total>(
          groups, min(group_channels, width_),
          [&](int group, int c) { return of_channel[group * group_channels + c]; },
          [&](int group, const Total& total) { of_group[group] = total; });
    }
    if (plan_->members.value == 1) return {};
    if (threadIdx.x >= groups && threadIdx.x < plan_->meeting.groups) of_group[threadIdx.x] = {};
    plan_->meeting.send(team_, member_, of_group);
    return {};
  }

  template <typename Pass, typename Total>
  __device__ __forceinline__ void finish(const Pass& pass, char* tables,
                                         typename Pass::State& channel, Total) const {
    auto* of_group = reinterpret_cast<Total*>(tables + plan_->group_totals_at);
    if (wraps()) {
      plan_->meeting.merge(0, member_, of_group, of_group);
      if (threadIdx.x >= width_) return;
      const Letter& letter = plan_->meeting.merged_letter(0, own_channel());
      return pass.finish(site(), channel, letter.receive<Total>());
    }
    if (plan_->members.value > 1) {
      auto* of_team = reinterpret_cast<Total*>(tables + plan_->parts_at);
      __syncthreads();
      plan_->meeting.collect(team_, member_, of_group, of_team);
      of_group = of_team;
    }
    if (threadIdx.x < width_)
      pass.finish(site(), channel, of_group[threadIdx.x / plan_->group_channels]);
  }

 private:
  static constexpr uint32_t kWhole = (1 << kVector) - 1;

  // Of the strip, in the first turn of one of the block's rows.
  __device__ __forceinline__ int64_t row_start(uint32_t block_row) const {
    return set_ * plan_->set_stride + (part_ * plan_->block_rows + block_row) * plan_->row_stride +
           first_channel_;
  }

  __device__ __forceinline__ int phase(uint32_t block_row) const {
    return kRagged ? uint32_t(row_start(block_row)) % kVector : 0;
  }

  __device__ __forceinline__ bool wraps() const { return kRagged && plan_->wrap > 1; }

  __device__ __forceinline__ uint32_t own_channel() const {
    const uint32_t place = first_channel_ + threadIdx.x;
    return wraps() ? place % plan_->channels : place;
  }

  // A place in the table. Ragged columns read it a word at a time, and so need different banks.
  __device__ __forceinline__ static uint32_t spread(uint32_t place) {
    return kRagged ? place + place / kVector : place;
  }

  __device__ __forceinline__ int block_rows() const {
    return kRagged ? min(plan_->block_rows, plan_->team_rows - part_ * plan_->block_rows)
                   : plan_->block_rows;
  }

  // That the block has, before they are folded.
  __device__ __forceinline__ float rows_of_x() const {
    const int rows = block_rows(), extra = plan_->extra - part_ * plan_->block_rows;
    const float whole = (float(plan_->rounds) * rows + max(min(extra, rows), 0)) * plan_->fold;
    if (!kRagged || part_ != plan_->short_part) return whole;
    if (!wraps()) return whole - plan_->missing_rows;
    const uint32_t copy = (first_channel_ + threadIdx.x) / plan_->channels;
    return whole - (copy + plan_->missing_rows >= plan_->wrap);
  }

  __device__ __forceinline__ int rows_of(int block_row) const {
    return plan_->rounds + (part_ * plan_->block_rows + block_row < plan_->extra);
  }

  __device__ __forceinline__ Site site() const {
    const uint32_t channel = own_channel();
    const bool first_copy = channel == first_channel_ + threadIdx.x;
    const uint32_t group = channel / plan_->group_channels;
    return {set_, plan_->lone_channels ? group : channel, set_ * plan_->groups + group,
            part_ == 0 && first_copy && channel % plan_->group_channels == 0};
  }

  // Adds up the sums of the block's rows, and returns those of the channel that this thread looks
  // after. They pass through its first slots, whose pieces wait in registers meanwhile.
  __device__ __forceinline__ Floats<2> add_rows(const Floats<2> (&sums)[kVector], float4* slots,
                                                char* tables) const {
    constexpr int kPairs = kVector / 2;
    float4 pieces[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      float4& slot = slots[pair * blockDim.x + threadIdx.x];
      pieces[pair] = slot;
      slot = {sums[2 * pair][0], sums[2 * pair][1], sums[2 * pair + 1][0], sums[2 * pair + 1][1]};
    }
    __syncthreads();

    const auto add_every = [](const float2* from, int count, int step) {
      Floats<2> total = {};
#pragma unroll 4
      for (int i = 0; i < count; ++i) total += Floats<2>{from[i * step].x, from[i * step].y};
      return total;
    };
    float2* parts = reinterpret_cast<float2*>(tables + plan_->parts_at);
    const int columns = plan_->columns.value, pitch = plan_->pitch.value;
    const int rows = plan_->block_rows, count = plan_->sum_parts.value;
    const int used = width_ * plan_->fold;
    const auto of_thread = [&](int row, uint32_t column, uint32_t element) {
      const float4* slot = slots + element / 2 * blockDim.x + row * columns + column;
      return reinterpret_cast<const float2*>(slot) + element % 2;
    };
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count * pitch; i += blockDim.x) {
      const uint32_t column = i / 2 % plan_->columns;
      const uint32_t element = i / 2 / plan_->columns % kPairs * 2 + i % 2;
      const int part = i / plan_->pitch, place = column * kVector + element;
      Floats<2> total = {};
      if constexpr (kRagged) {
        if (place >= used) continue;
#pragma unroll 4
        for (int row = part; row < rows; row += count) {
          const uint32_t shifted = place + phase(row);
          const float2 own = *of_thread(row, shifted / kVector, shifted % kVector);
          total += Floats<2>{own.x, own.y};
        }
      } else {
        total = add_every(of_thread(part, column, element),
                          (rows - part + count - 1) / plan_->sum_parts, 2 * count * columns);
      }
      parts[part * (kRagged ? used : pitch) + place] = {total[0], total[1]};
    }
    __syncthreads();
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) slots[pair * blockDim.x + threadIdx.x] = pieces[pair];
    if (threadIdx.x >= width_) return {};
    return add_every(parts + threadIdx.x, count * plan_->fold,
                     kRagged || plan_->fold > 1 ? width_ : pitch);
  }

  const Plan* plan_;
  uint32_t team_, member_, set_, part_, first_channel_;
  int width_;
  int column_;  // where the thread's pieces start in a row of the tile, which may be before it
  int64_t start_;
  // If ragged: the elements that count in its pieces, and in one that starts past last_inside_.
  uint32_t mask_ = 0, last_mask_ = 0;
  int64_t last_inside_ = 0;
};

}  // namespace paddle_ops
