// The launchers among which launch.cu chooses, and where they find the sequences.
#pragma once

#include "common/cuda/launch.cuh"
#include "delta_rule/formulas.h"
#include "delta_rule/select.h"

namespace paddle_ops {

struct Span {
  int first, end;
};

// Chunks are numbered by slot. Packed sequence n starts at slot (its first token) / 64 + n, which
// needs no prefix sum, and leaves some slots empty.
struct Sequences {
  int count, length;  // the length, unless they are packed
  int slots;
  const int* starts;   // of packed ones, [count + 1]: they never fall, and stay within the tokens
  const Span* chunks;  // of packed ones, for each slot

  __device__ __forceinline__ Span span(int n) const {
    return starts ? Span{starts[n], starts[n + 1]} : Span{n * length, (n + 1) * length};
  }

  __device__ __forceinline__ int first_slot(int n) const {
    return starts ? starts[n] / kChunkTokens + n : n * ceil_div(length, kChunkTokens);
  }

  __device__ __forceinline__ static Span chunk_of(Span sequence, int index) {
    const int first = sequence.first + index * kChunkTokens;
    return {first, min(first + kChunkTokens, sequence.end)};
  }

  // It ends no later than it starts if the slot is empty.
  __device__ __forceinline__ Span chunk(int slot) const {
    if (starts) return chunks[slot];
    const int each = ceil_div(length, kChunkTokens);
    return chunk_of(span(slot / each), slot % each);
  }
};

void forward_general(const DeltaRuleForward& args, const Sequences& sequences, const Gpu& gpu);
void backward_general(const DeltaRuleBackward& args, const Sequences& sequences, const Gpu& gpu);
void forward_chunks(const DeltaRuleForward& args, const Sequences& sequences, const Gpu& gpu);
void backward_chunks(const DeltaRuleBackward& args, const Sequences& sequences, const Gpu& gpu);

}  // namespace paddle_ops
