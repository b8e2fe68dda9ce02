// The activation and its gradient on one vector, for the general and the fused kernels.
#pragma once

#include "common/cuda/vector.cuh"
#include "moe/args.h"

namespace paddle_ops {

template <typename T, int N>
struct GatedVector {
  Packed<T, N> gate, up;

  __device__ __forceinline__ static GatedVector at(const GatedRows& rows, int64_t row, int column) {
    const int64_t i = row * rows.stride + column;
    return {load<N>(rows.gate.as<T>() + i), load<N>(rows.up.as<T>() + i)};
  }

  __device__ __forceinline__ void store_at(const GatedRows& rows, int64_t row, int column) const {
    store(rows.gate.as<T>() + row * rows.stride + column, gate);
    store(rows.up.as<T>() + row * rows.stride + column, up);
  }

  __device__ __forceinline__ void activate(const Activate& step, int64_t row, int column) const {
    const Floats<N> g = widen(gate), u = widen(up);
    const float limit = step.limit;
    const auto values =
        Floats<N>::from([&](int i) { return SwiGlu<float>(g[i], u[i], limit).value; });
    store(step.activated.as<T>() + row * step.width + column, narrow<T>(values));
  }

  // Returns this vector's share of the row's dot product.
  __device__ __forceinline__ float backward(const ActivateBackward& step, int64_t row, int column,
                                            const Floats<N>& d, float weight) const {
    const Floats<N> g = widen(gate), u = widen(up);
    const float limit = step.limit;
    Floats<N> dgate, dup, weighted;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const SwiGlu<float> glu(g[i], u[i], limit);
      dgate[i] = weight * d[i] * glu.gate_slope;
      dup[i] = weight * d[i] * glu.up_slope;
      weighted[i] = weight * glu.value;
      dot += d[i] * glu.value;
    }
    GatedVector{narrow<T>(dgate), narrow<T>(dup)}.store_at(step.dinner, row, column);
    store(step.activated.as<T>() + row * step.width + column, narrow<T>(weighted));
    return dot;
  }
};

}  // namespace paddle_ops
