// Global accesses that the compiler can neither put behind branches nor take apart. They matter
// most in kernels of two or three microseconds, which wait for instructions and one round of loads.
#pragma once

#include "common/cuda/vector.cuh"

namespace paddle_ops {

// The same address, which the compiler cannot work out anew. Where it has to untangle 64-bit
// offsets, it may do that for each element, and split a store() into words.
template <typename T>
__device__ __forceinline__ T* settled(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Loads of this kind keep their place, so none is put off until its value is needed.
template <typename T>
__device__ __forceinline__ float load_now_if(bool wanted, const T* from, float otherwise) {
  Packed<T, 1> packed = narrow<T>(Floats<1>{otherwise});
  if constexpr (sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.cta.global.b32 %0, [%1]; }"
                 : "+r"(packed.words[0])
                 : "l"(from), "r"(int{wanted}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.cta.global.b16 %0, [%1]; }"
                 : "+h"(packed.words[0])
                 : "l"(from), "r"(int{wanted}));
  }
  return widen(packed)[0];
}

#define PADDLE_OPS_STORE_IF(type_and_operands, ...)                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global" type_and_operands \
               "; }" ::"l"(to),                                                       \
               "r"(int{wanted}), __VA_ARGS__)

// A branch would make each store wait for the other's arithmetic.
template <typename T, int N>
__device__ __forceinline__ void store_if(bool wanted, T* to, const Floats<N>& values) {
  const Packed<T, N> packed = narrow<T>(values);
  const auto& words = packed.words;
  if constexpr (sizeof(packed) == 16) {
    PADDLE_OPS_STORE_IF(".v4.b32 [%0], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]),
                        "r"(words[2]), "r"(words[3]));
  } else if constexpr (sizeof(packed) == 8) {
    PADDLE_OPS_STORE_IF(".v2.b32 [%0], {%2, %3}", "r"(words[0]), "r"(words[1]));
  } else if constexpr (sizeof(packed) == 4) {
    PADDLE_OPS_STORE_IF(".b32 [%0], %2", "r"(words[0]));
  } else {
    PADDLE_OPS_STORE_IF(".b16 [%0], %2", "h"(words[0]));
  }
}

#undef PADDLE_OPS_STORE_IF

}  // namespace paddle_ops
