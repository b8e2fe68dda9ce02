// Backward token by token, for any sizes, dtype and device, by the four walks of formulas.h. In one
// kernel a warp takes 16 columns of a head's state, forth and back, and in the next 16 of its rows.
// A last one adds up over columns and over the value heads of a key.

#include "common/cuda/warp_rows.cuh"
#include "delta_rule/cuda/state_slice.cuh"

namespace paddle_ops {
namespace {

constexpr int kTokensToAnchor = 64;  // after so many, dg is measured anew

// Each has a row for each token and value head, but `anchors`, which has a state for some tokens.
struct Scratch {
  float *r, *w, *dg;  // dg by column; in between it holds the term with do
  float *dq, *dk;     // of the normalized ones
  float2* inverse_norms;
  float4* anchors;
};

struct Params : DeltaRuleBackward {
  Sequences spans;
  Scratch scratch;

  __device__ __forceinline__ int64_t row(int token, int head) const {
    return int64_t{token} * value_heads + head;
  }

  __device__ __forceinline__ float* state_of(Buffer states, const SlicePlace& place) const {
    return (states + row(place.sequence, place.head) * state_size()).as<float>();
  }

  template <typename T>
  __device__ __forceinline__ const T* incoming(int token, int head) const {
    return dout.as<T>() + dout.offset(token, head);
  }
};

template <typename T, int kRows>
__global__ void __launch_bounds__(kSliceWarps* kWarpSize)
    walk_columns_kernel(const __grid_constant__ Params p) {
  using Slice = StateSlice<kRows>;
  struct Inputs : TokenInputs<T, kRows> {
    Fetched<T, 4> dout;
    Fetched<float, 4> dout_term;
  };
  __shared__ Down<kRows> shared[kSliceWarps][2];
  Down<kRows>&q = shared[threadIdx.y][0], &k = shared[threadIdx.y][1];
  const SlicePlace place(p, p.value_dim);
  if (place.sequence >= p.sequences) return;
  const Span span = p.spans.span(place.sequence);
  const auto at = [&](float* rows, int token) {
    return rows + p.row(token, place.head) * p.value_dim;
  };
  const auto fetch = [&](int token) {
    return Inputs{TokenInputs<T, kRows>::of(p, token, place),
                  fetch_across(p.incoming<T>(token, place.head), place)};
  };
  const auto anchor = [&](int token, int i) -> float4& {
    const int64_t slice =
        p.row(token / kTokensToAnchor, place.head) * ceil_div(p.value_dim, kSliceColumns) +
        place.column / kSliceColumns;
    return p.scratch.anchors[(slice * Slice::kOwnRows + i) * kWarpSize + threadIdx.x];
  };

  Slice state;
  state.read(p.state_of(p.initial_state, place), p.key_dim, p.value_dim, place);
  walk<false>(p, span, place.head, fetch,
              [&](int token, const Inputs& inputs, float decay, float beta) {
                const float2 inverses = inputs.share(p, q, k);
                if (place.column == 0 && threadIdx.x == 0)
                  p.scratch.inverse_norms[p.row(token, place.head)] = inverses;
                state.scale(decay);
                if (token % kTokensToAnchor == 0) {
#pragma unroll
                  for (int i = 0; i < Slice::kOwnRows; ++i)
                    anchor(token, i) = bit_cast<float4>(state.rows[i]);
                }
                const Four recalled = state.dot(k), r = inputs.v.widened() - recalled;
                const Four from_earlier = state.dot(q) - recalled * (beta * k.dot(q));
                state.add(k, r * beta);
                store_across(at(p.scratch.r, token), place, r);
                store_across(at(p.scratch.dg, token), place, from_earlier * inputs.dout.widened());
              });
  __syncwarp();

  // From here on, the registers hold the state's gradient.
  const float* dfinal = p.state_of(p.dfinal_state, place);
  Four dg = Slice::sum_down([&](int i) {
    const Four final_row = state.rows[i];
    const bool exists = dfinal && Slice::row_of(i) < p.key_dim;
    state.rows[i] =
        exists ? fetch_across(dfinal + Slice::row_of(i) * p.value_dim, place).widened() : Four{};
    return final_row * state.rows[i];
  });
  const auto fetch_with_term = [&](int token) {
    Inputs inputs = fetch(token);
    inputs.dout_term = fetch_across(at(p.scratch.dg, token), place);
    return inputs;
  };
  walk<true>(p, span, place.head, fetch_with_term,
             [&](int token, const Inputs& inputs, float decay, float beta) {
               inputs.share(p, q, k);
               const Four from_later = state.dot(k),
                          w = from_later + inputs.dout.widened() * k.dot(q);
               state.add(q, inputs.dout.widened());
               state.add(k, w * -beta);
               dg += inputs.dout_term.widened() - from_later * beta * inputs.v.widened();
               if (token % kTokensToAnchor == 0) {
                 dg = Slice::sum_down(
                     [&](int i) { return state.rows[i] * bit_cast<Four>(anchor(token, i)); });
               }
               state.scale(decay);
               store_across(at(p.scratch.w, token), place, w);
               store_across(at(p.scratch.dg, token), place, dg);
             });
  if (p.dinitial_state)
    state.write(p.state_of(p.dinitial_state, place), p.key_dim, p.value_dim, place);
}

template <typename T, int kRows>
__global__ void __launch_bounds__(kSliceWarps* kWarpSize)
    walk_rows_kernel(const __grid_constant__ Params p) {
  struct Inputs {
    Fetched<float, kRows / kWarpSize> r, w;
    Fetched<T, kRows / kWarpSize> dout;
    Fetched<T, 4> q, k;
    float2 inverses;
    Fetched<float, 4> dk;
  };
  __shared__ Down<kRows> shared[kSliceWarps][3];
  Down<kRows>&r = shared[threadIdx.y][0], &w = shared[threadIdx.y][1],
  &dout = shared[threadIdx.y][2];
  const SlicePlace place(p, p.key_dim);
  if (place.sequence >= p.sequences) return;
  const Span span = p.spans.span(place.sequence);
  const auto at = [&](float* rows, int token) {
    return rows + p.row(token, place.head) * p.key_dim;
  };
  const auto fetch = [&](int token) {
    const int64_t row = p.row(token, place.head);
    const int key_head = place.head / p.group();
    return Inputs{fetch_down<kRows>(p.scratch.r + row * p.value_dim, p.value_dim),
                  fetch_down<kRows>(p.scratch.w + row * p.value_dim, p.value_dim),
                  fetch_down<kRows>(p.incoming<T>(token, place.head), p.value_dim),
                  fetch_across(p.q.as<T>() + p.q.offset(token, key_head), place),
                  fetch_across(p.k.as<T>() + p.k.offset(token, key_head), place),
                  p.scratch.inverse_norms[row]};
  };
  const auto share = [&](const Inputs& inputs) {
    r.set(inputs.r.widened()), w.set(inputs.w.widened()), dout.set(inputs.dout.widened());
    __syncwarp();
  };

  StateSlice<kRows> state;
  state.read(p.state_of(p.initial_state, place), p.value_dim, p.key_dim, place, true);
  walk<false>(p, span, place.head, fetch,
              [&](int token, const Inputs& inputs, float decay, float beta) {
                share(inputs);
                state.scale(decay);
                store_across(at(p.scratch.dk, token), place, state.dot(w) * -beta);
                state.add(r, inputs.k.widened() * (inputs.inverses.y * beta));
                store_across(at(p.scratch.dq, token), place, state.dot(dout));
              });
  __syncwarp();

  const auto fetch_with_dk = [&](int token) {
    Inputs inputs = fetch(token);
    inputs.dk = fetch_across(at(p.scratch.dk, token), place);
    return inputs;
  };
  state.read(p.state_of(p.dfinal_state, place), p.value_dim, p.key_dim, place, true);
  walk<true>(p, span, place.head, fetch_with_dk,
             [&](int token, const Inputs& inputs, float decay, float beta) {
               share(inputs);
               state.add(dout, inputs.q.widened() * (inputs.inverses.x * float(p.scale)));
               store_across(at(p.scratch.dk, token), place,
                            inputs.dk.widened() + state.dot(r) * beta);
               state.add(w, inputs.k.widened() * (inputs.inverses.y * -beta));
               state.scale(decay);
             });
}

// A warp takes a key head of a token.
__global__ void finish_kernel(const __grid_constant__ Params p) {
  const int token = own_row() / p.key_heads, key_head = own_row() % p.key_heads;
  if (token >= p.spans.span(p.sequences - 1).end) return;
  const int64_t first = p.row(token, key_head * p.group()), end = first + p.group();
  for (int64_t row = first; row < end; ++row) {
    const float beta = load_element(p.beta, row);
    Floats<2> sums{};
    for (int64_t i = row * p.value_dim + threadIdx.x; i < (row + 1) * p.value_dim; i += kWarpSize) {
      store_element(p.dv, i, beta * p.scratch.w[i]);
      sums += Floats<2>{p.scratch.dg[i], p.scratch.w[i] * p.scratch.r[i]};
    }
    sums = warp_sum(sums);
    if (threadIdx.x == 0) store_element(p.dg, row, sums[0]), store_element(p.dbeta, row, sums[1]);
  }

  const auto write = [&](Buffer to, const Heads& from, const float* parts, float inverse,
                         float scale) {
    const auto x = [&](int i) { return load_element(from, from.offset(token, key_head) + i); };
    const auto direct = [&](int i) {
      float total = 0;
      for (int64_t row = first; row < end; ++row) total += parts[row * p.key_dim + i];
      return total * (inverse * scale);
    };
    float dot = 0;
    for (int i = threadIdx.x; i < p.key_dim; i += kWarpSize) dot += x(i) * direct(i);
    dot = warp_sum(dot);
    for (int i = threadIdx.x; i < p.key_dim; i += kWarpSize) {
      store_element(to, own_row() * p.key_dim + i,
                    through_norm(direct(i), x(i), dot, inverse, p.normalize));
    }
  };
  write(p.dq, p.q, p.scratch.dq, p.scratch.inverse_norms[first].x, p.scale);
  write(p.dk, p.k, p.scratch.dk, p.scratch.inverse_norms[first].y, 1);
}

}  // namespace

void backward_general(const DeltaRuleBackward& args, const Sequences& sequences, const Gpu& gpu) {
  if (args.sequences == 0) return;
  const int64_t rows = int64_t{args.tokens} * args.value_heads;
  const auto floats = [&](int width) { return gpu.scratch<float>(rows * width); };
  Params p{args,
           sequences,
           {floats(args.value_dim), floats(args.value_dim), floats(args.value_dim),
            floats(args.key_dim), floats(args.key_dim), gpu.scratch<float2>(rows)}};
  dispatch_slice(args.v.dtype, args.key_dim, [&](auto tag, auto slice_rows) {
    const int64_t anchors = int64_t{ceil_div(args.tokens, kTokensToAnchor)} * args.value_heads;
    p.scratch.anchors =
        gpu.scratch<float4>(anchors * slice_rows() * round_up(args.value_dim, kSliceColumns) / 4);
    launch(walk_columns_kernel<typename decltype(tag)::type, slice_rows()>, gpu,
           SlicePlace::shape(args, args.value_dim), p);
  });
  dispatch_slice(args.v.dtype, args.value_dim, [&](auto tag, auto slice_rows) {
    launch(walk_rows_kernel<typename decltype(tag)::type, slice_rows()>, gpu,
           SlicePlace::shape(args, args.key_dim), p);
  });
  launch(finish_kernel, gpu, warp_for_each(int64_t{args.tokens} * args.key_heads), p);
}

}  // namespace paddle_ops
