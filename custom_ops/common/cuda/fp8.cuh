// fp8 vectors: store(y, encode(values)), with `const Fp8Encoder encode(output)` made once a thread.
#pragma once

#include "common/cuda/vector.cuh"
#include "common/fp8.h"

// Ada's conversion instructions came with CUDA 12.1.
#if __CUDA_ARCH__ >= 900 || \
    (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
#define PADDLE_OPS_FP8_INSTRUCTIONS 1
#else
#define PADDLE_OPS_FP8_INSTRUCTIONS 0
#endif

namespace paddle_ops {

template <int N>
using Codes = Packed<uint8_t, N>;

template <int N>
__device__ __forceinline__ uint8_t code_at(const Codes<N>& codes, int i) {
  return __byte_perm(codes.words[i / 4], 0, 0x4440 + i % 4);
}

// codes_from<N>([&](int i) { return ...; })
template <int N, typename F>
__device__ __forceinline__ Codes<N> codes_from(F&& code) {
  Codes<N> codes = {};
#pragma unroll
  for (int i = 0; i < N; ++i) codes.words[i / 4] += uint32_t{code(i)} << i % 4 * 8;
  return codes;
}

template <Fp8Format kFormat, int N>
__device__ __forceinline__ Floats<N> decode(const Codes<N>& codes) {
  Packed<Half, N> halves;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const uint32_t word = codes.words[i / 4];
    uint32_t pair;
    if constexpr (kFormat == Fp8Format::kE5M2) {
      pair = __byte_perm(word, 0, i % 4 ? 0x3424 : 0x1404);  // the upper byte of a float16
    } else {
#if PADDLE_OPS_FP8_INSTRUCTIONS
      uint16_t low, high;
      asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(i % 4 ? high : low));
#else
      // In a float16's fields, the bits stand for 1/256 of their value. NaN needs one bit more.
      const uint32_t upper = __byte_perm(word, 0, i % 4 ? 0x3424 : 0x1404);
      const uint32_t fields = upper >> 1 & 0x3f803f80, nan = (fields + 0x00800080) & 0x40004000;
      const __half2 small = bit_cast<__half2>((upper & 0x80008000) | fields | nan);
      pair = bit_cast<uint32_t>(__hmul2(small, __float2half2_rn(256.f)));
#endif
    }
    halves.words[i / 2] = pair;
  }
  return widen(halves);
}

// Divides by the scale and rounds. All its branches but one are uniform.
class Fp8Encoder {
 public:
  __device__ __forceinline__ explicit Fp8Encoder(const Fp8Output& output)
      : format_(output.format), saturate_(output.saturate) {
    const float scale = output.divisor();
    tiny_scale_ = fabsf(scale) < 0x1p-126f;
    asm("rcp.approx.f32 %0, %1;" : "=f"(inverse_scale_) : "f"(tiny_scale_ ? scale * kLift : scale));
  }

  template <int N>
  __device__ __forceinline__ Codes<N> operator()(Floats<N> values) const {
    values *= inverse_scale_;
    if (tiny_scale_) values = values * kLift;
    return format_ == Fp8Format::kE4M3 ? round<Fp8Format::kE4M3>(values)
                                       : round<Fp8Format::kE5M2>(values);
  }

  // Only rounds.
  template <int N>
  __device__ __forceinline__ static Codes<N> e4m3(const Floats<N>& values) {
    return Fp8Encoder().round<Fp8Format::kE4M3>(values);
  }

 private:
  Fp8Encoder() = default;

  // The inverse of a subnormal scale may overflow, so it is applied in two steps.
  static constexpr float kLift = 0x1p24f;

#if PADDLE_OPS_FP8_INSTRUCTIONS
  // In one block, which spares the masking of each pair.
#define PADDLE_OPS_CONVERT_FOUR(type) \
  asm("{ .reg .b16 low, high;"        \
      "cvt.rn.satfinite." type        \
      "x2.f32 low, %2, %1;"           \
      "cvt.rn.satfinite." type        \
      "x2.f32 high, %4, %3;"          \
      "mov.b32 %0, {low, high}; }"    \
      : "=r"(word)                    \
      : "f"(a), "f"(b), "f"(c), "f"(d))

  template <Fp8Format kFormat>
  __device__ __forceinline__ static uint32_t saturated(float a, float b, float c, float d) {
    uint32_t word;
    if constexpr (kFormat == Fp8Format::kE4M3) {
      PADDLE_OPS_CONVERT_FOUR("e4m3");
    } else {
      PADDLE_OPS_CONVERT_FOUR("e5m2");
    }
    return word;
  }
#undef PADDLE_OPS_CONVERT_FOUR

  template <Fp8Format kFormat, int N>
  __device__ __forceinline__ Codes<N> round(const Floats<N>& values) const {
    Codes<N> codes;
    uint32_t carries = 0;  // a byte's top bit says that some code reached the largest e5m2
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const uint32_t word = saturated<kFormat>(values[i], values[(i + 1) % N], values[(i + 2) % N],
                                               values[(i + 3) % N]);
      codes.words[i / 4] = word;
      carries |= (word & 0x7f7f7f7f) + (0x80 - kLargestE5M2) * 0x01010101;
    }
    // The instruction always saturates. Infinity is the next code, from half a step further on.
    if (kFormat == Fp8Format::kE5M2 && !saturate_ && (carries & 0x80808080)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (fabsf(values[i]) >= 61440.f) codes.words[i / 4] += 1 << i % 4 * 8;
      }
    }
    return codes;
  }
#else
  template <Fp8Format kFormat, int N>
  __device__ __forceinline__ Codes<N> round(const Floats<N>& values) const {
    return codes_from<N>([&](int i) { return encode_fp8(values[i], kFormat, saturate_); });
  }
#endif

  Fp8Format format_;
  bool saturate_;
  bool tiny_scale_;
  float inverse_scale_;
};

}  // namespace paddle_ops
