// Forward token by token, for decoding, and for any sizes, dtype and device.
//
// A block keeps up to 128 columns of a head's state in registers. Each warp has 16 whole rows, so
// decoding reads and writes the state in long runs. With o = exp(g)·Sᵀq + (k·q)·β·r, all the sums
// of a token are over the old state, and need one barrier.

#include "common/cuda/reduce.cuh"
#include "delta_rule/cuda/kernels.cuh"

namespace paddle_ops {
namespace {

constexpr int kWarpRows = 16, kBlockColumns = 4 * kWarpSize, kMostWarps = kLongestHead / kWarpRows;
using Four = Floats<4>;

struct WarpSums {
  float4 recalled[kWarpSize], asked[kWarpSize];  // Sᵀk and Sᵀq
  float4 dots;                                   // q·q, k·k and k·q
};

// A thread's four columns of the warp's rows.
struct OwnState {
  Four rows[kWarpRows];
  int64_t offset;
  int row_count, columns, width;

  // Calls f(row, its address, whether that is an aligned vector).
  template <typename F>
  __device__ __forceinline__ void for_each_row(float* state, F f) {
    const bool vectors = width % 4 == 0 && is_aligned(state, 16);
    const auto go = [&](bool as_vectors) {
      float* own = state + offset;
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i, own += width) {
        if (i < row_count && columns > 0) f(rows[i], own, as_vectors);
      }
    };
    vectors ? go(true) : go(false);
  }

  __device__ __forceinline__ void read(float* state) {
    for_each_row(state, [&](Four& row, const float* from, bool as_vector) {
      row = as_vector ? widen(load<4>(from))
                      : Four::from([&](int c) { return c < columns ? from[c] : 0.f; });
    });
  }

  __device__ __forceinline__ void write(float* state) {
    for_each_row(state, [&](const Four& row, float* to, bool as_vector) {
      if (as_vector) return store(to, narrow<float>(row));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (c < columns) to[c] = row[c];
      }
    });
  }
};

// Half of a warp holds k for its rows, and the other half q. Lanes 0 and 1 hold g and β.
template <typename T>
struct Token {
  T key, v[4];
  float gate;
};

template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    delta_rule_forward_kernel(const __grid_constant__ DeltaRuleForward args,
                              const Sequences sequences) {
  extern __shared__ WarpSums shared[];  // [2][warps], since tokens alternate
  const int lane = threadIdx.x, warp = threadIdx.y, warps = blockDim.y;
  const int sequence = blockIdx.x / args.value_heads, head = blockIdx.x % args.value_heads;
  const int column = blockIdx.y * kBlockColumns + 4 * lane,
            row = warp * kWarpRows + lane % kWarpRows;
  const Span span = sequences.span(sequence);
  const int64_t start = args.state_offset(sequence, span.first, head);
  OwnState state{{},
                 warp * kWarpRows * args.value_dim + column,
                 args.key_dim - warp * kWarpRows,
                 args.value_dim - column,
                 args.value_dim};
  if (args.initial_state && start >= 0) state.read(args.initial_state.as<float>() + start);

  const auto fetch = [&](int t) {
    const Heads& keys = lane < kWarpRows ? args.k : args.q;
    const T* v = args.v.as<T>() + args.v.offset(t, head) + column;
    Token<T> token{row < args.key_dim ? keys.as<T>()[keys.offset(t, head / args.group()) + row]
                                      : T(0.f)};
#pragma unroll
    for (int c = 0; c < 4; ++c) token.v[c] = c < state.columns ? v[c] : T(0.f);
    token.gate = load_element(lane ? args.beta : args.g, int64_t{t} * args.value_heads + head);
    return token;
  };
#pragma unroll 1
  for (int t = span.first; t <= span.end; ++t) {
    // An empty sequence hands its state on too.
    if (t < span.end) {
      const Token<T> token = fetch(t);
      const float key = float(token.key), other = __shfl_xor_sync(kAllLanes, key, kWarpRows);
      Four recalled{}, asked{};
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        recalled += state.rows[i] * __shfl_sync(kAllLanes, key, i);
        asked += state.rows[i] * __shfl_sync(kAllLanes, other, i);
      }
      WarpSums* sums = shared + t % 2 * warps;
      sums[warp].recalled[lane] = bit_cast<float4>(recalled),
      sums[warp].asked[lane] = bit_cast<float4>(asked);
      const Floats<3> own_dots =
          warp_sum(Floats<3>{other * other, key * key, key * other}, kWarpRows);
      if (lane == 0) sums[warp].dots = {own_dots[0], own_dots[1], own_dots[2]};
      __syncthreads();

      Four dots{};
      recalled = asked = {};
      for (int i = 0; i < warps; ++i) {
        recalled += bit_cast<Four>(sums[i].recalled[lane]), dots += bit_cast<Four>(sums[i].dots);
        if (warp == 0) asked += bit_cast<Four>(sums[i].asked[lane]);
      }
      const float decay = expf(__shfl_sync(kAllLanes, token.gate, 0)),
                  beta = __shfl_sync(kAllLanes, token.gate, 1);
      const float k_norm = inverse_norm(dots[1], args.normalize);
      const Four v = Four::from([&](int c) { return float(token.v[c]); });
      const Four written = (v - recalled * (decay * k_norm)) * (beta * k_norm);
      const Four out = (asked * decay + written * dots[2]) *
                       (inverse_norm(dots[0], args.normalize) * float(args.scale));
      T* o = args.o.as<T>() + (int64_t{t} * args.value_heads + head) * args.value_dim + column;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (warp == 0 && c < state.columns) o[c] = T(start < 0 ? 0.f : out[c]);
      }
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        state.rows[i] = state.rows[i] * decay + written * __shfl_sync(kAllLanes, key, i);
      }
    }
    if (!args.final_state || start < 0 || args.slot_for_each_token == (t == span.end)) continue;
    const int64_t slot = args.slot_for_each_token ? args.state_offset(sequence, t, head) : start;
    if (slot >= 0) state.write(args.final_state.as<float>() + slot);
  }
}

}  // namespace

void forward_general(const DeltaRuleForward& args, const Sequences& sequences, const Gpu& gpu) {
  const int warps = ceil_div(args.key_dim, kWarpRows);
  const Launch shape{
      dim3(int64_t{args.sequences} * args.value_heads, ceil_div(args.value_dim, kBlockColumns)),
      dim3(kWarpSize, warps), 2 * warps * sizeof(WarpSums)};
  dispatch_float(args.v.dtype, [&](auto tag) {
    launch(delta_rule_forward_kernel<typename decltype(tag)::type>, gpu, shape, args, sequences);
  });
}

}  // namespace paddle_ops
