// engram_gate_conv in one sweep: h, k and v are read once and y is written once.
#include "engram/columns.cuh"
#include "engram/general.cuh"
#include "engram/row_sums.cuh"

namespace paddle_ops {
namespace {

// A thread has two live floats for each column and tap.
constexpr int most_threads(int taps) { return taps == kUsualTaps ? 512 : 256; }
// A round of h and of k, and two of v, which is read twice.
constexpr int ring_rows(int taps) { return 4 * taps; }

// A round has as many tokens as there are taps. They share a barrier and the gate's arithmetic, and
// m needs no moves between registers.
template <typename T, bool kAligned, int kTaps>
__global__ void __launch_bounds__(most_threads(kTaps))
    gate_conv_kernel(const __grid_constant__ GateConvForward args,
                     const __grid_constant__ Gate<float> gate,
                     const __grid_constant__ Sweep sweep) {
  using Vector = Floats<kVectorLength<T>>;
  constexpr int kRound = kTaps;
  extern __shared__ __align__(16) char shared[];
  Token* const table = reinterpret_cast<Token*>(shared + sweep.table_offset);
  const Columns<T, kAligned> columns(args, sweep, kWarpSize);
  char* free = first_slot(shared, ring_rows(kTaps), columns);
  const Ring<T, kAligned, kRound> hs(args.h, columns, free), ks(args.k, columns, free);
  const Ring<T, kAligned, 2 * kRound> vs(args.v, columns, free);
  const Output<T, kAligned> ys(args.y, args, columns);
  RowSums<kRound> row_sums(sweep, shared);

  const int halo = max(static_cast<int>(args.taps) - 1, 0);
  const int end = min((blockIdx.z + 1) * sweep.run, sweep.positions);
  for (int first = blockIdx.z * sweep.run; first < end; first += sweep.piece) {
    const int last = min(first + sweep.piece, end), steps = halo + last - first;
    __syncthreads();
    for (int i = threadIdx.x; i < steps + 2 * kRound; i += blockDim.x) {
      table[i] =
          i < steps ? Token::at(first - halo + i, first, last, 0, args, sweep) : Token::hole();
    }
    __syncthreads();

    const auto fetch = [&](unsigned step, int i) {
      if (const Token token = table[step + i]; token.exists()) {
        fetch_rows<kAligned>(step + i, token.index, sweep, hs, ks, vs);
      }
      commit_copies();
    };
#pragma unroll
    for (int i = 0; i < kRound; ++i) fetch(0, i);

    // After the fetch, so that a short run waits for memory only once.
    const Parameters<kVectorLength<T>, kTaps> parameters(args, columns);
    const Vector w = parameters.w_h * parameters.w_k;
    Vector taps[kTaps], m[kRound] = {};
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps[lag] = parameters.taps[lag] * parameters.w_v;

#pragma unroll 1
    for (int round = 0; round * kRound < steps; ++round) {
      const unsigned step = round * kRound;
      Floats<kRound * kSumsPerRow> terms;
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        wait_for_row<kRound - 1, kAligned>();
        const int token = table[step + i].index;
        const Vector h = hs.read(step + i, token), k = ks.read(step + i, token),
                     v = vs.read_and_keep(step + i, token);
        terms[4 * i] = sum(h * h), terms[4 * i + 1] = sum(k * k);
        terms[4 * i + 2] = sum(h * k * w), terms[4 * i + 3] = sum(v * v);
        fetch(step + kRound, i);
      }

      // Each four lanes work out the scalars of one token.
      const Floats<kSumsPerRow> sums = row_sums.add_up(terms);
      const Token own = table[step + threadIdx.x / kSumsPerRow % kRound];
      const auto statistics = gate.statistics(sums[0], sums[1], sums[2], sums[3], own.is_padding());
      if (args.alpha && blockIdx.x == 0 && threadIdx.x < kRound * kSumsPerRow &&
          threadIdx.x % kSumsPerRow == 0 && own.is_owned()) {
        statistics.store(args, own.index * args.branches + blockIdx.y);
      }

#pragma unroll 1
      for (int i = 0; args.vhat && i < kRound; ++i) {
        const Token token = table[step + i];
        const Vector u =
            vs.reread(step + i) * __shfl_sync(kAllLanes, statistics.alpha, i * kSumsPerRow);
        Output<T, kAligned>(args.vhat, args, columns)
            .write(token.index, token.is_padding() ? Vector{} : u, token.is_owned());
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const Token token = table[step + i];
        const Vector v = vs.reread(step + i);
        m[i] = v * __shfl_sync(kAllLanes, statistics.scale(), i * kSumsPerRow);
        const Vector alpha =
            Vector::filled(__shfl_sync(kAllLanes, statistics.alpha, i * kSumsPerRow));
        Vector z{};
#pragma unroll
        for (int lag = 0; lag < kTaps; ++lag) {
          add_product_if(token.sees(lag), z, taps[lag], m[(i + kRound - lag) % kRound]);
        }
        Vector y = Vector::from([&](int j) { return silu(z[j]); });
        add_product_if(!token.is_padding(), y, alpha, v);
        ys.write_through(vs.slot(step + i), token.index, y, token.is_owned());
      }
    }
  }
  row_sums.finish();
}

void sweep_forward(const GateConvForward& args, const Gpu& gpu) {
  const std::initializer_list<Rows> inputs = {args.h, args.k, args.v};
  const bool aligned = is_vector_aligned(args, inputs);
  dispatch_float(args.y.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const int taps = args.taps <= kUsualTaps ? kUsualTaps : kMostTaps;
    const auto kernel = taps == kMostTaps ? gate_conv_kernel<T, true, kMostTaps>
                        : aligned         ? gate_conv_kernel<T, true, kUsualTaps>
                                          : gate_conv_kernel<T, false, kUsualTaps>;
    SweepNeeds needs{most_threads(taps), ring_rows(taps)};
    needs.tokens_per_round = taps;
    needs.sums_per_warp = taps * kSumsPerRow;
    const SweepPlan plan =
        plan_sweep(args, inputs, needs, aligned, reinterpret_cast<void*>(kernel), gpu);
    for_each_pass(plan.sweep, [&](const Sweep& sweep, bool is_last) {
      GateConvForward pass = args;
      if (!is_last) pass.y = pass.vhat = pass.alpha = {};
      launch(kernel, gpu, plan.shape, pass, Gate<float>(args), sweep);
    });
  });
}

}  // namespace

void gate_conv_forward_gpu(const GateConvForward& given, const Gpu& gpu) {
  GateConvForward args = given;
  const bool sweeps = can_sweep(args, {args.h, args.k, args.v});
  const int64_t leading = sweeps ? args.tokens_near_state() : args.length;
  if (args.length > 0) {
    if (!args.alpha && (leading > 0 || args.final_state)) {
      args.keep_statistics_in({gpu.scratch<float>(4 * args.tokens() * args.branches)});
    }
    sweeps ? sweep_forward(args, gpu) : write_statistics(args, gpu);
    if (leading > 0) write_outputs(args, leading, gpu);
  }
  if (args.final_state) write_final_state(args, gpu);
}

}  // namespace paddle_ops
