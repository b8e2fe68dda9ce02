// How one piece is read and written.
#pragma once

#include "channel_norm/schedule.cuh"

namespace paddle_ops {

// A hint for L2, on whether the data will be wanted again.
struct CachePolicy {
  uint64_t bits;

  __device__ __forceinline__ explicit CachePolicy(bool evict_first) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    bits = evict_first ? first : normal;
  }
};

// To an address in shared memory. The max changes nothing, but keeps ptxas from splitting the
// address into a register and a uniform one: with a hint, 13.0 encodes that as an illegal
// instruction.
__device__ __forceinline__ void copy_piece(uint32_t to, const void* from, CachePolicy policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(max(to, threadIdx.x)),
      "l"(from), "l"(policy.bits)
      : "memory");
}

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

template <typename T, int kVector>
__device__ __forceinline__ void store_whole(T* to, const Packed<T, kVector>& packed,
                                            CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
               "r"(packed.words[0]), "r"(packed.words[1]), "r"(packed.words[2]),
               "r"(packed.words[3]), "l"(policy.bits));
}

template <typename Tile, typename T, int kVector>
__device__ __forceinline__ void store_piece(T* to, Piece piece, const Packed<T, kVector>& packed,
                                            CachePolicy policy) {
  if (Tile::kAligned && piece.end - piece.begin == kVector) {
    return store_whole(to + piece.offset, packed, policy);
  }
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
