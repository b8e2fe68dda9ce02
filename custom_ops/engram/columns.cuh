// A sweeping thread's columns, and the rings of shared memory through which rows reach it.
#pragma once

#include <array>

#include "common/cuda/async_copy.cuh"
#include "engram/sweep.cuh"

namespace paddle_ops {

// The lanes of a warp that share a branch take one segment of its row. With aligned rows a thread
// has adjacent columns. Otherwise the lanes interleave, so that single elements coalesce.
template <typename T, bool kAligned>
struct Columns {
  static constexpr int N = kVectorLength<T>;

  int lanes, lane;
  int branch;   // 0 for lanes beyond the last branch
  int segment;  // its first column
  int count;    // of the segment's columns that exist
  int left;     // how many of those lie at or after this thread's first
  int chunks;   // of 16 bytes, that it copies of an unaligned row

  __device__ Columns(const GateConv& args, const Sweep& sweep, int lanes)
      : lanes(lanes), lane(threadIdx.x % kWarpSize % lanes) {
    const int warp = blockIdx.x * sweep.warps + threadIdx.x / kWarpSize;
    branch = blockIdx.y + threadIdx.x % kWarpSize / lanes;
    segment = warp * lanes * N;
    count = min(max(static_cast<int>(args.width) - segment, 0), lanes * N);
    if (branch >= args.branches) branch = count = 0;
    if (count == 0) segment = 0;
    left = pinned(count - (first() - segment));
    const int covering = count > 0 ? ceil_div(count + N - 1, N) : 0;
    if constexpr (!kAligned) chunks = pinned(min(covering - lane, lane == lanes - 1 ? 2 : 1));
  }

  // Element i of a thread is in column first() + apart(i).
  __device__ int first() const { return segment + (kAligned ? lane * N : lane); }
  __device__ int apart(int i) const { return kAligned ? i : i * lanes; }
  __device__ bool has(int i) const { return apart(kAligned ? 0 : i) < left; }

  // These take the address of column first(). Columns that do not exist read as zero.
  template <typename Element>
  __device__ Floats<N> read(const Element* from) const {
    if constexpr (kAligned) return widen(has(0) ? load<N>(from) : Packed<Element, N>{});
    return Floats<N>::from(
        [&](int i) { return widen(has(i) ? load<1>(from + apart(i)) : Packed<Element, 1>{})[0]; });
  }

  template <typename Element, int M>
  __device__ void write(Element* to, const Floats<M>& values, bool wanted = true) const {
    const Packed<Element, M> packed = narrow<Element>(values);
    if constexpr (kAligned) {
      if (wanted && has(0)) store(to, packed);
    } else {
      const auto elements = bit_cast<std::array<Packed<Element, 1>, M>>(packed);
#pragma unroll
      for (int i = 0; i < M; ++i) {
        if (wanted && has(i)) store(to + apart(i), elements[i]);
      }
    }
  }
};

// first + token·stride in one instruction, which the compiler does not find for itself.
template <typename T>
__device__ T* row_of(T* first, int token, int stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(token * int{sizeof(T)}), "r"(stride));
  __builtin_assume(__isGlobal(first));
  return first;
}

// A contiguous [B·T, width] result, which may be absent.
template <typename T, bool kAligned>
class Output {
 public:
  // The thread writes from column `start` + columns.first() on, or nothing if `start` is negative.
  __device__ Output(Buffer to, int width, int start, const Columns<T, kAligned>& columns)
      : columns_(columns), width_(width) {
    const bool wanted = to && start >= 0 && columns.has(0);
    first_ = pinned(wanted ? to.as<T>() + start + columns.first() : nullptr);
  }

  // For a result shaped like h.
  __device__ Output(Buffer to, const GateConv& args, const Columns<T, kAligned>& columns)
      : Output(to, args.channels(), columns.branch * args.width, columns) {}

  __device__ bool writes() const { return first_; }

  template <int N>
  __device__ void write(int token, const Floats<N>& values, bool wanted = true) const {
    T* to = row_of(first_, token, width_);
    if constexpr (kAligned) {
      const auto packed = narrow<T>(values);
      if (wanted && writes()) store(to, packed);
    } else {
      columns_.write(to, values, wanted && writes());
    }
  }

