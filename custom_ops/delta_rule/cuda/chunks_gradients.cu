// The tokens' gradients, from each chunk's S, U, dS and W (chunks.cuh). With the norms left out,
// Y = D ∘ dO·Uᵀ, and X = −β·(D ∘ W·Uᵀ) below the diagonal:
//
//   dQ = exp(γ)·dO·Sᵀ + Y·K                              dV = β·W
//   dK as it reads  = −β·exp(γ)·W·Sᵀ + X·K
//   dK as it writes = exp(γ_last − γ)·U·dSᵀ + Yᵀ·Q + Xᵀ·K
//   dγ = q·dq + k·(dk as it reads − dk as it writes), and ⟨dS, S after the chunk⟩ for the last
//
// Terms of dγ cancel in dg. They come from the same rounded X and Y, so their errors do too.
//
// A block stays for many chunks, and takes the value heads of a key in turn. One warpgroup makes Y
// and the other X, and then each takes half of the columns of K. The next inputs arrive meanwhile.

#ifdef PADDLE_OPS_WITH_SM90A

#include "common/cuda/predicated.cuh"
#include "delta_rule/cuda/chunks.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = kHalves * kWarpgroupSize, kWarps = kThreads / kWarpSize;

struct Params {
  ChunkParams chunks;
  HeadsMap v, dout, dq, dk;
  const WalkedChunk *forth, *back;
  Buffer dv, dg, dbeta;
};

// What is still needed once the next inputs are on their way.
struct Keys {
  Panel q[kHalves], k[kHalves];
  ChunkFactors factors;
};

// Sums over each token's row. Some have a part from each warpgroup.
struct Dots {
  TokenFloats q[kHalves], k_reading[kHalves], k_writing[kHalves];
  TokenFloats dbeta[kHalves], w_times_v;
  float states[kWarps];  // ⟨dS, S after the chunk⟩
};

struct Shared {
  Keys keys[2];
  WalkedChunk forth, back;
  Panel v[kHalves], dout[kHalves];
  Panel y_and_x[2];
  Dots dots[2];
  Barrier loaded;
};

#if PADDLE_OPS_HOPPER_CODE

// A value head of a chunk.
struct Task {
  int key, member;  // slot · key_heads + key head, and the value head among that key's
  int slot, key_head, head;
  Span chunk;

  // The block's first task from this key on.
  __device__ __forceinline__ static Task from(const ChunkParams& p, int key) {
    for (; key / p.key_heads < p.sequences.slots; key += gridDim.x) {
      const int slot = key / p.key_heads, key_head = key % p.key_heads;
      const Span chunk = p.sequences.chunk(slot);
      if (chunk.end > chunk.first) return {key, 0, slot, key_head, key_head * p.group, chunk};
    }
    return {-1};
  }

  __device__ __forceinline__ Task next(const ChunkParams& p) const {
    if (member + 1 == p.group) return from(p, key + gridDim.x);
    return {key, member + 1, slot, key_head, head + 1, chunk};
  }

  __device__ __forceinline__ bool exists() const { return same_in_warp(key) >= 0; }

  // Its place in a tensor of [tokens, value heads]. Negative for a row of padding.
  __device__ __forceinline__ int64_t index_of(int row, const ChunkParams& p) const {
    return row < padding_of(chunk) ? -1 : p.index(chunk.end - kChunkTokens + row, head);
  }

  // By one thread.
  __device__ __forceinline__ void load(const Params& p, Shared& shared, Keys& keys) const {
    Barrier& loaded = shared.loaded;
    const int64_t index = p.chunks.index(slot, head);
    loaded.arrive_expecting(sizeof(Keys) + 2 * sizeof(WalkedChunk) + 2 * sizeof(shared.v));
    load_bytes(shared_address(&shared.forth), p.forth + index, sizeof(WalkedChunk), loaded);
    load_bytes(shared_address(&shared.back), p.back + index, sizeof(WalkedChunk), loaded);
    load_bytes(shared_address(&keys.factors), p.chunks.prepared + index, sizeof(ChunkFactors),
               loaded);
    p.chunks.q.load(keys.q, chunk, key_head, loaded);
    p.chunks.k.load(keys.k, chunk, key_head, loaded);
    p.v.load(shared.v, chunk, head, loaded);
    p.dout.load(shared.dout, chunk, head, loaded);
  }
};

