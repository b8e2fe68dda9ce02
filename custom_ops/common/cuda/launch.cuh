// Dispatch from run-time values to kernel variants, and checked launches.
#pragma once

#include <cuda_runtime.h>

#include "common/cuda/vector.cuh"
#include "common/error.h"
#include "common/gpu.h"

// Put the bodies of Hopper-only kernels under this, and launch them only if gpu.hopper.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PADDLE_OPS_HOPPER_CODE 1
#else
#define PADDLE_OPS_HOPPER_CODE 0
#endif

namespace paddle_ops {

constexpr int64_t kMaxBlocks = 0x7fffffff;  // along x; the other axes stop at 65,535

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail<RuntimeError>("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

// Calls f(Tag<Half, BFloat16 or float>).
template <typename F>
void dispatch_float(DType dtype, F&& f) {
  if (dtype == DType::kFloat16) return f(Tag<Half>());
  if (dtype == DType::kBFloat16) return f(Tag<BFloat16>());
  return f(Tag<float>());
}

// Calls f(Tag<Half or BFloat16>).
template <typename F>
void dispatch_half(DType dtype, F&& f) {
  dtype == DType::kFloat16 ? f(Tag<Half>()) : f(Tag<BFloat16>());
}

// Calls f(Tag<T>, std::integral_constant<int, N>): N elements are a vector, or else N is one.
template <typename F>
void dispatch_vectors(DType dtype, bool in_vectors, F&& f) {
  dispatch_float(dtype, [&](auto tag) {
    constexpr int kLength = kVectorLength<typename decltype(tag)::type>;
    in_vectors ? f(tag, std::integral_constant<int, kLength>())
               : f(tag, std::integral_constant<int, 1>());
  });
}

// Calls f(std::true_type or std::false_type).
template <typename F>
void dispatch_bool(bool value, F&& f) {
  value ? f(std::true_type()) : f(std::false_type());
}

// Calls f(std::integral_constant<int, V>) for the listed V that equals `value`.
template <int... kValues, typename F>
void dispatch_int(int value, F&& f) {
  if (!((value == kValues && (f(std::integral_constant<int, kValues>()), true)) || ...)) {
    fail<RuntimeError>("no kernel variant was compiled for ", value);
  }
}

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  int cluster = 1;           // blocks along x; more than one needs gpu.hopper
  bool cooperative = false;  // all blocks are resident at once, or the launch fails
};

namespace detail {
void launch(const void* kernel, const Gpu& gpu, const Launch& shape, void** arguments);
int resident_blocks(const void* kernel, const Gpu& gpu, const Launch& shape);
}  // namespace detail

// Launches on the call's stream, and raises the kernel's shared-memory and cluster limits as
// needed. An empty grid launches nothing.
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Gpu& gpu, const Launch& shape,
            typename Tag<Parameters>::type... arguments) {
  void* addresses[] = {&arguments...};
  detail::launch(reinterpret_cast<const void*>(kernel), gpu, shape, addresses);
}

// How many such blocks the whole device holds at once, whatever shape.grid is. Remembered.
template <typename... Parameters>
int resident_blocks(void (*kernel)(Parameters...), const Gpu& gpu, const Launch& shape) {
  return detail::resident_blocks(reinterpret_cast<const void*>(kernel), gpu, shape);
}

}  // namespace paddle_ops
