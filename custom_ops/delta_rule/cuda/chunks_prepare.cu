// Makes each chunk's factors, T and P (chunks.cuh). A warpgroup takes a key head of a chunk, and
// then each of its value heads. Each warp inverts one 16 × 16 block of the diagonal in float32, and
// gets the rest of its 16 rows from those by tf32 products.

#ifdef PADDLE_OPS_WITH_SM90A

#include "delta_rule/cuda/chunks.cuh"

namespace paddle_ops {
namespace {

constexpr int kBlock = 16, kBlocks = kChunkTokens / kBlock;
using Triangle = float[kChunkTokens][kChunkTokens + 4];  // padded against bank conflicts

struct Shared {
  union {
    struct {
      Panel q[kHalves], k[kHalves];
    } inputs;
    struct {
      PreparedChunk prepared;
      Triangle triangle;
    } work;
  };
  TokenFloats inverse_norms[2], gates[2];  // of q and k; g and β
  Barrier loaded;
};

#if PADDLE_OPS_HOPPER_CODE

template <typename T>
__device__ __forceinline__ float sum_of_squares(const Panel (&head)[kHalves], int row) {
  Floats<8> sums{};
#pragma unroll 4
  for (int i = 0; i < 16; ++i) {
    const Floats<8> values =
        widen(load<8>(reinterpret_cast<const T*>(head[i / 8] + vector_offset(row, i % 8))));
    sums += values * values;
  }
  return sum(sums);
}

// A thread's g or β.
__device__ __forceinline__ float read_gate(Buffer from, Span chunk, int head, int heads) {
  const int token = chunk.end - kChunkTokens + threadIdx.x % kChunkTokens;
  return token < chunk.first ? 0.f : load_element(from, int64_t{token} * heads + head);
}

// By one warp, with two neighbouring tokens for each lane.
__device__ __forceinline__ void make_factors(Shared& shared, float scale) {
  // exp() is zero from here on anyway, and the differences of γ stay finite and exact enough.
  constexpr float kLowestGate = -104;
  const auto own = [](const TokenFloats& from) { return widen(load<2>(from + 2 * threadIdx.x)); };
  const auto set = [](TokenFloats& to, Floats<2> values) {
    store(to + 2 * threadIdx.x, narrow<float>(values));
  };
  const Floats<2> g = own(shared.gates[0]), beta = own(shared.gates[1]);
  const Floats<2> q_norm = own(shared.inverse_norms[0]), k_norm = own(shared.inverse_norms[1]);
  const float first = max_or_nan(g[0], kLowestGate), second = max_or_nan(g[1], kLowestGate);
  const float end = warp_prefix_sum(first + second), before = __shfl_up_sync(kAllLanes, end, 1);
  const float last = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  const Floats<2> gamma{(threadIdx.x ? before : 0) + first, end};
  const Floats<2> kept{fast_exp(gamma[0]), fast_exp(gamma[1])};
  ChunkFactors& to = shared.work.prepared.factors;
  set(to.beta, beta), set(to.gamma, gamma), set(to.q_norm, q_norm), set(to.k_norm, k_norm);
  set(to.query, kept * q_norm * scale);
  set(to.read, kept * k_norm * beta);
  set(to.write, Floats<2>{fast_exp(last - gamma[0]), fast_exp(last - gamma[1])} * k_norm);
}

// Replaces the warp's block of the diagonal by the inverse of 1 + that. A lane solves for a column.
__device__ __forceinline__ void invert_diagonal_block(Triangle& a, int warp) {
  const int first = warp * kBlock, column = threadIdx.x % kBlock;
  float x[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    x[i] = i == column;
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const Floats<4> four = widen(load<4>(&a[first + i][first + j]));
#pragma unroll
      for (int e = 0; e < 4 && j + e < i; ++e) x[i] -= four[e] * x[j + e];
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    if (threadIdx.x % kWarpSize < kBlock) a[first + i][first + column] = x[i];
  }
}

// Adds a · b for a 16 × 8 a and an 8 × 8 b, rounded to tf32. a is laid out like sums, and lane l's
// b[e] is at row 2(l mod 4) + e and column l / 4.
__device__ __forceinline__ void mma_tf32(float* sums, const float* a, Floats<2> b) {
  const auto rounded = [](float value) {
    uint32_t bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
  };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rounded(a[0])), "r"(rounded(a[2])), "r"(rounded(a[1])), "r"(rounded(a[3])),
        "r"(rounded(b[0])), "r"(rounded(b[1])));
}

// sums += left · a's block (row, column). Both are 16 × 16, and laid out as sums are.
__device__ __forceinline__ void add_block_product(float* sums, const float* left, const Triangle& a,
                                                  int row, int column) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int down = row * kBlock + i / 2 * 8 + lane % 4 * 2,
              across = column * kBlock + i % 2 * 8 + lane / 4;
    mma_tf32(sums + i % 2 * 4, left + i / 2 * 4, {a[down][across], a[down + 1][across]});
  }
}

