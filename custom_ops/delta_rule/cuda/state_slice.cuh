// The parts of the general backward. A warp keeps 16 columns of one head's state in registers, and
// walks through the tokens with no barrier. Four lanes lie across the columns, and eight down.
#pragma once

#include "common/cuda/reduce.cuh"
#include "delta_rule/cuda/kernels.cuh"

namespace paddle_ops {

constexpr int kSliceColumns = 16, kSliceWarps = 4;
using Four = Floats<4>;

// Which slice a warp has. threadIdx.x is the lane.
struct SlicePlace {
  int sequence, head;
  int column, columns;  // this thread's first, and how many of its four exist

  static Launch shape(const DeltaRule& args, int width) {
    const int64_t warps =
        int64_t{args.sequences} * args.value_heads * ceil_div(width, kSliceColumns);
    return {dim3(ceil_div(warps, kSliceWarps)), dim3(kWarpSize, kSliceWarps)};
  }

  // In the last block, the sequence may not exist.
  __device__ __forceinline__ SlicePlace(const DeltaRule& args, int width) {
    const unsigned warp = blockIdx.x * kSliceWarps + threadIdx.y,
                   slices = ceil_div(width, kSliceColumns);
    sequence = warp / slices / args.value_heads, head = warp / slices % args.value_heads;
    column = warp % slices * kSliceColumns + threadIdx.x % 4 * 4, columns = width - column;
  }
};

// A token's elements on their way from memory: those of this thread's columns, or its share of a
// vector that runs down the slice.
template <typename T, int N>
struct Fetched {
  T values[N];

  __device__ __forceinline__ float operator[](int i) const { return float(values[i]); }
  __device__ __forceinline__ Floats<N> widened() const {
    return Floats<N>::from([&](int i) { return float(values[i]); });
  }
};

template <typename T>
__device__ __forceinline__ Fetched<T, 4> fetch_across(const T* row, const SlicePlace& place) {
  Fetched<T, 4> fetched;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fetched.values[i] = i < place.columns ? row[place.column + i] : T(0.f);
  return fetched;
}

template <typename T>
__device__ __forceinline__ void store_across(T* row, const SlicePlace& place, const Four& values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (threadIdx.x < 4 && i < place.columns) row[place.column + i] = T(values[i]);
  }
}

template <int kRows, typename T>
__device__ __forceinline__ Fetched<T, kRows / kWarpSize> fetch_down(const T* vector, int length) {
  Fetched<T, kRows / kWarpSize> fetched;
#pragma unroll
  for (int i = 0; i < kRows / kWarpSize; ++i) {
    const int row = i * kWarpSize + threadIdx.x;
    fetched.values[i] = row < length ? vector[row] : T(0.f);
  }
  return fetched;
}

// A vector that runs down the slice, in the warp's shared memory.
template <int kRows>
struct alignas(16) Down {
  float values[kRows];

  __device__ __forceinline__ void set(const Floats<kRows / kWarpSize>& own) {
#pragma unroll
    for (int i = 0; i < kRows / kWarpSize; ++i) values[i * kWarpSize + threadIdx.x] = own[i];
  }

  __device__ __forceinline__ float dot(const Down& other) const {
    float own = 0;
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize)
      own += values[i + threadIdx.x] * other.values[i + threadIdx.x];
    return warp_sum(own);
  }

  // Returns the inverse norm.
  __device__ __forceinline__ float set_normalized(const Floats<kRows / kWarpSize>& own,
                                                  bool normalize, float scale) {
    const float inverse = inverse_norm(warp_sum(sum(own * own)), normalize);
    set(own * (inverse * scale));
    return inverse;
  }
};

template <int kRows>
struct StateSlice {
  static constexpr int kOwnRows = kRows / 8;
  Four rows[kOwnRows];

  __device__ __forceinline__ static int row_of(int i) {
    return i / 4 * kWarpSize + threadIdx.x / 4 * 4 + i % 4;
  }

