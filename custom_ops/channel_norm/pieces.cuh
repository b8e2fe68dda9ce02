// How one piece is read and written.
#pragma once

#include "channel_norm/schedule.cuh"
#include "common/cuda/cache_policy.cuh"

namespace paddle_ops {

// A thread sums deviations from one of its values. The median of three is never a lone outlier,
// about which the squares would cancel.
__device__ __forceinline__ float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// Of a piece's first values.
template <int kVector>
__device__ __forceinline__ float median(Piece piece, const Floats<kVector>& x) {
  float a = 0, b = 0, c = 0;
#pragma unroll
  for (int i = kVector - 1; i >= 0; --i) {
    if (!piece.has(i)) continue;
    const bool last = i == piece.end - 1;
    c = last ? x[i] : b;
    b = last ? x[i] : a;
    a = x[i];
  }
  return median(a, b, c);
}

// Part of a vector, with a bit for each element that counts.
struct MaskedPiece {
  int64_t offset;
  uint32_t mask;

  __device__ bool has(int i) const { return mask & 1u << i; }
  __device__ bool is_whole(int) const { return false; }
};

template <typename T, typename AnyPiece, int kVector>
__device__ __forceinline__ void store_piece(T* to, AnyPiece piece, const Packed<T, kVector>& packed,
                                            CachePolicy policy) {
  if (piece.is_whole(kVector)) return store(to + piece.offset, packed, policy);
  using Word = typename Packed<T, 1>::Word;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const Word word = packed.words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    if (piece.has(i)) store(to + piece.offset + i, Packed<T, 1>{word});
  }
}

// Both loads are issued before either is waited for, which load_element's branches would prevent.
__device__ __forceinline__ void load_parameters(Channel<float>& channel, Buffer weight, Buffer bias,
                                                int64_t index) {
  const auto bits = [&](Buffer from) -> uint32_t {
    if (!from) return 0;
    return from.dtype == DType::kFloat32 ? __ldg(from.as<uint32_t>() + index)
                                         : __ldg(from.as<uint16_t>() + index);
  };
  const auto value = [](Buffer from, uint32_t word) {
    const float wide = __uint_as_float(from.dtype == DType::kBFloat16 ? word << 16 : word);
    return from.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(word)) : wide;
  };
  const uint32_t weight_bits = bits(weight), bias_bits = bits(bias);
  channel.weight = weight ? value(weight, weight_bits) : 1;
  channel.bias = value(bias, bias_bits);
}

}  // namespace paddle_ops
