// Reads rows of a table, on the device or across the bus from pinned memory, and moves the slots of
// a pool. A thread takes vectors of several rows at once, or single elements if rows are unaligned.
//
// Random rows of a large host table miss the address cache, which halves the bus's rate. So many of
// them are first sorted into ranges of the table, and read in that order.

#include <algorithm>

#include "common/cuda/fp8.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/predicated.cuh"
#include "common/cuda/reduce.cuh"
#include "common/divisor.h"
#include "engram/args.h"

namespace paddle_ops {
namespace {

constexpr int kMostThreads = 1024, kAtOnce = 4;

template <int N>
__device__ __forceinline__ void store_as(Buffer to, int64_t i, const Floats<N>& values) {
  if (to.dtype == DType::kFloat16) return store(to.as<Half>() + i, narrow<Half>(values));
  if (to.dtype == DType::kBFloat16) return store(to.as<BFloat16>() + i, narrow<BFloat16>(values));
  store(to.as<float>() + i, narrow<float>(values));
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads)
    lookup_kernel(const __grid_constant__ Lookup step, const LongDivisor vectors,
                  const int* order) {
  const int threads = blockDim.x;
  constexpr bool kCodes = sizeof(T) == 1;
  const int64_t total = step.count * vectors.value;
  for (int64_t first = int64_t{blockIdx.x} * kAtOnce * threads + threadIdx.x; first < total;
       first += int64_t{gridDim.x} * kAtOnce * threads) {
    int64_t places[kAtOnce], rows[kAtOnce];
    int columns[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      places[i] = min(first + i * threads, total - 1);
      columns[i] = vectors.take_from(places[i]) * N;
    }
#pragma unroll
    for (int i = 0; order && i < kAtOnce; ++i) places[i] = order[places[i]];
    const auto read_rows = [&](const auto* from) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) rows[i] = from[places[i]];
    };
    step.rows.dtype == DType::kInt32 ? read_rows(step.rows.as<int32_t>())
                                     : read_rows(step.rows.as<int64_t>());
    bool wanted[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      wanted[i] = first + i * threads < total &&
                  !(step.known_rows && step.known_rows.index_at(places[i]) == rows[i]);
    }
    Packed<T, N> values[kAtOnce] = {};
    float scales[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = uint64_t(rows[i]) < step.table_rows && wanted[i];
      const T* from =
          step.table.as<T>() + rows[i] * step.table_stride + columns[i] * step.table_step;
      values[i] = load_or_zero<N>(exists, from);
      if (kCodes && exists) {
        scales[i] = step.scales[rows[i] * step.scales_stride +
                                columns[i] / kLookupBlock * step.scales_step];
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (!wanted[i]) continue;
      if constexpr (kCodes) {
        store_as(step.out, places[i] * step.width + columns[i],
                 decode<Fp8Format::kE4M3>(values[i]) * scales[i]);
      } else {
        store_as(step.out, places[i] * step.width + columns[i], widen(values[i]));
      }
    }
  }
}

constexpr int kRanges = kMostThreads;

struct Ranges {
  int sizes[kRanges], filled[kRanges];
};

__device__ __forceinline__ int range_of(const Lookup& step, int i, const LongDivisor& range_rows) {
  const uint64_t row = step.rows.index_at(i);
  return row < step.table_rows ? row / range_rows : 0;
}

__global__ void count_ranges_kernel(const __grid_constant__ Lookup step,
                                    const LongDivisor range_rows, Ranges* ranges) {
  const int i = blockIdx.x * kRanges + threadIdx.x;
  if (i < step.count) atomicAdd(&ranges->sizes[range_of(step, i, range_rows)], 1);
}

// The order within a range varies from run to run, which no result shows.
__global__ void __launch_bounds__(kRanges)
    order_kernel(const __grid_constant__ Lookup step, const LongDivisor range_rows, Ranges* ranges,
                 int* order) {
  __shared__ int starts[kRanges], warp_ends[kWarpSize];
  const int size = ranges->sizes[threadIdx.x], end = warp_prefix_sum(size),
            warp = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == kWarpSize - 1) warp_ends[warp] = end;
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize;
  starts[threadIdx.x] =
      __reduce_add_sync(kAllLanes, lane < warp ? warp_ends[lane] : 0) + end - size;
  __syncthreads();
  const int i = blockIdx.x * kRanges + threadIdx.x;
  if (i >= step.count) return;
  const int range = range_of(step, i, range_rows);
  order[starts[range] + atomicAdd(&ranges->filled[range], 1)] = i;
}

const int* order_by_range(const Lookup& step, const Gpu& gpu) {
  Ranges* ranges = gpu.scratch<Ranges>(1);
  int* order = gpu.scratch<int>(step.count);
  const Launch shape{dim3(ceil_div(step.count, kRanges)), kRanges};
  const int64_t range_rows = ceil_div(step.table_rows, kRanges);
  zero_gpu(gpu, ranges, sizeof(Ranges));
  launch(count_ranges_kernel, gpu, shape, step, range_rows, ranges);
  launch(order_kernel, gpu, shape, step, range_rows, ranges, order);
  return order;
}

template <int kBytes>
__global__ void move_slots_kernel(const MoveSlots step, const LongDivisor vectors) {
  int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t byte = vectors.take_from(row) * kBytes;
  if (row >= step.count) return;
  const uint64_t slot = step.slots.index_at(row);
  char *own = step.rows + row * step.bytes + byte, *kept = step.pool + slot * step.bytes + byte;
  if (!step.writes_pool) return store(own, load_or_zero<kBytes>(slot < step.slot_count, kept));
  if (slot < step.slot_count) store(kept, load<kBytes>(own));
}

}  // namespace

void run_gpu(const MoveSlots& step, const Gpu& gpu) {
  constexpr int kThreads = 256;
  const bool aligned =
      is_aligned(step.rows, 16) && is_aligned(step.pool, 16) && step.bytes % 16 == 0;
  dispatch_int<1, 16>(aligned ? 16 : 1, [&](auto bytes) {
    const int64_t vectors = step.bytes / bytes();
    launch(move_slots_kernel<bytes()>, gpu,
           {dim3(ceil_div(step.count * vectors, kThreads)), kThreads}, step, vectors);
  });
}

void run_gpu(const Lookup& step, const Gpu& gpu) {
  const int length = 16 / size_of(step.table.dtype);
  const bool aligned = step.table_step == 1 && is_aligned(step.table.data, 16) &&
                       (step.width | step.table_stride) % length == 0;
  const bool crosses_bus = step.table_is_on_host && !step.known_rows;
  // Sorting takes about 10 µs, which 4,096 rows repay.
  const bool sorts = crosses_bus && step.count >= 4096 && step.count <= 1 << 30;
  const int* order = sorts ? order_by_range(step, gpu) : nullptr;
  // A few full blocks keep the bus busy, and leave the device to the kernels of other streams.
  const int threads = sorts ? kMostThreads : 256;
  const int64_t most_blocks = sorts ? 4 : kMaxBlocks;
  const auto launch_for = [&](auto tag, auto n) {
    const int64_t vectors = step.width / n(),
                  blocks = ceil_div(step.count * vectors, kAtOnce * threads);
    launch(lookup_kernel<typename decltype(tag)::type, n()>, gpu,
           {dim3(std::min(blocks, most_blocks)), dim3(threads)}, step, vectors, order);
  };
  if (!step.scales) return dispatch_vectors(step.table.dtype, aligned, launch_for);
  dispatch_int<1, 16>(aligned ? 16 : 1, [&](auto n) { launch_for(Tag<uint8_t>(), n); });
}

}  // namespace paddle_ops
