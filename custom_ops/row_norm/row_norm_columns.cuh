// Which columns of a row a thread owns, and how it reads and writes them.
#pragma once

#include <algorithm>

#include "common/cuda/async_copy.cuh"
#include "common/cuda/reduce.cuh"
#include "row_norm/row_norm.h"

namespace paddle_ops {

template <typename T, int N>
__device__ __forceinline__ Packed<T, 1> element_of(const Packed<T, N>& packed, int i) {
  constexpr int kInWord = 4 / sizeof(T);
  Packed<T, 1> one;
  one.words[0] = packed.words[i / kInWord] >> i % kInWord * sizeof(T) * 8;
  return one;
}

template <typename T, int N, typename F>
__device__ __forceinline__ Packed<T, N> pack(F&& element) {
  constexpr int kInWord = 4 / sizeof(T);
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i)
    packed.words[i / kInWord] += uint32_t{element(i).words[0]} << i % kInWord * sizeof(T) * 8;
  return packed;
}

// The blockDim.x threads of a row take vectors of N elements in turn. If kAligned, a vector is N
// neighbours, moved by one access. Otherwise its elements lie a warp apart, so that accesses of
// single elements still coalesce at any width and address.
template <int N, bool kAligned>
struct Columns {
  static constexpr int kStep = kAligned ? 1 : kWarpSize;

  int count;  // zero for a thread that has no row

  __device__ __forceinline__ static int first(int vector) {
    const int position = vector * blockDim.x + threadIdx.x;
    return kAligned ? position * N : position / kWarpSize * kWarpSize * N + threadIdx.x % kWarpSize;
  }

  __device__ __forceinline__ bool has(int vector, int i = 0) const {
    return first(vector) < count - (kAligned ? 0 : i * kStep);
  }

  // Zero outside the row.
  template <typename T>
  __device__ __forceinline__ Packed<T, N> read(const T* row, int vector) const {
    const T* from = row + first(vector);
    if constexpr (kAligned) return has(vector) ? load<N>(from) : Packed<T, N>{};
    return pack<T, N>(
        [&](int i) { return has(vector, i) ? load<1>(from + i * kStep) : Packed<T, 1>{}; });
  }

  // Of a parameter, which is T or float32, or absent.
  template <typename T>
  __device__ __forceinline__ Floats<N> read_parameter(Buffer row, int vector,
                                                      float absent = 0) const {
    if (!row) return Floats<N>::filled(absent);
    if (row.dtype == DType::kFloat32) return widen(read(row.as<const float>(), vector));
    return widen(read(row.as<const T>(), vector));
  }

  template <typename T>
  __device__ __forceinline__ void write(T* row, int vector, const Packed<T, N>& packed) const {
    T* to = row + first(vector);
    if constexpr (kAligned) {
      if (has(vector)) store(to, packed);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (has(vector, i)) store(to + i * kStep, element_of(packed, i));
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void write_parameter(Buffer row, int vector,
                                                  const Floats<N>& values) const {
    if (!row) return;
    if (row.dtype == DType::kFloat32) return write(row.as<float>(), vector, narrow<float>(values));
    write(row.as<T>(), vector, narrow<T>(values));
  }

  // Of a vector that starts inside the row.
  __device__ __forceinline__ Floats<N> zero_outside(const Floats<N>& values, int vector) const {
    if (kAligned || has(vector, N - 1)) return values;
    return Floats<N>::from([&](int i) { return has(vector, i) ? values[i] : 0.f; });
  }
};

// A row on its way through shared memory, where it costs no registers while it is in flight.
// Copies move whole 16-byte pieces. If kAligned, a thread copies its own vectors. Otherwise a warp
// copies all the pieces that its elements touch, and each thread picks its own out.
template <typename T, int N, bool kAligned>
class Staged {
  static constexpr int kPieces = N * sizeof(T) / 16, kInPiece = kVectorLength<T>;

 public:
  // What one warp needs for each vector.
  static constexpr int kWarpBytes = (kWarpSize * kPieces + !kAligned) * 16;

  __device__ __forceinline__ Staged(char* slots, const T* row, Columns<N, kAligned> columns)
      : row_(row), columns_(columns) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int own = kAligned ? thread * N * sizeof(T) : thread / kWarpSize * kWarpBytes;
    slots_ = slots + own;
  }

  __device__ __forceinline__ void fetch(int vector, const Rows& tensor) const {
    if constexpr (kAligned) {
      if (!columns_.has(vector)) return;
#pragma unroll
      for (int i = 0; i < N; i += kInPiece)
        copy_async(slot(vector) + i, row_ + columns_.first(vector) + i);
    } else {
      const int first = columns_.first(vector) - lane() - skew();
      if (__builtin_expect(row_ + columns_.count + kInPiece > tensor.end, 0))
        return fetch_exactly(vector);
#pragma unroll
      for (int round = 0; round <= kPieces; ++round) {
        const int at = (round * kWarpSize + lane()) * kInPiece;
        const bool wanted = columns_.count > 0 && first + at < columns_.count;
        if (wanted && (round < kPieces || lane() == 0))
          copy_async(slot(vector) + at, row_ + first + at);
      }
    }
  }

  // Of a vector that starts inside the row. Zero past the row's end.
  __device__ __forceinline__ Floats<N> operator[](int vector) const {
    if constexpr (kAligned) return widen(load<N>(slot(vector)));
    const T* own = slot(vector) + skew() + lane();
    const auto element = [&](int i) { return widen(load<1>(own + i * kWarpSize))[0]; };
    return columns_.zero_outside(Floats<N>::from(element), vector);
  }

 private:
  // For a row whose last piece might reach past the tensor.
  __device__ __forceinline__ void fetch_exactly(int vector) const {
    const int first = columns_.first(vector);
    T* const own = slot(vector) + skew() + lane();
#pragma unroll 1
    for (int i = 0; i < N * kWarpSize && first + i < columns_.count; i += kWarpSize)
      own[i] = row_[first + i];
  }

  __device__ __forceinline__ T* slot(int vector) const {
    return reinterpret_cast<T*>(slots_ +
                                vector * (blockDim.x * blockDim.y / kWarpSize * kWarpBytes));
  }

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ int skew() const {
    return reinterpret_cast<uintptr_t>(row_) % 16 / sizeof(T);
  }

  char* slots_;
  const T* row_;
  Columns<N, kAligned> columns_;
};

inline bool have_short_strides(std::initializer_list<Rows> tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const Rows& tensor) { return std::abs(tensor.stride) <= INT32_MAX; });
}

