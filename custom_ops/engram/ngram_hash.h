// The hash of one token's n-grams, for the CPU and GPU kernels.
#pragma once

#include "engram/args.h"

namespace paddle_ops {

// A real token outside the vocabulary cannot be refused on the GPU, so it reads as padding does.
PADDLE_OPS_INLINE int64_t canonical_id(const NgramHash& args, int64_t token) {
  const int64_t id = args.token_ids.index_at(token);
  if (!args.token_map) return id;
  return id >= 0 && id < args.vocabulary ? args.token_map.index_at(id) : args.pad_id;
}

// For a negative `source`.
PADDLE_OPS_INLINE int64_t token_in_history(const NgramHash& args, int64_t b, int64_t source) {
  return args.history ? args.history.index_at((b + 1) * args.orders + source) : args.pad_id;
}

// The token `back` places before token t of batch row b.
PADDLE_OPS_INLINE int64_t earlier_token(const NgramHash& args, int64_t b, int64_t t, int64_t back) {
  const int64_t first = b * args.length, source = t - back;
  if (args.seq_idx && args.seq_idx.index_at(first + t) !=
                          args.seq_idx.index_at(first + (source < 0 ? 0 : source))) {
    return args.pad_id;
  }
  return source >= 0 ? canonical_id(args, first + source) : token_in_history(args, b, source);
}

// Entry i of the next history of a row whose unpadded length is `end`.
PADDLE_OPS_INLINE int64_t remembered_token(const NgramHash& args, int64_t b, int64_t end,
                                           int64_t i) {
  if (end == 0) return token_in_history(args, b, i - args.orders);
  return earlier_token(args, b, end - 1, args.orders - 1 - i);
}

// Unsigned, so that the product wraps.
PADDLE_OPS_INLINE uint64_t mix_term(const NgramHash& args, int64_t b, int64_t t, int64_t back) {
  int64_t token = earlier_token(args, b, t, back);
  for (int64_t between = 1; args.stops_at_pad && between < back; ++between) {
    if (earlier_token(args, b, t, between) == args.pad_id) token = args.pad_id;
  }
  return static_cast<uint64_t>(token) * args.multipliers[back];
}

// Sizes on the GPU cannot be checked, so one under 1 counts as 1.
PADDLE_OPS_INLINE int64_t table_size(const NgramHash& args, int64_t table) {
  return args.table_sizes[table] < 1 ? 1 : args.table_sizes[table];
}

PADDLE_OPS_INLINE int64_t row_in_table(uint64_t mix, int64_t size) {
  const int64_t remainder = static_cast<int64_t>(mix) % size;
  return remainder < 0 ? remainder + size : remainder;
}

}  // namespace paddle_ops