// A thread has sums in two rows, so Floats<2> below is mostly a value for each.
template <typename F>
__device__ __forceinline__ Floats<2> of_own_rows(F value) {
  return Floats<2>::from([&](int h) { return value(row_of_sum(2 * h)); });
}

__device__ __forceinline__ void scale_rows(PanelSums& sums, const Floats<2>& factors) {
#pragma unroll
  for (int i = 0; i < kPanelSums; ++i) sums[i] *= factors[i / 2 % 2];
}

template <typename T>
__device__ __forceinline__ Floats<2> row_dots(const PanelSums& sums, const PanelWords& words) {
  Floats<2> dots{};
#pragma unroll
  for (int i = 0; i < kPanelSums; ++i)
    dots[i / 2 % 2] += sums[i] * widen_pair<T>(words[i / 2])[i % 2];
  return dots;
}

__device__ __forceinline__ void store_row_sums(TokenFloats& to, const Floats<2>& own) {
  const Floats<2> sums = warp_sum(own, 4);
  if (threadIdx.x % 4 == 0) to[row_of_sum(0)] = sums[0], to[row_of_sum(2)] = sums[1];
}

template <typename T>
__device__ __forceinline__ Floats<8> vector_at(const char* address) {
  return widen(load<8>(reinterpret_cast<const T*>(address)));
}

template <typename T>
struct Worker {
  const Params& p;
  Shared& shared;
  const int half;                // the warpgroup
  PanelSums dq_total, dk_total;  // over the key's value heads
  Floats<2> q_dots, k_dots;

  __device__ __forceinline__ void run(const Task& task, const Task& next, int parity) {
    Keys& keys = shared.keys[parity];
    Dots& dots = shared.dots[parity];
    const ChunkFactors& factors = keys.factors;
    Floats<2> dbeta = make_y_or_x(task, keys, dots);

    PanelSums dq, reading, writing;
    begin_wgmmas();
#pragma unroll
    for (int v = 0; v < kHalves; ++v) {
      multiply<T, false, true>(dq, shared.dout[v], shared.forth.state[v][half], v > 0);
      multiply<T, false, true>(reading, shared.back.rows[v], shared.forth.state[v][half], v > 0);
      multiply<T, false, true>(writing, shared.forth.rows[v], shared.back.state[v][half], v > 0);
    }
    commit_wgmmas();
    float states = dot_states() * fast_exp(factors.gamma[kChunkTokens - 1]);
    wait_for_results<0>(dq, reading, writing);
    wait_for_panel_stores();
    __syncthreads();
    if (next.exists() && threadIdx.x == 0) next.load(p, shared, shared.keys[parity ^ 1]);

    PanelWords words;
    load_fragments<false>(words, keys.k[half]);
    dbeta -= row_dots<T>(reading, words) *
             of_own_rows([&](int i) { return fast_exp(factors.gamma[i]) * factors.k_norm[i]; });
    scale_rows(dq, row_pair(factors.query));
    scale_rows(reading, row_pair(factors.read) * -1.f);
    scale_rows(writing, row_pair(factors.write));
    states = warp_sum(states + sum(row_dots<T>(writing, words)));

    const Panel &y = shared.y_and_x[0], &x = shared.y_and_x[1];
    fence_registers(dq), fence_registers(reading), fence_registers(writing);
    begin_wgmmas();
    multiply<T, false, true>(dq, y, keys.k[half], true);
    multiply<T, false, true>(reading, x, keys.k[half], true);
    multiply<T, true, true>(writing, y, keys.q[half], true);
    multiply<T, true, true>(writing, x, keys.k[half], true);
    commit_wgmmas();
    store_row_sums(dots.dbeta[half], dbeta);
    if (threadIdx.x % kWarpSize == 0) dots.states[threadIdx.x / kWarpSize] = states;
    wait_for_results<0>(dq, reading, writing);

    store_row_sums(dots.k_reading[half], row_dots<T>(reading, words));
    store_row_sums(dots.k_writing[half], row_dots<T>(writing, words));
    load_fragments<false>(words, keys.q[half]);
    store_row_sums(dots.q[half], row_dots<T>(dq, words));
#pragma unroll
    for (int i = 0; i < kPanelSums; ++i)
      dq_total[i] += dq[i], dk_total[i] += reading[i] + writing[i];
    __syncthreads();

    q_dots += of_own_rows([&](int i) { return both(dots.q, i); });
    k_dots += of_own_rows([&](int i) { return both(dots.k_reading, i) + both(dots.k_writing, i); });
    if (same_in_warp(task.member) + 1 == p.chunks.group) store_keys(task, keys);
    if (threadIdx.x / kWarpSize == kWarps - 1) store_gates(task, dots);
  }

