// Engram's arguments and launchers. docs/operators/engram.md has the formulas.
#pragma once

#include <algorithm>

#include "common/gpu.h"
#include "common/padding.h"

namespace paddle_ops {

// A [B·T, G, d] tensor whose last stride is 1. The branch stride of v is 0.
struct Rows {
  Buffer first;
  int64_t token_stride = 0;
  int64_t branch_stride = 0;
  const void* end = nullptr;  // just past the element at the highest address

  PADDLE_OPS_INLINE Buffer at(int64_t token, int64_t branch) const {
    return first + (token * token_stride + branch * branch_stride);
  }
};

// What forward and backward share. A token is numbered b·T + t. Buffers are contiguous.
struct GateConv {
  int64_t batch = 0, length = 0, branches = 1, width = 0;
  int64_t taps = 0;  // 0 without a convolution
  int64_t dilation = 1;
  double epsilon = 0, conv_epsilon = 0;
  bool signed_sqrt = false;

  Rows h, k, v;
  Buffer w_h, w_k, w_v;  // [G, d]; w_k is w_h if the caller gave none
  Buffer conv_w;         // [W, G, d]
  Buffer seq_idx;        // [B, T]
  Buffer initial_state;  // [B, initial_rows, G, d]
  int64_t initial_rows = 0;
  Buffer alpha, rrms_h, rrms_k, rrms_v;  // [B, T, G]; all four, or in forward none

  PADDLE_OPS_INLINE int64_t tokens() const { return batch * length; }
  PADDLE_OPS_INLINE int64_t channels() const { return branches * width; }
  // S: how many tokens back the oldest tap is.
  PADDLE_OPS_INLINE int64_t reach() const { return taps > 0 ? (taps - 1) * dilation : 0; }
  // How many tokens at the start of each batch row can see the initial state.
  int64_t tokens_near_state() const { return initial_state ? std::min(reach(), length) : 0; }

  PADDLE_OPS_INLINE bool is_padding(int64_t token) const {
    return seq_idx && seq_idx.index_at(token) < 0;
  }

  // Whether token t of batch row b sees the one at `source`, which is negative in the state.
  PADDLE_OPS_INLINE bool sees(int64_t b, int64_t t, int64_t source) const {
    if (source < -initial_rows) return false;
    if (!seq_idx) return true;
    const int64_t id = seq_idx.index_at(b * length + t);
    return id >= 0 && id == seq_idx.index_at(b * length + (source < 0 ? 0 : source));
  }

  // Whether the token at `source` is in the final state of a row whose unpadded length is `end`.
  PADDLE_OPS_INLINE bool remembers(int64_t b, int64_t end, int64_t source) const {
    return end == 0 ? source >= -initial_rows : sees(b, end - 1, source);
  }

  // The initial state's row for a negative `source`.
  PADDLE_OPS_INLINE Buffer state_at(int64_t b, int64_t source, int64_t branch) const {
    return initial_state + (((b + 1) * initial_rows + source) * branches + branch) * width;
  }

  // The taps that meet the token `lag` dilations back.
  PADDLE_OPS_INLINE int64_t tap_offset(int64_t lag, int64_t branch) const {
    return ((taps - 1 - lag) * branches + branch) * width;
  }
};

struct GateConvForward : GateConv {
  Buffer y, vhat;
  Buffer final_state;  // [B, final_rows, G, d]
  int64_t final_rows = 0;

  // For a caller who wants none of them: `scratch` holds 4·B·T·G numbers.
  void keep_statistics_in(Buffer scratch) {
    const int64_t rows = tokens() * branches;
    alpha = scratch, rrms_h = alpha + rows, rrms_k = rrms_h + rows, rrms_v = rrms_k + rows;
  }
};

// Any gradient may be absent.
struct GateConvBackward : GateConv {
  Rows dy;
  Buffer dh, dk, dv;
  Buffer dw_h, dw_k, dw_v, dconv_w;
  bool tied_weights = false;  // w_k is w_h, so dw_h takes both gradients
};

// One token a batch row. The launcher makes k and v.
struct Decode : GateConvForward {
  int64_t memory_width = 0;
  Rows e;                   // [B, d_mem]
  Rows k_matrix, v_matrix;  // [d_mem, G, d] and [d_mem, d]
};

struct NgramHash {
  int64_t batch = 0, length = 0;
  int64_t orders = 0, heads = 0;  // N − 1 and K
  int64_t pad_id = 0;
  Buffer token_ids, seq_idx;  // [B, T]
  Buffer history;             // [B, N − 1]
  const int64_t* multipliers = nullptr;
  const int64_t* table_sizes = nullptr;
  int64_t* rows = nullptr;  // [B, T, N − 1, K]

  // The layer's. The history holds ids that have been through the map.
  Buffer token_map;  // [vocabulary]
  int64_t vocabulary = 0;
  bool stops_at_pad = false;        // tokens before an earlier pad_id read as that too
  int64_t* next_history = nullptr;  // [B, N − 1]
};

// out[i] = table[rows[i]], or zero. A step is the stride along a row: tables are never copied.
struct Lookup {
  int64_t count, table_rows, width;
  Buffer rows, table;
  int64_t table_stride, table_step;
  bool table_is_on_host;
  const float* scales;  // of an fp8 table: one for each kLookupBlock columns of a row
  int64_t scales_stride, scales_step;
  Buffer out;
  Buffer known_rows;  // if given, out holds these rows already, and only others are read
};

constexpr int kLookupBlock = 128;

// Between a batch's rows and their slots of a pool. A slot outside it reads as zero.
struct MoveSlots {
  int64_t count, slot_count, bytes;
  Buffer slots;
  char *rows, *pool;
  bool writes_pool;
};

void run_cpu(const Lookup& step);
void run_cpu(const MoveSlots& step);
void run_gpu(const MoveSlots& step, const Gpu& gpu);
void run_gpu(const Lookup& step, const Gpu& gpu);

// All of these need B, G and d of at least 1, and the backward ones T too.
void gate_conv_forward_cpu(const GateConvForward& args);
void gate_conv_forward_gpu(const GateConvForward& args, const Gpu& gpu);
void gate_conv_backward_cpu(const GateConvBackward& args);
void gate_conv_backward_gpu(const GateConvBackward& args, const Gpu& gpu);
void decode_cpu(const Decode& args);
void decode_gpu(const Decode& args, const Gpu& gpu);

void ngram_hash_cpu(const NgramHash& args);
void ngram_hash_gpu(const NgramHash& args, const Gpu& gpu);

}  // namespace paddle_ops
