// Walks through a sequence's chunks (chunks.cuh), forth for the output or the states, and back for
// the states' gradients.
//
// A warpgroup keeps 64 columns of a head's state in registers, transposed, so that each result is
// the next product's operand without leaving them. Another warp fills a ring of stages. The two
// blocks of a head form a cluster, and each loads half of what both need.

#ifdef PADDLE_OPS_WITH_SM90A

#include "delta_rule/cuda/chunks.cuh"

namespace paddle_ops {
namespace {

enum class Walk { kOutput, kStates, kBack };

constexpr int kStages = 3, kThreads = kWarpgroupSize + kWarpSize;

struct Params {
  ChunkParams chunks;
  HeadsMap values;  // v, or going back, do
  const float* first_state;
  float* last_state;
  WalkedChunk* walked;
  HeadsMap o;
};

struct Stage {
  Panel q[kHalves], k[kHalves], values;
  PreparedChunk prepared;
};

struct Shared {
  Stage stages[kStages];
  struct {
    Panel state[kHalves], rows;
  } leaving[2];
  Barrier filled[kStages], emptied[kStages];
};

#if PADDLE_OPS_HOPPER_CODE

template <Walk kWalk>
struct Itinerary {
  int sequence, head, half;
  Span span;
  int first_slot, chunks;

  __device__ __forceinline__ explicit Itinerary(const ChunkParams& p)
      : sequence(blockIdx.x / kHalves / p.value_heads),
        head(blockIdx.x / kHalves % p.value_heads),
        half(blockIdx.x % kHalves),
        span(p.sequences.span(sequence)),
        first_slot(p.sequences.first_slot(sequence)),
        chunks(same_in_warp(ceil_div(span.end - span.first, kChunkTokens))) {}

  __device__ __forceinline__ int number(int step) const {
    return kWalk == Walk::kBack ? chunks - 1 - step : step;
  }
  __device__ __forceinline__ Span chunk(int step) const {
    return Sequences::chunk_of(span, number(step));
  }
  __device__ __forceinline__ int slot(int step) const { return first_slot + number(step); }
};

// By one thread.
template <Walk kWalk>
__device__ __forceinline__ void load_chunks(const Params& p, const Itinerary<kWalk>& way,
                                            Shared& shared) {
  constexpr bool kAsks = kWalk != Walk::kStates;  // whether q and P are needed
  constexpr int kPreparedBytes = kAsks ? sizeof(PreparedChunk) : offsetof(PreparedChunk, attention);
  const int key_head = way.head / p.chunks.group, half = way.half, own = half * kPreparedBytes / 2;
  for (int step = 0; step < way.chunks; ++step) {
    Stage& stage = shared.stages[step % kStages];
    Barrier& filled = shared.filled[step % kStages];
    const Span chunk = way.chunk(step);
    shared.emptied[step % kStages].wait(step / kStages % 2 ^ 1);
    filled.arrive_expecting((kAsks ? 5 : 3) * kPanelBytes + kPreparedBytes);
    const auto share = [&](Panel& to, const HeadsMap& from) {
      multicast_panel(shared_address(to), from.map, from.at(chunk, key_head, half), filled);
    };
    share(stage.k[half], p.chunks.k);
    if (kAsks) share(stage.q[half], p.chunks.q);
    load_panel(shared_address(stage.values), p.values.map, p.values.at(chunk, way.head, half),
               filled);
    const PreparedChunk* prepared = p.chunks.prepared + p.chunks.index(way.slot(step), way.head);
    multicast_bytes(shared_address(&stage.prepared) + own,
                    reinterpret_cast<const char*>(prepared) + own, kPreparedBytes / 2, filled);
  }
}

// All matrices here have a row for each of the block's 64 columns of V.
template <typename T, Walk kWalk>
struct Walker {
  const Params& p;
  const Itinerary<kWalk>& way;
  Shared& shared;
  PanelSums state[kHalves];
  PanelWords rounded_state[kHalves];
  PanelWords rows;  // the last step's O, U or W

  __device__ __forceinline__ void run() {
    for_each_element([&](float& sum, int64_t i) { sum = p.first_state ? p.first_state[i] : 0; });
    round_state();
    for (int step = 0; step < way.chunks; ++step) {
      const Stage& stage = shared.stages[step % kStages];
      shared.filled[step % kStages].wait(step / kStages % 2);
      kWalk == Walk::kBack ? step_back(stage, step) : step_forth(stage, step);
      const int lane = threadIdx.x % kWarpSize;
      if (lane < kHalves) arrive_in_block(shared.emptied[step % kStages], lane);
    }
    store_results(way.chunks);
    if (p.last_state) for_each_element([&](float& sum, int64_t i) { p.last_state[i] = sum + 0.f; });
    wait_for_panel_stores();
  }