  // Also stores dv. Returns this thread's terms of dβ.
  __device__ __forceinline__ Floats<2> make_y_or_x(const Task& task, const Keys& keys,
                                                   Dots& dots) const {
    const ChunkFactors& factors = keys.factors;
    PanelSums sums, kk;
    begin_wgmmas();
    multiply_heads<T>(sums, half ? shared.back.rows : shared.dout, shared.forth.rows);
    multiply_heads<T>(kk, keys.k, keys.k);
    commit_wgmmas();
    store_values(task, factors, dots);
    wait_for_results<0>(sums, kk);

    const Floats<2> row_factors = of_own_rows([&](int i) {
      return half ? -factors.beta[i] * factors.k_norm[i] : factors.q_norm[i] * p.chunks.scale;
    });
    const Floats<2> gammas = row_pair(factors.gamma);
    Floats<2> terms{};
    PanelWords words;
#pragma unroll
    for (int i = 0; i < kPanelWords; ++i) {
      const Floats<2> decayed = pair_of(sums, i) * decays(factors, i, gammas[i % 2], half);
      terms[i % 2] += sum(decayed * pair_of(kk, i));
      words[i] = round_pair<T>(decayed * row_factors[i % 2]);
    }
    store_fragments<false>(shared_address(shared.y_and_x[half]), words);
    fence_async_proxy();
    return half ? terms * row_pair(factors.k_norm) * -1.f : Floats<2>{};
  }