// The warp's rows of T, from right to left: T[w, j] = −(Σ_{m > j} T[w, m]·A[m, j])·T[j, j].
__device__ __forceinline__ void solve_rows(PanelSums& t, const Triangle& a, int warp) {
#pragma unroll
  for (int i = 0; i < kPanelSums; ++i)
    t[i] = i / 8 == warp ? a[row_of_sum(i)][column_of_sum(i)] : 0;
#pragma unroll
  for (int j = kBlocks - 2; j >= 0; --j) {
    if (j >= warp) continue;
    float sums[8] = {};
#pragma unroll
    for (int m = j + 1; m < kBlocks; ++m) {
      if (m <= warp) add_block_product(sums, t + 8 * m, a, m, j);
    }
#pragma unroll
    for (float& sum : sums) sum = -sum;
    add_block_product(t + 8 * j, sums, a, j, j);
  }
}

#endif  // PADDLE_OPS_HOPPER_CODE

template <typename T>
__global__ void __launch_bounds__(kWarpgroupSize, 4)
    prepare_kernel(const __grid_constant__ ChunkParams p, const Buffer g, const Buffer beta) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int slot = blockIdx.x / p.key_heads, key_head = blockIdx.x % p.key_heads;
  const int warp = same_in_warp(threadIdx.x / kWarpSize);
  const Span chunk = p.sequences.chunk(slot);
  if (chunk.end <= chunk.first) return;
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    publish_barriers();
    shared.loaded.arrive_expecting(sizeof(shared.inputs));
    p.q.load(shared.inputs.q, chunk, key_head, shared.loaded);
    p.k.load(shared.inputs.k, chunk, key_head, shared.loaded);
  }
  const int which = threadIdx.x / kChunkTokens, token = threadIdx.x % kChunkTokens;
  const auto own_gate = [&](int head) {
    return read_gate(which ? beta : g, chunk, head, p.value_heads);
  };
  shared.gates[which][token] = own_gate(key_head * p.group);
  __syncthreads();
  shared.loaded.wait(0);

  PanelSums qk, kk;
  begin_wgmmas();
  multiply_heads<T>(qk, shared.inputs.q, shared.inputs.k);
  multiply_heads<T>(kk, shared.inputs.k, shared.inputs.k);
  commit_wgmmas();
  const float squares =
      p.normalize ? sum_of_squares<T>(which ? shared.inputs.k : shared.inputs.q, token) : 0;
  shared.inverse_norms[which][token] = inverse_norm(squares, p.normalize);
  wait_for_results<0>(qk, kk);
  __syncthreads();

  PreparedChunk& prepared = shared.work.prepared;
  Triangle& triangle = shared.work.triangle;
  for (int head = key_head * p.group; head < (key_head + 1) * p.group; ++head) {
    if (warp == 0) {
      wait_for_panel_stores();
      __syncwarp();
      make_factors(shared, p.scale);
    }
    __syncthreads();
    const ChunkFactors& factors = prepared.factors;
    PanelWords words = {};
    const Floats<2> gammas = row_pair(factors.gamma), queries = row_pair(factors.q_norm) * p.scale;
    const Floats<2> keys = row_pair(factors.k_norm) * row_pair(factors.beta);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block > warp) continue;
      Floats<2> below[4];
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        const Floats<2> decay = decays(factors, i, gammas[i % 2], 0);
        words[i] = round_pair<T>(pair_of(qk, i) * decay * queries[i % 2]);
        below[i % 4] = pair_of(kk, i) * decay * keys[i % 2];
      }
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        store(&triangle[row_of_sum(2 * i)][column_of_sum(2 * i)], narrow<float>(below[i % 4]));
      }
    }
    store_fragments<false>(shared_address(prepared.attention), words);
    __syncwarp();
    invert_diagonal_block(triangle, warp);
    __syncthreads();

    PanelSums inverse;
    solve_rows(inverse, triangle, warp);
    round_panel<T>(words, inverse);
    store_fragments<false>(shared_address(prepared.inverse), words);
    fence_async_proxy();
    if (head + 1 < (key_head + 1) * p.group) shared.gates[which][token] = own_gate(head + 1);
    __syncthreads();
    if (threadIdx.x == 0) {
      store_bytes(p.prepared + p.index(slot, head), shared_address(&prepared), sizeof(prepared));
    }
  }
  wait_for_panel_stores();
#endif
}

}  // namespace

void prepare_chunks(const ChunkParams& chunks, const DeltaRule& args, const Gpu& gpu) {
  const Launch shape{dim3(int64_t{chunks.sequences.slots} * args.key_heads), kWarpgroupSize,
                     sizeof(Shared)};
  dispatch_half(args.v.dtype, [&](auto tag) {
    launch(prepare_kernel<typename decltype(tag)::type>, gpu, shape, chunks, args.g, args.beta);
  });
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_SM90A