  __device__ __forceinline__ void step_forth(const Stage& stage, int step) {
    constexpr bool kOutput = kWalk == Walk::kOutput;
    const ChunkFactors& factors = stage.prepared.factors;
    PanelSums recalled, out, u;
    PanelWords words;
    begin_wgmmas();
    multiply_heads<T>(recalled, rounded_state, stage.k);
    commit_wgmmas();
    if (kOutput) multiply_heads<T>(out, rounded_state, stage.q);
    commit_wgmmas();
    load_fragments<true>(words, stage.values);
    store_results(step);

    wait_for_results<1>(recalled);
    set_words(words, [&](int i) {
      return widen_pair<T>(words[i]) * column_pair(factors.beta, i) -
             pair_of(recalled, i) * column_pair(factors.read, i);
    });
    begin_wgmmas();
    multiply<T, false>(u, words, stage.prepared.inverse, false);
    commit_wgmmas();
    decay_state(factors);

    wait_for_results<0>(u);
    set_words(words, [&](int i) { return pair_of(u, i) * column_pair(factors.write, i); });
    add_to_state(words, stage.k);
    round_panel<T>(rows, u);
    if constexpr (kOutput) {
      fence_registers(out);
#pragma unroll
      for (int i = 0; i < kPanelSums; ++i) out[i] *= column_pair(factors.query, i / 2)[i % 2];
      begin_wgmmas();
      multiply<T, false>(out, rows, stage.prepared.attention, true);
    }
    commit_wgmmas();
    wait_for_results<1>(state[0], state[1]);
    round_state();
    if constexpr (kOutput) {
      wait_for_results<0>(out);
      round_panel<T>(rows, out);
    } else {
      wait_for_results<0>();
    }
  }

  // dU = Pᵀ·dO + write·K·dS,  W = Tᵀ·dU,  dS ← exp(γ_last)·dS + Qᵀ·query·dO − Kᵀ·read·W
  __device__ __forceinline__ void step_back(const Stage& stage, int step) {
    const ChunkFactors& factors = stage.prepared.factors;
    PanelSums through_state, through_out, w;
    PanelWords dout, asked, words;
    load_fragments<true>(dout, stage.values);
    begin_wgmmas();
    multiply_heads<T>(through_state, rounded_state, stage.k);
    multiply<T, true>(through_out, dout, stage.prepared.attention, false);
    commit_wgmmas();
    store_results(step);
    decay_state(factors);
    set_words(asked, [&](int i) { return widen_pair<T>(dout[i]) * column_pair(factors.query, i); });

    wait_for_results<0>(through_state, through_out);
    set_words(words, [&](int i) {
      return pair_of(through_state, i) * column_pair(factors.write, i) + pair_of(through_out, i);
    });
    begin_wgmmas();
    multiply<T, true>(w, words, stage.prepared.inverse, false);
    commit_wgmmas();
    add_to_state(asked, stage.q);

    wait_for_results<1>(w);
    set_words(words, [&](int i) { return pair_of(w, i) * column_pair(factors.read, i) * -1.f; });
    add_to_state(words, stage.k);
    round_panel<T>(rows, w);
    wait_for_results<0>(state[0], state[1]);
    round_state();
  }

  // Sends off the state that this step begins with, and the rows of the step before.
  __device__ __forceinline__ void store_results(int step) {
    auto& leaving = shared.leaving[step % 2];
    const bool has_state = kWalk != Walk::kOutput && step < way.chunks, has_rows = step > 0;
    const int rotation = kWalk == Walk::kOutput ? padding_of(way.chunk(step - 1)) : 0;
    if (has_rows) store_fragments<true>(shared_address(leaving.rows), rows, rotation);
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      if (has_state) store_fragments<false>(shared_address(leaving.state[i]), rounded_state[i]);
    }
    fence_async_proxy();
    wait_for_panel_stores();  // frees the other buffer for the next step
    sync_warpgroup(0);
    if (threadIdx.x != 0) return;
    const auto walked = [&](int at) { return p.walked + p.chunks.index(way.slot(at), way.head); };
    if (has_state)
      store_bytes(walked(step)->state[way.half], shared_address(leaving.state),
                  sizeof(leaving.state));
    if (!has_rows) return;
    if (kWalk == Walk::kOutput)
      return p.o.store(leaving.rows, way.chunk(step - 1), way.head, way.half);
    store_bytes(walked(step - 1)->rows[way.half], shared_address(leaving.rows), kPanelBytes);
  }