  // The same for a whole warp, given its chunks of a spare row. Unaligned elements pass through
  // that row, and all but those at a segment's ends leave as vectors.
  template <int N>
  __device__ void write_through(T* chunk, int token, const Floats<N>& values,
                                bool wanted = true) const {
    if constexpr (kAligned) return write(token, values, wanted);
    const int lane = columns_.lane, lanes = columns_.lanes;
    const bool whole = __all_sync(kAllLanes, columns_.has(N - 1) || columns_.count == 0);
    if (!wanted || !whole || lanes < N) {
      write(token, values, wanted);
      return __syncwarp();  // without which ptxas no longer trusts the warp to stay together
    }
    const auto elements = bit_cast<std::array<Packed<T, 1>, N>>(narrow<T>(values));
    T* const to = row_of(first_, token, width_);
    const int shift = (unsigned(reinterpret_cast<uintptr_t>(to)) / unsigned(sizeof(T)) - lane) % N;
    const int to_chunk = (N - 1) * lane - shift;  // from the thread's first column
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (writes()) store(chunk - to_chunk + i * lanes, elements[i]);
    }
    __syncwarp();
    if (writes() && lane < N - shift) store(to, elements[0]);
    if (writes() && lane >= lanes - shift) store(to + (N - 1) * lanes, elements[N - 1]);
    if (writes() && lane > 0) store(to + to_chunk, load<N>(chunk));
    __syncwarp();
  }

  // The thread's first `count` elements.
  __device__ void write_zeros(int token, int count) const {
    if (count == kVectorLength<T>) return write(token, Floats<kVectorLength<T>>{});
    T* to = row_of(first_, token, width_);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (writes() && columns_.has(i)) store(to + columns_.apart(i), Packed<T, 1>{});
    }
  }

 private:
  Columns<T, kAligned> columns_;
  int width_;
  T* first_;  // null if this thread writes nothing
};

// total += a·b, unless `counts` is zero: then not even a NaN gets through.
template <int N>
__device__ void add_product_if(unsigned counts, Floats<N>& total, const Floats<N>& a,
                               const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
        : "+f"(total[i])
        : "f"(a[i]), "f"(b[i]), "r"(counts));
  }
}

// A thread's part of the parameters. Taps are listed by lag, and those that do not exist are zero.
template <int N, int kTaps>
struct Parameters {
  Floats<N> w_h, w_k, w_v, taps[kTaps];

  // The dtype is decided once, so that all the loads are in flight together.
  template <typename T, bool kAligned>
  __device__ Parameters(const GateConv& args, const Columns<T, kAligned>& columns) {
    const auto read_all = [&](auto tag) {
      const auto read = [&](Buffer from, int64_t offset, bool exists) {
        Columns<T, kAligned> wanted = columns;
        if (!exists) wanted.left = 0;
        return wanted.read(from.as<typename decltype(tag)::type>() + offset + columns.first());
      };
      const int64_t row = columns.branch * args.width;
      w_h = read(args.w_h, row, true);
      w_k = read(args.w_k, row, true);
      w_v = read(args.w_v, row, args.taps > 0);
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        taps[lag] = read(args.conv_w, args.tap_offset(lag, columns.branch), lag < args.taps);
      }
    };
    args.w_h.dtype == DType::kFloat32 ? read_all(Tag<float>()) : read_all(Tag<T>());
  }
};

// Where a thread's chunk of the first row lies, if each warp has this many rows of shared memory.
template <typename T, bool kAligned>
__device__ char* first_slot(char* shared, int rows, const Columns<T, kAligned>& columns) {
  const int lane = threadIdx.x % kWarpSize, chunk = kAligned ? lane : lane + lane / columns.lanes;
  const int offset = threadIdx.x / kWarpSize * rows * ring_row_bytes(kAligned) + 16 * chunk;
  return static_cast<char*>(__cvta_shared_to_generic(pinned(shared_address(shared) + offset)));
}

// The last kRows rows of one input. A warp reads only what it copied, so it waits for no other.
// An unaligned segment is copied as the aligned chunks that cover it, which is one chunk more.
template <typename T, bool kAligned, int kRows>
class Ring {
 public:
  static constexpr int N = kVectorLength<T>;

