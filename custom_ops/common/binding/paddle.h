// Paddle's headers, and all that differs between its versions in C++.
#pragma once

#include <sys/mman.h>

// Tensor::stream() needs PADDLE_WITH_CUDA. The other headers would then want cuDNN's and cuBLAS's.
#ifdef PADDLE_OPS_WITH_CUDA
#define PADDLE_WITH_CUDA
#endif
#include "paddle/phi/api/include/tensor.h"
#undef PADDLE_WITH_CUDA

#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"
#include "paddle/utils/pybind.h"
//
#include "common/error.h"

namespace paddle_ops {

using paddle::Tensor;

constexpr bool kNativeFp8 = PADDLE_OPS_PADDLE_MAJOR >= 3;

constexpr std::pair<DType, phi::DataType> kPaddleDTypes[] = {
    {DType::kBFloat16, phi::DataType::BFLOAT16},
    {DType::kFloat16, phi::DataType::FLOAT16},
    {DType::kFloat32, phi::DataType::FLOAT32},
    {DType::kFloat64, phi::DataType::FLOAT64},
#if PADDLE_OPS_PADDLE_MAJOR >= 3
    {DType::kFloat8E4M3, phi::DataType::FLOAT8_E4M3FN},
    {DType::kFloat8E5M2, phi::DataType::FLOAT8_E5M2},
#endif
    {DType::kUInt8, phi::DataType::UINT8},
    {DType::kInt8, phi::DataType::INT8},
    {DType::kInt16, phi::DataType::INT16},
    {DType::kInt32, phi::DataType::INT32},
    {DType::kInt64, phi::DataType::INT64},
    {DType::kBool, phi::DataType::BOOL},
    {DType::kComplex64, phi::DataType::COMPLEX64},
    {DType::kComplex128, phi::DataType::COMPLEX128},
};

inline DType from_paddle(phi::DataType dtype, const char* name) {
  for (const auto& [ours, theirs] : kPaddleDTypes) {
    if (theirs == dtype) return ours;
  }
  fail<TypeError>(name, " has the unsupported dtype ", phi::DataTypeToString(dtype));
}

inline phi::DataType to_paddle(DType dtype) {
  for (const auto& [ours, theirs] : kPaddleDTypes) {
    if (ours == dtype) return theirs;
  }
  fail<TypeError>("this version of Paddle has no ", dtype);
}

// Filling a large new CPU tensor is mostly page faults, so ask for huge pages, as NumPy does.
inline void advise_huge_pages(void* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = round_up(start, kHugePage);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

// Paddle makes the DenseTensor, since that class's size depends on how Paddle was built.
inline Tensor new_tensor(const std::vector<int64_t>& shape, DType dtype, const phi::Place& place) {
  const bool empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  if (!empty) return paddle::experimental::empty(shape, to_paddle(dtype), place);
  // Paddle 2.6 refuses a result that has no memory, so an empty one gets some.
  const Tensor tensor = paddle::experimental::empty({1}, to_paddle(dtype), place);
  static_cast<phi::DenseTensor&>(*tensor.impl()).Resize(common::make_ddim(shape));
  return tensor;
}

}  // namespace paddle_ops
