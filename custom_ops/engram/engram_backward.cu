// The gradients of engram_gate_conv in one sweep, which recomputes the convolution from v and the
// saved scalars. A token's gradients need the W − 1 tokens after it. So each step takes in one more
// token, the lead, posts the terms of the next token's row sums, and while those are being added
// up, writes the gradients of its own token.
#include "engram/branch_sums.cuh"
#include "engram/columns.cuh"
#include "engram/general.cuh"
#include "engram/shared_gradient.cuh"
#include "engram/tap_window.cuh"

namespace paddle_ops {
namespace {

// Steps in flight. The blocks of a cluster wait for the slowest, and lose up to 13% with two.
constexpr int kStages = 4;
static_assert(kStages <= kUsualTaps, "the rings of v and dy hold the taps and the steps in flight");
// A token's m takes the place of its v and dy, and stays while it is among the taps.
constexpr int lasting_rows(int taps) { return taps == kUsualTaps ? 8 : 16; }
// Rings of h, k, v and dy, a row for the terms of the sums, and those that hold w and dw.
template <typename T>
constexpr int ring_rows(int taps) {
  return 2 * (kStages + lasting_rows(taps)) + 1 + 2 * kVectorLength<T> / 4;
}
// A thread has three live floats for each column and tap.
template <typename T>
constexpr int most_threads(int taps) {
  if (sizeof(T) == 2) return taps == kUsualTaps ? 384 : 256;
  return taps == kUsualTaps ? 512 : 384;
}

// What a thread adds up over its run: dw, and Σ dz·m for each lag. All four parameters' gradients
// are linear in these.
template <typename T, bool kAligned, int N, int kTaps>
__device__ void write_partials(const GateConvBackward& args, const Columns<T, kAligned>& columns,
                               const Floats<N>& dw, const Floats<N> (&dz_m)[kTaps],
                               const Partials& partials) {
  const Parameters<N, kTaps> parameters(args, columns);
  const int64_t row = blockIdx.z * args.channels() + columns.branch * args.width + columns.first();
  const float uses = args.tied_weights ? 2 : 1;
  if (partials.w_h) columns.write(partials.w_h + row, dw * parameters.w_k * uses);
  if (partials.w_k) columns.write(partials.w_k + row, dw * parameters.w_h);
  Floats<N> dw_v{};
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    dw_v += dz_m[lag] * parameters.taps[lag];
    if (!partials.conv_w || lag >= args.taps) continue;
    float* part = partials.conv_w + blockIdx.z * args.taps * args.channels() + columns.first();
    columns.write(part + args.tap_offset(lag, columns.branch), dz_m[lag] * parameters.w_v);
  }
  if (partials.w_v) columns.write(partials.w_v + row, dw_v);
}

// kLanes is a whole warp for one branch, or 0 for sweep.lanes.
template <typename T, bool kAligned, int kLanes, int kTaps = kUsualTaps>
__global__ void __launch_bounds__(most_threads<T>(kTaps))
    gate_conv_backward_kernel(const __grid_constant__ GateConvBackward args,
                              const __grid_constant__ Gate<float> gate,
                              const __grid_constant__ Sweep sweep, const int skipped,
                              const __grid_constant__ Partials partials) {
  constexpr int N = kVectorLength<T>;
  using Vector = Floats<N>;
  // Registers are short: on Hopper, one value spilled inside the steps costs 10% to 20%.
  constexpr bool kHasRoom = kTaps < kMostTaps && (kAligned || kLanes == kWarpSize);
  extern __shared__ __align__(16) char shared[];
  const Columns<T, kAligned> columns(args, sweep, kLanes ? kLanes : sweep.lanes);
  char* free = first_slot(shared, ring_rows<T>(kTaps), columns);
  BranchSums<ring_rows<T>(kTaps) * ring_row_bytes(kAligned)> sums(sweep, columns.lanes, shared,
                                                                  free);
  // Factors are [branch, step], and the tokens follow them.
  const int capacity = sweep.piece + kTableMargin;
  auto* const all_factors = reinterpret_cast<Factors<float>*>(shared + sweep.table_offset);
  Factors<float>* const factors =
      all_factors + (kLanes == kWarpSize ? 0 : pinned(columns.branch * capacity));
  Token* const table = reinterpret_cast<Token*>(all_factors + args.branches * capacity);

  free += ring_row_bytes(kAligned);
  const Parked<N, ring_row_bytes(kAligned)> w{free}, dw{w.four(N / 4)};
  free += 2 * N / 4 * ring_row_bytes(kAligned);
  const Ring<T, kAligned, kStages> hs(args.h, columns, free), ks(args.k, columns, free);
  const Ring<T, kAligned, lasting_rows(kTaps)> vs(args.v, columns, free),
      dys(args.dy, columns, free);
  const Output<T, kAligned> dhs(args.dh, args, columns), dks(args.dk, args, columns);
  constexpr int kFromVToDy = lasting_rows(kTaps) * ring_row_bytes(kAligned) / sizeof(float);
  const SharedGradient<T, kAligned, kLanes, kFromVToDy> dvs(args, columns);
  const bool sweeps = !sums.only_adds();
  const auto m_of = [&](unsigned step) {
    return Parked<N, kFromVToDy * sizeof(float)>{vs.slot(step)};
  };
  // A whole warp's single elements coalesce well enough; those of a few lanes do not.
  const auto write = [](const Output<T, kAligned>& to, T* spare, int token, const Vector& values) {
    kLanes == kWarpSize ? to.write(token, values) : to.write_through(spare, token, values);
  };

  Vector dz_m[kTaps] = {};
  if (sweeps) dw.write({});
  const int end = min((blockIdx.z + 1) * sweep.run, sweep.positions);
  for (int first = blockIdx.z * sweep.run; first < end; first += sweep.piece) {
    // The first steps own no token: they lead up to the first dz.
    const int last = min(first + sweep.piece, end), steps = kTaps + last - first;
    const int entries = steps + kTaps + kStages;
    __syncthreads();
    for (int i = threadIdx.x; i < entries; i += blockDim.x) {
      table[i] = i > 0 && i < steps + kTaps - 1
                     ? Token::at(first - kTaps + i, first, last, skipped, args, sweep)
                     : Token::hole();
    }
    __syncthreads();

    const auto fetch = [&](unsigned step, Token token, Token lead) {
      if (token.is_owned()) fetch_rows<kAligned>(step, token.index, sweep, hs, ks);
      if (lead.exists()) fetch_rows<kAligned>(step + kTaps, lead.index, sweep, vs, dys);
      commit_copies();
    };
    if (sweeps) {
#pragma unroll(kAligned ? kTaps : 1)
      for (int step = 1; step < kTaps; ++step) {
        if (table[step].exists()) fetch_rows<kAligned>(step, table[step].index, sweep, vs);
      }
#pragma unroll(kAligned ? kStages : 1)
      for (int step = 0; step < kStages; ++step) fetch(step, table[step], table[step + kTaps]);
    }

    // After the fetch, so that a short run waits for memory less often.
    const Parameters<N, kTaps> parameters(args, columns);
    for (int i = threadIdx.x; i < entries * args.branches; i += blockDim.x) {
      const int step = i % entries, branch = i / entries;
      const Token token = table[step];
      all_factors[branch * capacity + step] =
          token.exists() && !token.is_padding()
              ? gate.factors(Statistics<float>::load(args, token.index * args.branches + branch))
              : Factors<float>{};
    }
    if (sweeps) w.write(parameters.w_h * parameters.w_k);
    TapWindow<N, kTaps, kHasRoom> window(parameters);
    __syncthreads();

    if (!sweeps) {
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        if (table[step].is_active()) sums.serve(factors[step], gate);
      }
      continue;
    }

    wait_for_row<kStages - 1, kAligned>();
#pragma unroll(kAligned ? kTaps : 1)
    for (int step = 1; step < kTaps; ++step) {
      const Vector m = vs.read(step, table[step].index) * factors[step].scale;
      if constexpr (!kAligned) __syncwarp();
      m_of(step).write(m);
    }

    Vector dv{};  // of the step's token, but for the term that needs its slopes
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      wait_for_row<kStages - 1, kAligned>();
      const unsigned ahead = step + kTaps;
      const Token token = table[step], lead = table[ahead];
      const Vector m = vs.read(ahead, lead.index) * factors[ahead].scale;
      const Vector dy = dys.read(ahead, lead.index);
      if constexpr (!kAligned) __syncwarp();
      const Gathered<N> next = window.advance(lead, m, dy, factors[ahead].rms_u, dz_m,
                                              [&](int lag) { return m_of(ahead - lag); });

      if (token.is_active()) {
        sums.find_slopes(factors[step], gate);
        sums.wait_for_slopes();
      }
      if (window.oldest_is_active()) sums.post(next.terms);

      // These reads of shared memory would queue behind the stores below.
      const float next_scale = factors[step + 1].scale;
      Token fetched = table[step + kStages], fetched_lead = table[ahead + kStages];
      if (token.is_active()) {
        const Slopes<float> slopes = factors[step].per_unit;
        dvs.write(token.index, dv - m_of(step).read() * slopes.of_m, vs.slot(step));
        const Vector h = hs.template read<false>(step, token.index);
        const Vector k = ks.template read<false>(step, token.index);
        const Vector cross_w = w.read() * slopes.cross;
        dw.write(dw.read() + h * k * slopes.cross);
        write(dhs, hs.slot(step), token.index, cross_w * k - h * slopes.of_h);
        write(dks, ks.slot(step), token.index, cross_w * h - k * slopes.of_k);
      } else if (token.is_owned()) {
        dhs.write(token.index, Vector{}), dks.write(token.index, Vector{});
        dvs.write_zeros(token.index);
      }
      dv = next.du * next_scale;
      if constexpr (!kAligned) __syncwarp();
      if (!kHasRoom) fetched = table[step + kStages], fetched_lead = table[ahead + kStages];
      fetch(step + kStages, fetched, fetched_lead);
      if (window.oldest_is_active()) sums.add_in_block();
    }
  }
  if (sweeps) write_partials(args, columns, dw.read(), dz_m, partials);
  sums.finish();
}