  // Takes its rows from `slot` on, and moves that past them.
  __device__ Ring(const Rows& rows, const Columns<T, kAligned>& columns, char*& slot)
      : columns_(columns), rows_(rows), slot_(slot) {
    slot += kRows * kRowBytes;
    const T* segment = rows.first.as<T>() + columns.branch * rows.branch_stride + columns.segment;
    source_ = pinned(segment + N * columns.lane);
  }

  // Unaligned, it may read up to 32 bytes past the row.
  __device__ void fetch(unsigned step, int token) const {
    const T* from = row_of(source_, token, rows_.token_stride);
    if constexpr (kAligned) {
      copy_async(slot(step), from, columns_.has(0));
    } else {
      from = reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(from) & ~uintptr_t{15});
      if (columns_.chunks > 0) copy_async(slot(step), from);
      if (columns_.chunks > 1) copy_async(slot(step) + N, from + N);
    }
  }

  // For unaligned rows at the end of a tensor.
  __device__ void fetch_exactly(unsigned step, int token) const {
    const T* from = row_of(source_, token, rows_.token_stride) - misalignment(token);
    const int tail = reinterpret_cast<uintptr_t>(rows_.end) % 16 / sizeof(T);
    const T* last = static_cast<const T*>(rows_.end) - tail;  // the chunk that is not whole
    if (columns_.chunks > 0 && from < last) copy_async(slot(step), from);
    if (columns_.chunks > 1 && from + N < last) copy_async(slot(step) + N, from + N);
    const bool has_last = from <= last && last < from + N * columns_.chunks;
#pragma unroll 1
    for (int i = 0; i < tail; ++i) {
      if (has_last) slot(step)[last - from + i] = last[i];
    }
  }

  // The first read of a row. Unless kMasked, columns that do not exist may hold anything.
  template <bool kMasked = true>
  __device__ Floats<N> read(unsigned step, int token) const {
    if constexpr (kAligned) return reread(step);
    const T* first = slot(step) + misalignment(token) - (N - 1) * columns_.lane;
    auto row = Floats<N>::from([&](int i) { return widen(load<1>(first + columns_.apart(i)))[0]; });
    if (kMasked && !__all_sync(kAllLanes, columns_.has(N - 1))) {
      row = Floats<N>::from([&](int i) { return columns_.has(i) ? row[i] : 0.f; });
    }
    return row;
  }

  // The same, but it leaves each thread's columns side by side for reread().
  __device__ Floats<N> read_and_keep(unsigned step, int token) const {
    const Floats<N> row = read(step, token);
    if constexpr (!kAligned) {
      __syncwarp();
      store(slot(step), narrow<T>(row));
    }
    return row;
  }

  __device__ Floats<N> reread(unsigned step) const { return widen(load<N>(slot(step))); }

  // This thread's chunk.
  __device__ T* slot(unsigned step) const {
    return reinterpret_cast<T*>(slot_ + step % kRows * kRowBytes);
  }

 private:
  static constexpr int kRowBytes = ring_row_bytes(kAligned);

  // In elements.
  __device__ unsigned misalignment(unsigned token) const {
    const unsigned first = reinterpret_cast<uintptr_t>(source_);
    return (first + token * unsigned(sizeof(T)) * unsigned(rows_.token_stride)) % 16 / sizeof(T);
  }

  const Columns<T, kAligned>& columns_;
  const Rows& rows_;
  char* slot_;
  const T* source_;
};

template <bool kAligned, typename... Rings>
__device__ void fetch_rows(unsigned step, int token, const Sweep& sweep, const Rings&... rings) {
  if (kAligned || token < sweep.inner_tokens) {
    (rings.fetch(step, token), ...);
  } else {
    (rings.fetch_exactly(step, token), ...);
  }
}

// Until all but the newest kPending fetches of this warp can be read.
template <int kPending, bool kAligned>
__device__ void wait_for_row() {
  wait_for_copies<kPending>();
  if constexpr (!kAligned) __syncwarp();
}

}  // namespace paddle_ops
