// Element types, independent of Paddle and CUDA.
#pragma once

#include <cstdint>

#include "common/maths.h"

namespace paddle_ops {

// Saved programs hold these numbers: add new ones at the end.
enum class DType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kComplex64,
  kComplex128,
};

PADDLE_OPS_INLINE constexpr int size_of(DType dtype) {
  // One hexadecimal digit a dtype, the last first, holds log2 of its size. A switch would put a
  // tree of branches into every kernel that offsets a Buffer.
  return 1 << (0x43032100003211 >> 4 * static_cast<int>(dtype) & 0xf);
}

static_assert(size_of(DType::kBFloat16) == 2 && size_of(DType::kFloat32) == 4 &&
              size_of(DType::kFloat64) == 8 && size_of(DType::kInt8) == 1 &&
              size_of(DType::kInt32) == 4 && size_of(DType::kInt64) == 8 &&
              size_of(DType::kComplex128) == 16);

inline const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {
      "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "uint8",
      "int8",    "int16",    "int32",   "int64",   "bool",          "complex64",   "complex128"};
  return kNames[static_cast<int>(dtype)];
}

// The dtype of arithmetic and of statistics.
constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Memory whose element type is known at run time. Null stands for an absent argument.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  PADDLE_OPS_INLINE explicit operator bool() const { return data != nullptr; }

  template <typename T>
  PADDLE_OPS_INLINE T* as() const {
    return static_cast<T*>(data);
  }

  // Absent stays absent.
  PADDLE_OPS_INLINE Buffer operator+(int64_t elements) const {
    return {data ? as<char>() + elements * size_of(dtype) : nullptr, dtype};
  }

  // One element of an int32 or int64 buffer.
  PADDLE_OPS_INLINE int64_t index_at(int64_t i) const {
    return dtype == DType::kInt32 ? as<int32_t>()[i] : as<int64_t>()[i];
  }
};

// What dispatch hands to a generic lambda: `using T = typename decltype(tag)::type`.
template <typename T>
struct Tag {
  using type = T;
};

}  // namespace paddle_ops
