// [samples, spatial, channels]. A thread stays in one 16-byte column of a strip of channels, and
// takes every n-th row. Where rows are ragged, elements move singly, and a column is every n-th
// channel so that a warp still moves adjacent ones.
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
    column_ = position(threadIdx.x % plan.columns, 0);
    const uint32_t row = threadIdx.x / plan.columns;
    start_ = set_ * plan.set_stride + (part_ * plan.block_rows + row) * plan.row_stride +
             first_channel_ + column_;
    pieces = row < plan.block_rows && column_ < width_ * plan.fold ? rows_of(row) : 0;
  }

  // A cursor is a piece's offset.
  __device__ __forceinline__ int64_t cursor(int k) const { return start_ + k * plan_->step; }
  __device__ __forceinline__ void advance(int64_t& at) const { at += plan_->step; }
  __device__ __forceinline__ int64_t offset(int64_t at) const { return at; }
  __device__ __forceinline__ bool is_inner(int64_t) const { return !kRagged; }
  __device__ __forceinline__ bool is_readable(int64_t) const { return true; }
  __device__ __forceinline__ Piece piece(int64_t at) const {
    if constexpr (!kRagged) return {at, 0, kVector};
    const int columns = plan_->columns.value;
    return {at, 0, int((width_ - column_ + columns - 1) / plan_->columns), columns};
  }

  // Of the channel that this thread looks after.
  template <typename Pass>
  __device__ __forceinline__ typename Pass::State prepare(const Pass& pass) const {
    if (threadIdx.x >= width_) return {};
    if (!Pass::kFindsMean || pass.frozen) return pass.prepare(site());
    // The sums are taken about a median. Each block takes other rows, so that an unlucky choice
    // spoils little.
    const uint32_t third = plan_->third_of_rows, row = part_ < third ? part_ : 0;
    const T* x = pass.inputs[0].template as<T>() + set_ * plan_->set_stride + first_channel_;
    const auto sample = [&](int i) {
      return load<1>(x + int64_t{row + i * third} * plan_->channels + threadIdx.x);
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
    const int pitch = plan_->pitch.value;
    __syncthreads();
#pragma unroll 1
    for (int c = threadIdx.x; threadIdx.x < width_ && c < width_ * plan_->fold; c += width_) {
#pragma unroll
      for (int field = 0; field < kFields; ++field) table[field * pitch + c] = fields[field];
    }
    __syncthreads();
    const auto field = [&](int at) {
      if (at >= kFields) return Floats<kVector>{};
      const float* first = table + at * pitch + column_;
      if (kRagged) return Floats<kVector>::from([&](int i) { return first[position(0, i)]; });
      return widen(load<kVector>(first));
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

    auto* of_channel = reinterpret_cast<Total*>(tables + plan_->channel_totals_at);
    auto* of_group = reinterpret_cast<Total*>(tables + plan_->group_totals_at);
    if (threadIdx.x < width_) {
      const int rows = plan_->block_rows, extra = plan_->extra - part_ * rows;
      const float count = (float(plan_->rounds) * rows + max(min(extra, rows), 0)) * plan_->fold;
      const Total total = pass.total(channel, of_block, count);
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
  // Of a column's element, in a row of the tile.
  __device__ __forceinline__ int position(int column, int element) const {
    return kRagged ? column + element * plan_->columns.value : column * kVector + element;
  }

  __device__ __forceinline__ int rows_of(int block_row) const {
    return plan_->rounds + (part_ * plan_->block_rows + block_row < plan_->extra);
  }

  __device__ __forceinline__ Site site() const {
    const uint32_t channel = first_channel_ + threadIdx.x;
    const uint32_t group = channel / plan_->group_channels;
    return {set_, plan_->lone_channels ? group : channel, set_ * plan_->groups + group,
            part_ == 0 && channel % plan_->group_channels == 0};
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
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count * pitch; i += blockDim.x) {
      const uint32_t column = i / 2 % plan_->columns, pair = i / 2 / plan_->columns % kPairs;
      const int part = i / plan_->pitch;
      const float4* first = slots + pair * blockDim.x + part * columns + column;
      const Floats<2> total =
          add_every(reinterpret_cast<const float2*>(first) + i % 2,
                    (rows - part + count - 1) / plan_->sum_parts, 2 * count * columns);
      parts[part * pitch + position(column, 2 * pair + i % 2)] = {total[0], total[1]};
    }
    __syncthreads();
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) slots[pair * blockDim.x + threadIdx.x] = pieces[pair];
    if (threadIdx.x >= width_) return {};
    return add_every(parts + threadIdx.x, count * plan_->fold, plan_->fold > 1 ? width_ : pitch);
  }

  const Plan* plan_;
  uint32_t team_, member_, set_, part_, first_channel_;
  int width_, column_;
  int64_t start_;
};

}  // namespace paddle_ops