  // Sixteen lanes take a row.
  __device__ __forceinline__ void store_values(const Task& task, const ChunkFactors& factors,
                                               Dots& dots) const {
    const int vector = threadIdx.x % 16;
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += kThreads / 16) {
      const int row = first + threadIdx.x / 16, offset = vector_offset(row, vector % 8);
      const Floats<8> w = vector_at<T>(shared.back.rows[vector / 8] + offset);
      const float dot = warp_sum(sum(w * vector_at<T>(shared.v[vector / 8] + offset)), 16);
      if (vector == 0) dots.w_times_v[row] = dot;
      const int64_t index = task.index_of(row, p.chunks);
      store_if(index >= 0, p.dv.as<T>() + index * kChunkHeadWidth + vector * 8,
               w * factors.beta[row]);
    }
  }

  // This thread's terms of ⟨dS, S before the chunk⟩.
  __device__ __forceinline__ float dot_states() const {
    Floats<8> sums{};
#pragma unroll 2
    for (int i = threadIdx.x * 16; i < sizeof(shared.forth.state); i += kThreads * 16) {
      sums += vector_at<T>(reinterpret_cast<const char*>(shared.forth.state) + i) *
              vector_at<T>(reinterpret_cast<const char*>(shared.back.state) + i);
    }
    return sum(sums);
  }

  __device__ __forceinline__ static float both(const TokenFloats (&parts)[kHalves], int row) {
    return parts[0][row] + parts[1][row];
  }

  // By one warp, whose lanes go backwards through the tokens: dg is the sum of dγ from there on.
  __device__ __forceinline__ void store_gates(const Task& task, const Dots& dots) const {
    float later = 0;
    for (const float part : dots.states) later += part;
    for (int row = kChunkTokens - 1 - threadIdx.x % kWarpSize; row >= 0; row -= kWarpSize) {
      const float dgamma =
          both(dots.q, row) + both(dots.k_reading, row) - both(dots.k_writing, row);
      const float dg = later + warp_prefix_sum(dgamma);
      later = __shfl_sync(kAllLanes, dg, kWarpSize - 1);
      if (const int64_t index = task.index_of(row, p.chunks); index >= 0) {
        store_element(p.dg, index, dg);
        store_element(p.dbeta, index, dots.w_times_v[row] + both(dots.dbeta, row));
      }
    }
  }

  // dq and dk leave through the panels of q and k.
  __device__ __forceinline__ void store_keys(const Task& task, Keys& keys) {
    PanelWords q, k;
    finish(q, dq_total, q_dots, keys.q[half], keys.factors.q_norm);
    finish(k, dk_total, k_dots, keys.k[half], keys.factors.k_norm);
    sync_warpgroup(half);
    store_fragments<false>(shared_address(keys.q[half]), q, padding_of(task.chunk));
    store_fragments<false>(shared_address(keys.k[half]), k, padding_of(task.chunk));
    fence_async_proxy();
    sync_warpgroup(half);
    if (threadIdx.x % kWarpgroupSize != 0) return;
    p.dq.store(keys.q[half], task.chunk, task.key_head, half);
    p.dk.store(keys.k[half], task.chunk, task.key_head, half);
  }

  // Rounds a gradient, and clears its totals for the next key.
  __device__ __forceinline__ void finish(PanelWords& words, PanelSums& total, Floats<2>& dots,
                                         const Panel& input, const TokenFloats& norms) const {
    load_fragments<false>(words, input);
#pragma unroll
    for (int i = 0; i < kPanelWords; ++i) {
      const Floats<2> x = widen_pair<T>(words[i]);
      words[i] = round_pair<T>(Floats<2>::from([&](int e) {
        return through_norm(total[2 * i + e], x[e], dots[i % 2], norms[row_of_sum(2 * i)],
                            p.chunks.normalize);
      }));
      total[2 * i] = total[2 * i + 1] = 0;
    }
    dots = {};
  }
};

#endif  // PADDLE_OPS_HOPPER_CODE

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) gradients_kernel(const __grid_constant__ Params p) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Task task = Task::from(p.chunks, blockIdx.x);
  if (task.exists() && threadIdx.x == 0) {
    shared.loaded.init(1);
    publish_barriers();
    task.load(p, shared, shared.keys[0]);
  }
  __syncthreads();
  Worker<T> worker{p, shared, same_in_warp(threadIdx.x / kWarpgroupSize)};
  for (int parity = 0; task.exists(); parity ^= 1) {
    const Task next = task.next(p.chunks);
    shared.loaded.wait(parity);
    worker.run(task, next, parity);
    task = next;
  }
  wait_for_panel_stores();
#endif
}

}  // namespace

void chunk_gradients(const ChunkParams& chunks, const DeltaRuleBackward& args,
                     const WalkedChunk* forth, const WalkedChunk* back, const Gpu& gpu) {
  const Params params{chunks,
                      HeadsMap::to_load(args.v, args.tokens, args.value_heads),
                      HeadsMap::to_load(args.dout, args.tokens, args.value_heads),
                      HeadsMap::to_store(args.dq, args.tokens, args.key_heads),
                      HeadsMap::to_store(args.dk, args.tokens, args.key_heads),
                      forth,
                      back,
                      args.dv,
                      args.dg,
                      args.dbeta};
  const int64_t keys = int64_t{chunks.sequences.slots} * args.key_heads;
  const Launch shape{dim3(std::min<int64_t>(keys, gpu.sm_count)), kThreads, sizeof(Shared)};
  dispatch_half(args.v.dtype, [&](auto tag) {
    launch(gradients_kernel<typename decltype(tag)::type>, gpu, shape, params);
  });
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_SM90A
