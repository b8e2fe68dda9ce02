// Accesses with no branches, for kernels of two or three microseconds. Their time goes on waiting
// for instructions, arguments and one round of loads.
#pragma once

#include "common/cuda/vector.cuh"

namespace paddle_ops {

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
