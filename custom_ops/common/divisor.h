// Division by a number that is known ahead, in three instructions instead of twenty or more.
#pragma once

#include <type_traits>

#include "common/maths.h"

namespace paddle_ops {

// Dividends must fit the signed type of the same width.
template <typename Unsigned>
struct BasicDivisor {
  Unsigned value = 1, multiplier = 1;
  int shift = 0;

  BasicDivisor() = default;
  BasicDivisor(int64_t divisor) : value(divisor) {
    while ((Wide{1} << shift) < value) ++shift;
    multiplier = (((Wide{1} << shift) - value) << kBits) / value + 1;
  }

  PADDLE_OPS_INLINE friend Unsigned operator/(Unsigned n, const BasicDivisor& d) {
    return (high_product(n, d.multiplier) + n) >> d.shift;
  }

  PADDLE_OPS_INLINE friend Unsigned operator%(Unsigned n, const BasicDivisor& d) {
    return n - n / d * d.value;
  }

  // Returns the remainder, and leaves the quotient in `number`.
  template <typename Int>
  PADDLE_OPS_INLINE Int take_from(Int& number) const {
    const Unsigned whole = number;
    number = whole / *this;
    return whole - number * value;
  }

 private:
  static constexpr int kBits = 8 * sizeof(Unsigned);
  using Wide = std::conditional_t<kBits == 32, uint64_t, __uint128_t>;

  PADDLE_OPS_INLINE static Unsigned high_product(Unsigned a, Unsigned b) {
#ifdef __CUDA_ARCH__
    if constexpr (kBits == 32) return __umulhi(a, b);
#endif
    return Wide{a} * b >> kBits;
  }
};

using Divisor = BasicDivisor<uint32_t>;
using LongDivisor = BasicDivisor<uint64_t>;

}  // namespace paddle_ops
