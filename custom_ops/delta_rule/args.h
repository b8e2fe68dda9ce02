// What the kernels of the gated delta rule are given. Tokens are counted through the whole batch.
#pragma once

#include "common/gpu.h"

namespace paddle_ops {

constexpr int kLongestHead = 256;

// [tokens, heads, width], whose last stride is 1. On the GPU, rows are aligned if the width allows,
// and a token's heads lie within its stride.
struct Heads : Buffer {
  int64_t token_stride = 0, head_stride = 0;

  PADDLE_OPS_INLINE int64_t offset(int64_t token, int head) const {
    return token * token_stride + head * head_stride;
  }
};

// Buffers are contiguous, and states are absent where they are zero or not wanted.
struct DeltaRule {
  int tokens, sequences;
  int key_heads, value_heads, key_dim, value_dim;
  Heads q, k, v;
  Buffer g, beta;
  double scale;
  bool normalize;
  Buffer cu_seqlens;  // if absent, the sequences have one length
  Buffer initial_state;

  PADDLE_OPS_INLINE int group() const { return value_heads / key_heads; }
  PADDLE_OPS_INLINE int64_t state_size() const { return key_dim * value_dim; }
};

struct DeltaRuleForward : DeltaRule {
  Buffer o, final_state;
  bool by_token = false;  // the caller wants no operand rounded
  int64_t state_stride;   // from one slot to the next
  // Each sequence's slot, or one for each of its tokens. If absent, sequence n has slot n.
  Buffer slots;
  bool slot_for_each_token = false;
  int64_t slot_count;

  // Where the state of a head begins, after this token of the sequence. Negative outside the pool.
  PADDLE_OPS_INLINE int64_t state_offset(int sequence, int token, int head) const {
    const int64_t slot = slots ? slots.index_at(slot_for_each_token ? token : sequence) : sequence;
    return slot < 0 || slot >= slot_count ? -1 : slot * state_stride + head * state_size();
  }
};

struct DeltaRuleBackward : DeltaRule {
  Heads dout;
  Buffer dfinal_state;
  Buffer dq, dk, dv, dg, dbeta, dinitial_state;
};

void run_cpu(const DeltaRuleForward& args);
void run_cpu(const DeltaRuleBackward& args);
void run_gpu(const DeltaRuleForward& args, const Gpu& gpu);
void run_gpu(const DeltaRuleBackward& args, const Gpu& gpu);

}  // namespace paddle_ops