  // Zeros if `state` is null. If `transposed`, the slice's columns are the state's rows.
  __device__ __forceinline__ void read(const float* state, int length, int width,
                                       const SlicePlace& place, bool transposed = false) {
    const int down = transposed ? 1 : width, across = transposed ? length : 1;
    const float* own = state + place.column * across;
    if (!state || place.columns <= 0) length = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      rows[i] = Four::from([&](int c) {
        return row_of(i) < length && c < place.columns ? own[row_of(i) * down + c * across] : 0.f;
      });
    }
  }

  __device__ __forceinline__ void write(float* state, int length, int width,
                                        const SlicePlace& place) const {
#pragma unroll
    for (int i = 0; i < 4 * kOwnRows; ++i) {
      if (row_of(i / 4) < length && i % 4 < place.columns)
        state[row_of(i / 4) * width + place.column + i % 4] = rows[i / 4][i % 4];
    }
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (Four& row : rows) row *= factor;
  }

  // S += x ⊗ y.
  __device__ __forceinline__ void add(const Down<kRows>& x, const Four& y) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) rows[i] += y * x.values[row_of(i)];
  }

  // Σ term(i) over the rows of the whole slice.
  template <typename F>
  __device__ __forceinline__ static Four sum_down(F term) {
    Four sums{};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sums += term(i);
    return Four::from([&](int c) { return warp_sum_strided<4>(sums[c]); });
  }

  // Sᵀx.
  __device__ __forceinline__ Four dot(const Down<kRows>& x) const {
    return sum_down([&](int i) { return rows[i] * x.values[row_of(i)]; });
  }
};

// Calls step(token, fetch(token), decay, beta) for each token, fetching one ahead. Each lane holds
// the gates of one of the next 32.
template <bool kBackwards, typename Fetch, typename Step>
__device__ __forceinline__ void walk(const DeltaRule& args, Span span, int head, Fetch fetch,
                                     Step step) {
  const int length = span.end - span.first;
  const auto token = [&](int i) {
    return kBackwards ? span.end - 1 - min(i, length - 1) : span.first + min(i, length - 1);
  };
  if (length <= 0) return;
  auto upcoming = fetch(token(0));
  float g, beta;
#pragma unroll 1
  for (int i = 0; i < length; ++i) {
    if (i % kWarpSize == 0) {
      const int64_t at = int64_t{token(i + threadIdx.x)} * args.value_heads + head;
      g = load_element(args.g, at), beta = load_element(args.beta, at);
    }
    const auto fetched = upcoming;
    if (i + 1 < length) upcoming = fetch(token(i + 1));
    __syncwarp();
    step(token(i), fetched, expf(__shfl_sync(kAllLanes, g, i)), __shfl_sync(kAllLanes, beta, i));
  }
}

// Calls f(Tag<T>, std::integral_constant<int, rows>), with enough rows for `length`.
template <typename F>
void dispatch_slice(DType dtype, int length, F&& f) {
  dispatch_float(dtype, [&](auto tag) {
    dispatch_int<128, kLongestHead>(round_up(length, 128), [&](auto rows) { f(tag, rows); });
  });
}

// A token's q and k, which run down the slice, and its v, which runs across.
template <typename T, int kRows>
struct TokenInputs {
  Fetched<T, kRows / kWarpSize> q, k;
  Fetched<T, 4> v;

  __device__ __forceinline__ static TokenInputs of(const DeltaRule& args, int token,
                                                   const SlicePlace& place) {
    const int key_head = place.head / args.group();
    return {fetch_down<kRows>(args.q.as<T>() + args.q.offset(token, key_head), args.key_dim),
            fetch_down<kRows>(args.k.as<T>() + args.k.offset(token, key_head), args.key_dim),
            fetch_across(args.v.as<T>() + args.v.offset(token, place.head), place)};
  }

  // Returns the inverse norms of q and k.
  __device__ __forceinline__ float2 share(const DeltaRule& args, Down<kRows>& to_q,
                                          Down<kRows>& to_k) const {
    const float2 inverses{to_q.set_normalized(q.widened(), args.normalize, args.scale),
                          to_k.set_normalized(k.widened(), args.normalize, 1)};
    __syncwarp();
    return inverses;
  }
};

}  // namespace paddle_ops
