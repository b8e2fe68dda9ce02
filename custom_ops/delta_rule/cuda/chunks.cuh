// The rule on Hopper's tensor cores, for heads of 128 columns, as in Qwen3-Next and Qwen3.5.
//
// Take a chunk of 64 tokens as matrices with a row for each. With γ the running sum of g in the
// chunk, D[i, j] = exp(γi − γj) for i ≥ j, and S the state before it:
//
//   T = (1 + β·(D ∘ K·Kᵀ) below the diagonal)⁻¹      P = D ∘ Q·Kᵀ
//   U = T·β·(V − exp(γ)·K·S)                         O = exp(γ)·Q·S + P·U
//   S ← exp(γ_last)·S + Kᵀ·exp(γ_last − γ)·U
//
// No exponent is ever positive. T and P do not depend on S, so chunks_prepare.cu makes them for all
// chunks at once, and chunks_walk.cu is left with a few products for each. Backward walks both
// ways, keeps each chunk's S and its gradient, and leaves the rest to chunks_gradients.cu.
//
// q and k stay as they are in memory: their inverse norms go into each token's factors. A short
// chunk has its tokens at the end, after zeros, which change nothing.
#pragma once

#include "common/cuda/reduce.cuh"
#include "common/cuda/sm90/fragments.cuh"
#include "common/cuda/sm90/tma.cuh"
#include "delta_rule/cuda/kernels.cuh"

namespace paddle_ops {

constexpr int kHalves = kChunkHeadWidth / kPanelSide;  // panels across a head
constexpr int kPanelSteps = kPanelSide / kWgmmaDepth;
static_assert(kChunkTokens == kPanelSide && kHalves == 2);

using Panel = char[kPanelBytes];
using TokenFloats = float[kChunkTokens];

struct ChunkFactors {
  TokenFloats beta, gamma;
  TokenFloats q_norm, k_norm;  // inverse
  TokenFloats query;           // exp(γ) · q_norm · scale
  TokenFloats read;            // exp(γ) · k_norm · β
  TokenFloats write;           // exp(γ_last − γ) · k_norm
  TokenFloats unused;          // so that panels after it are aligned
};
static_assert(sizeof(ChunkFactors) % kPanelAlignment == 0);

// In scratch there is one of each of these for each slot and value head, as it lies in shared
// memory.
struct PreparedChunk {
  ChunkFactors factors;
  Panel inverse, attention;  // T and P
};

struct WalkedChunk {
  Panel state[kHalves][kHalves];  // Sᵀ before the chunk, or the gradient of Sᵀ after it
  Panel rows[kHalves];            // U, or W = Tᵀ·dU
};

// The heads of all tokens as one matrix, for TMA.
struct HeadsMap {
  CUtensorMap map;
  int head_stride;

  static HeadsMap to_load(const Heads& from, int tokens, int heads) {
    const int64_t columns = (heads - 1) * from.head_stride + kChunkHeadWidth;
    return {map_rows_to_load({from, from.token_stride}, tokens, columns), int(from.head_stride)};
  }

  static HeadsMap to_store(Buffer to, int tokens, int heads) {
    const int columns = heads * kChunkHeadWidth;
    return {map_rows_to_store({to, columns}, tokens, columns), kChunkHeadWidth};
  }

#if PADDLE_OPS_HOPPER_CODE
  __device__ __forceinline__ PanelAt at(Span chunk, int head, int half) const {
    return rows_after_zeros(head * head_stride + half * kPanelSide, chunk.first, chunk.end);
  }

  __device__ __forceinline__ void load(Panel (&to)[kHalves], Span chunk, int head,
                                       Barrier& barrier) const {
    for (int half = 0; half < kHalves; ++half) {
      load_panel(shared_address(to[half]), map, at(chunk, head, half), barrier);
    }
  }

  // The panel must have been stored with a rotation of padding_of(chunk).
  __device__ __forceinline__ void store(const Panel& from, Span chunk, int head, int half) const {
    const int column = head * head_stride + half * kPanelSide;
    store_panel(map, rows_to_store(column, chunk.first, chunk.end), shared_address(from));
  }
#endif
};

// What all three kernels are given.
struct ChunkParams {
  HeadsMap q, k;
  Sequences sequences;
  int key_heads, value_heads, group;
  float scale;
  bool normalize;
  PreparedChunk* prepared;

