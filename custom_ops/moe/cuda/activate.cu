// The activation and its gradient as passes of their own, for any dtype, width and device. A warp
// takes a row.

#include "common/cuda/warp_rows.cuh"
#include "moe/cuda/activate.cuh"

namespace paddle_ops {
namespace {

template <typename T, int N>
__global__ void activate_kernel(const Activate step) {
  const int64_t row = own_row();
  if (row >= step.rows) return;
  for (int i = threadIdx.x * N; i < step.width; i += kWarpSize * N) {
    GatedVector<T, N>::at(step.inner, row, i).activate(step, row, i);
  }
}

template <typename T, int N>
__global__ void activate_backward_kernel(const ActivateBackward step) {
  const int64_t row = own_row();
  if (row >= step.rows) return;
  const float weight = step.row_weights.as<float>()[row];
  float dot = 0;
  for (int i = threadIdx.x * N; i < step.width; i += kWarpSize * N) {
    const Floats<N> d = widen(load<N>(step.dactivated.as<T>() + row * step.width + i));
    dot += GatedVector<T, N>::at(step.inner, row, i).backward(step, row, i, d, weight);
  }
  dot = warp_sum(dot);
  if (threadIdx.x == 0) step.dots.as<float>()[row] = dot;
}

__global__ void sum_dots_kernel(const SumDots step) {
  const int choice = blockIdx.x * blockDim.x + threadIdx.x;
  if (choice >= step.choices) return;
  const int64_t row = step.positions[choice];
  float dot = 0;
  for (int i = 0; row >= 0 && i < step.parts; ++i)
    dot += step.dots.as<float>()[row * step.parts + i];
  store_element(step.dweights, choice, dot);
}

bool in_vectors(const Activate& step) {
  return step.width * size_of(step.activated.dtype) % 16 == 0;
}

}  // namespace

void run_gpu(const Activate& step, const Gpu& gpu) {
  dispatch_vectors(step.activated.dtype, in_vectors(step), [&](auto tag, auto n) {
    launch(activate_kernel<typename decltype(tag)::type, n()>, gpu, warp_for_each(step.rows), step);
  });
}

void run_gpu(const ActivateBackward& step, const Gpu& gpu) {
  dispatch_vectors(step.activated.dtype, in_vectors(step), [&](auto tag, auto n) {
    launch(activate_backward_kernel<typename decltype(tag)::type, n()>, gpu,
           warp_for_each(step.rows), step);
  });
}

void run_gpu(const SumDots& step, const Gpu& gpu) {
  constexpr int kThreads = 256;
  launch(sum_dots_kernel, gpu, {dim3(ceil_div(step.choices, kThreads)), kThreads}, step);
}

}  // namespace paddle_ops