  template <typename F>
  __device__ __forceinline__ static void set_words(PanelWords& words, F pair) {
#pragma unroll
    for (int i = 0; i < kPanelWords; ++i) words[i] = round_pair<T>(pair(i));
  }

  __device__ __forceinline__ void round_state() {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) round_panel<T>(rounded_state[i], state[i]);
  }

  __device__ __forceinline__ void decay_state(const ChunkFactors& factors) {
    const float decay = fast_exp(factors.gamma[kChunkTokens - 1]);
    for_each_element([&](float& sum, int64_t) { sum *= decay; });
    fence_registers(state[0]), fence_registers(state[1]);
  }

  __device__ __forceinline__ void add_to_state(const PanelWords& by_token,
                                               const Panel (&keys)[kHalves]) {
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kHalves; ++i) multiply<T, true>(state[i], by_token, keys[i], true);
    commit_wgmmas();
  }

  // Calls f(sum, its index in the states).
  template <typename F>
  __device__ __forceinline__ void for_each_element(F f) {
    const int64_t first =
        p.chunks.index(way.sequence, way.head) * kChunkHeadWidth * kChunkHeadWidth;
#pragma unroll
    for (int i = 0; i < kHalves * kPanelSums; ++i) {
      f(state[i / kPanelSums][i % kPanelSums],
        first + column_of_sum(i) * kChunkHeadWidth + way.half * kPanelSide + row_of_sum(i));
    }
  }
};

#endif  // PADDLE_OPS_HOPPER_CODE

template <typename T, Walk kWalk>
__global__ void __launch_bounds__(kThreads, 1) walk_kernel(const __grid_constant__ Params p) {
#if PADDLE_OPS_HOPPER_CODE
  extern __shared__ __align__(kPanelAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Itinerary<kWalk> way(p.chunks);
  if (threadIdx.x == 0) {
    for (Barrier& filled : shared.filled) filled.init(1);
    for (Barrier& emptied : shared.emptied) emptied.init(kHalves * kWarpgroupSize / kWarpSize);
    publish_barriers();
  }
  sync_cluster();
  if (same_in_warp(threadIdx.x / kWarpgroupSize) == 0) {
    Walker<T, kWalk>{p, way, shared}.run();
  } else if (elected()) {
    load_chunks(p, way, shared);
  }
  __syncwarp();
  sync_cluster();  // no block may leave while the other can still signal it
#endif
}

template <Walk kWalk>
void walk(const Params& params, const DeltaRule& args, const Gpu& gpu) {
  const Launch shape{dim3(int64_t{args.sequences} * args.value_heads * kHalves), kThreads,
                     sizeof(Shared), kHalves};
  dispatch_half(args.v.dtype, [&](auto tag) {
    launch(walk_kernel<typename decltype(tag)::type, kWalk>, gpu, shape, params);
  });
}

HeadsMap map_values(const Heads& values, const DeltaRule& args) {
  return HeadsMap::to_load(values, args.tokens, args.value_heads);
}

}  // namespace

void forward_chunks(const DeltaRuleForward& args, const Sequences& sequences, const Gpu& gpu) {
  const ChunkParams chunks(args, sequences, gpu);
  prepare_chunks(chunks, args, gpu);
  walk<Walk::kOutput>({chunks, map_values(args.v, args), args.initial_state.as<float>(),
                       args.final_state.as<float>(), nullptr,
                       HeadsMap::to_store(args.o, args.tokens, args.value_heads)},
                      args, gpu);
}

void backward_chunks(const DeltaRuleBackward& args, const Sequences& sequences, const Gpu& gpu) {
  const ChunkParams chunks(args, sequences, gpu);
  WalkedChunk *forth = chunks.scratch<WalkedChunk>(gpu), *back = chunks.scratch<WalkedChunk>(gpu);
  prepare_chunks(chunks, args, gpu);
  walk<Walk::kStates>(
      {chunks, map_values(args.v, args), args.initial_state.as<float>(), nullptr, forth}, args,
      gpu);
  walk<Walk::kBack>({chunks, map_values(args.dout, args), args.dfinal_state.as<float>(),
                     args.dinitial_state.as<float>(), back},
                    args, gpu);
  chunk_gradients(chunks, args, forth, back, gpu);
}

}  // namespace paddle_ops

#endif  // PADDLE_OPS_WITH_SM90A