using BackwardKernel = void (*)(GateConvBackward, Gate<float>, Sweep, int, Partials);

template <typename T>
BackwardKernel kernel_for(bool aligned, int branches, int taps) {
  if (taps == kMoreTaps) return gate_conv_backward_kernel<T, true, 0, kMoreTaps>;
  if (taps == kMostTaps) return gate_conv_backward_kernel<T, true, 0, kMostTaps>;
  if (branches == 1) {
    return aligned ? gate_conv_backward_kernel<T, true, kWarpSize>
                   : gate_conv_backward_kernel<T, false, kWarpSize>;
  }
  return aligned ? gate_conv_backward_kernel<T, true, 0> : gate_conv_backward_kernel<T, false, 0>;
}

}  // namespace

void gate_conv_backward_gpu(const GateConvBackward& args, const Gpu& gpu) {
  const std::initializer_list<Rows> inputs = {args.h, args.k, args.v, args.dy};
  const bool sweeps = can_sweep(args, inputs) && args.branches <= kMostBranches;
  const int64_t leading = sweeps ? args.tokens_near_state() : args.length;

  BackwardKernel kernel = nullptr;
  SweepPlan plan{};
  if (sweeps) {
    dispatch_float(args.h.first.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const bool aligned = is_vector_aligned(args, inputs);
      const int taps = std::max<int>(round_up(args.taps, 2), kUsualTaps);
      SweepNeeds needs{most_threads<T>(taps), ring_rows<T>(taps)};
      needs.table_entry_bytes += args.branches * sizeof(Factors<float>);
      needs.sums_per_block = args.branches * kSumsPerRow;
      needs.branches_per_warp = args.branches;
      needs.lanes = lanes_per_branch(args.branches, aligned);
      // Short runs finish sooner, but each leaves partial sums: measured on the small shapes.
      needs.shortest_run = std::clamp<int64_t>(ceil_div(args.tokens(), 96), 1, 4);
      kernel = kernel_for<T>(aligned, args.branches, taps);
      plan = plan_sweep(args, inputs, needs, aligned, reinterpret_cast<void*>(kernel), gpu);
    });
  }

  const int swept_parts = sweeps ? plan.shape.grid.z : 0;
  const int parts = swept_parts + general_parts(args, leading);
  const int64_t channels = args.channels(), tap_channels = args.taps * channels;
  const auto scratch_for = [&](Buffer gradient, int64_t size) {
    return gradient ? gpu.scratch<float>(parts * size) : nullptr;
  };
  const Partials partials{scratch_for(args.dw_h, channels), scratch_for(args.dw_k, channels),
                          scratch_for(args.dw_v, channels),
                          scratch_for(args.dconv_w, tap_channels)};
  if (sweeps) {
    for_each_pass(plan.sweep, [&](const Sweep& sweep, bool is_last) {
      GateConvBackward pass = args;
      if (!is_last) pass.dh = pass.dk = pass.dv = {};
      launch(kernel, gpu, plan.shape, pass, Gate<float>(args), sweep, leading,
             is_last ? partials : Partials{});
    });
  }
  write_gradients(args, leading, partials, swept_parts, gpu);
  sum_partials(gpu, {{partials.w_h, args.dw_h, channels, parts},
                     {partials.w_k, args.dw_k, channels, parts},
                     {partials.w_v, args.dw_v, channels, parts},
                     {partials.conv_w, args.dconv_w, tap_channels, parts}});
}

}  // namespace paddle_ops