  ChunkParams(const DeltaRule& args, const Sequences& sequences, const Gpu& gpu)
      : q(HeadsMap::to_load(args.q, args.tokens, args.key_heads)),
        k(HeadsMap::to_load(args.k, args.tokens, args.key_heads)),
        sequences(sequences),
        key_heads(args.key_heads),
        value_heads(args.value_heads),
        group(args.group()),
        scale(args.scale),
        normalize(args.normalize),
        prepared(scratch<PreparedChunk>(gpu)) {}

  template <typename Chunk>
  Chunk* scratch(const Gpu& gpu) const {
    return gpu.scratch<Chunk>(int64_t{sequences.slots} * value_heads);
  }

  __device__ __forceinline__ int64_t index(int slot, int head) const {
    return int64_t{slot} * value_heads + head;
  }
};

void prepare_chunks(const ChunkParams& chunks, const DeltaRule& args, const Gpu& gpu);
void chunk_gradients(const ChunkParams& chunks, const DeltaRuleBackward& args,
                     const WalkedChunk* forth, const WalkedChunk* back, const Gpu& gpu);

#if PADDLE_OPS_HOPPER_CODE

__device__ __forceinline__ int padding_of(Span chunk) {
  return kChunkTokens - (chunk.end - chunk.first);
}

// The factors of the two columns that word i of this thread has.
__device__ __forceinline__ Floats<2> column_pair(const TokenFloats& factors, int i) {
  return widen(load<2>(factors + column_of_sum(2 * i)));
}

// Those of this thread's two rows.
__device__ __forceinline__ Floats<2> row_pair(const TokenFloats& factors) {
  return {factors[row_of_sum(0)], factors[row_of_sum(2)]};
}

// Starts sums (+)= a · bᵀ for one panel of each. A transposed panel is summed over its rows.
template <typename T, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void multiply(PanelSums& sums, const Panel& a, const Panel& b,
                                         bool add) {
  const uint32_t left = describe_address(shared_address(a)),
                 right = describe_address(shared_address(b));
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    wgmma<T, kTransposeA, kTransposeB>(sums, describe_panels<kTransposeA>(left, step),
                                       describe_panels<kTransposeB>(right, step), add || step > 0);
  }
}

template <typename T, bool kTransposeB>
__device__ __forceinline__ void multiply(PanelSums& sums, const PanelWords& a, const Panel& b,
                                         bool add) {
  const uint32_t right = describe_address(shared_address(b));
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    wgmma<T, kTransposeB>(sums, &a[4 * step], describe_panels<kTransposeB>(right, step),
                          add || step > 0);
  }
}

// Starts sums = a · bᵀ over a whole head.
template <typename T>
__device__ __forceinline__ void multiply_heads(PanelSums& sums, const Panel (&a)[kHalves],
                                               const Panel (&b)[kHalves]) {
  multiply<T, false, false>(sums, a[0], b[0], false);
  multiply<T, false, false>(sums, a[1], b[1], true);
}

template <typename T>
__device__ __forceinline__ void multiply_heads(PanelSums& sums, const PanelWords (&a)[kHalves],
                                               const Panel (&b)[kHalves]) {
  multiply<T, false>(sums, a[0], b[0], false);
  multiply<T, false>(sums, a[1], b[1], true);
}

// D · k_norm of the column, for this thread's word i, where the row is at least `gap` past that.
__device__ __forceinline__ Floats<2> decays(const ChunkFactors& factors, int i, float row_gamma,
                                            int gap) {
  const int past = row_of_sum(2 * i) - column_of_sum(2 * i) - gap;
  const Floats<2> gamma = column_pair(factors.gamma, i), norm = column_pair(factors.k_norm, i);
  return Floats<2>::from(
      [&](int e) { return fast_exp(past >= e ? row_gamma - gamma[e] : -INFINITY) * norm[e]; });
}

__device__ __forceinline__ Floats<2> pair_of(const PanelSums& sums, int i) {
  return {sums[2 * i], sums[2 * i + 1]};
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
