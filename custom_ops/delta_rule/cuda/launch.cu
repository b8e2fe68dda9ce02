// Launches the kernels that select.h picks. For packed sequences, it first makes their bounds safe,
// and zeroes the results of the tokens after the last.

#include "common/cuda/reduce.cuh"
#include "delta_rule/cuda/kernels.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = 512;

// One block.
__global__ void find_sequences_kernel(Buffer cu_seqlens, int tokens, Sequences found, int* starts,
                                      Span* chunks) {
  for (int first = 0, start = 0; threadIdx.x < kWarpSize && first <= found.count;
       first += kWarpSize) {
    const int n = first + threadIdx.x;
    if (n > 0 && n <= found.count) {
      start = max(int64_t{start}, min(cu_seqlens.index_at(n), int64_t{tokens}));
    }
    for (int step = 1; step < kWarpSize; step *= 2)
      start = max(start, __shfl_up_sync(kAllLanes, start, step));
    if (n <= found.count) starts[n] = start;
    start = __shfl_sync(kAllLanes, start, kWarpSize - 1);
  }
  __syncthreads();
  for (int slot = threadIdx.x; found.count > 0 && slot < found.slots; slot += kThreads) {
    int low = 0;
    for (int high = found.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (found.first_slot(middle) <= slot ? low : high) = middle;
    }
    chunks[slot] = Sequences::chunk_of(found.span(low), slot - found.first_slot(low));
  }
}

// Results that have so many elements for each token.
struct TokenResults {
  Buffer tensors[5];
  int64_t widths[5];
};

__global__ void clear_tail_kernel(const __grid_constant__ TokenResults results, const int* end,
                                  int tokens) {
  for (int i = 0; i < 5; ++i) {
    for (int64_t at = *end * results.widths[i] + blockIdx.x * kThreads + threadIdx.x;
         at < tokens * results.widths[i]; at += gridDim.x * kThreads) {
      store_element(results.tensors[i], at, 0);
    }
  }
}

Sequences find_sequences(const DeltaRule& args, const TokenResults& results, const Gpu& gpu) {
  if (!args.cu_seqlens) {
    const int length = args.tokens / std::max(args.sequences, 1);
    return {args.sequences, length, args.sequences * ceil_div(length, kChunkTokens)};
  }
  const int slots = args.sequences ? args.tokens / kChunkTokens + args.sequences : 0;
  int* starts = gpu.scratch<int>(args.sequences + 1);
  Span* chunks = gpu.scratch<Span>(slots);
  const Sequences found{args.sequences, 0, slots, starts, chunks};
  launch(find_sequences_kernel, gpu, {1, kThreads}, args.cu_seqlens, args.tokens, found, starts,
         chunks);
  launch(clear_tail_kernel, gpu, {dim3(gpu.sm_count), kThreads}, results, starts + args.sequences,
         args.tokens);
  return found;
}

Kernel choose(const KernelNames<2>& pass, const DeltaRule& args, bool by_token, const Gpu& gpu) {
  const auto runs = [&](Kernel kernel) { return can_run(kernel, args, by_token, gpu); };
  return choose_kernel(pass, select(args, by_token, gpu), runs);
}

}  // namespace

void run_gpu(const DeltaRuleForward& args, const Gpu& gpu) {
  const Sequences sequences =
      find_sequences(args, {{args.o}, {args.value_heads * args.value_dim}}, gpu);
  if (choose(kForwardKernels, args, args.by_token, gpu) == Kernel::kGeneral) {
    forward_general(args, sequences, gpu);
  } else if constexpr (kWithSm90a) {
    forward_chunks(args, sequences, gpu);
  }
}

void run_gpu(const DeltaRuleBackward& args, const Gpu& gpu) {
  const int heads = args.value_heads, keys = args.key_heads * args.key_dim;
  const TokenResults results{{args.dq, args.dk, args.dv, args.dg, args.dbeta},
                             {keys, keys, heads * args.value_dim, heads, heads}};
  const Sequences sequences = find_sequences(args, results, gpu);
  if (choose(kBackwardKernels, args, false, gpu) == Kernel::kGeneral) {
    backward_general(args, sequences, gpu);
  } else if constexpr (kWithSm90a) {
    backward_chunks(args, sequences, gpu);
  }
}

}  // namespace paddle_ops