// Whether all these can be moved 16 bytes at a time, `length` elements to a vector.
inline bool are_aligned(int64_t width, int length, std::initializer_list<Rows> tensors) {
  for (const Rows& tensor : tensors) {
    if (!is_aligned(tensor.data, 16) || tensor.stride % length != 0) return false;
  }
  return width % length == 0;
}

// Forward's second large input, if it has one.
enum class Extra { kNone, kResidual, kGate };

// The means of x and x² give the variance if the mean is small beside the spread, as it nearly
// always is. Otherwise a row is measured again, about its mean.
__device__ __forceinline__ bool variance_cancels(const Floats<2>& raw) {
  return !(2 * raw[0] * raw[0] <= raw[1]);
}

// For usual rows, and for narrow odd ones. They launch nothing, and return false, for other rows.
bool forward_in_registers(const RowNormForward& args, const Gpu& gpu);
bool forward_by_tiles(const RowNormForward& args, const Gpu& gpu);

constexpr int kUsualVectors = 4;  // of a thread, in the forward kernel for those other rows

// What is left beside the kernels' static shared memory.
inline int dynamic_shared_bytes(const Gpu& gpu) { return gpu.shared_bytes_per_block - 1024; }

// How a row's vectors are spread. It depends on the width alone, and so do a row's bits.
struct RowTeam {
  int threads;   // along x
  int vectors;   // the most that a thread has
  int segments;  // more than one if a block cannot hold the row
  int segment_width;

  // A thread takes up to `usual` vectors of `length` elements, or up to `most` if threads run out.
  RowTeam(int64_t width, int length, int usual, int most, int most_threads, bool aligned) {
    const int64_t in_row = ceil_div(width, length);
    segments = ceil_div(in_row, most * most_threads);
    const int in_segment = ceil_div(in_row, segments), needed = ceil_div(in_segment, usual);
    threads = std::min(round_up(needed, kWarpSize), most_threads);
    while (aligned && threads <= kWarpSize && threads / 2 >= needed) threads /= 2;
    vectors = ceil_div(in_segment, threads);
    segment_width = threads * vectors * length;
  }

  __device__ __forceinline__ int columns_in(int segment, int64_t width) const {
    return min(width - int64_t{segment} * segment_width, int64_t{segment_width});
  }
};

// Calls f(Tag<T>, Tag<T or float>): the activations' type, and that of the sum or the parameters.
template <typename F>
void dispatch_types(DType activations, DType other, F&& f) {
  dispatch_float(activations,
                 [&](auto tag) { other == activations ? f(tag, tag) : f(tag, Tag<float>()); });
}

}  // namespace paddle_ops
