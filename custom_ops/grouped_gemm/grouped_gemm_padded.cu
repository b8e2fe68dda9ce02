// Products whose rows are not whole, aligned 16-byte vectors. The mma.sync kernel takes eight
// times as long to read those element by element, so they are copied and padded with zeros.
#include "common/divisor.h"
#include "grouped_gemm/groups.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kFewestProducts = 1 << 24;  // under this, the launches cost more than they save

struct Extent {
  int64_t count, rows, columns;

  int64_t elements() const { return count * rows * columns; }
};

struct Resize {
  Matrices from;
  int from_rows, from_columns;
  void* to;  // contiguous and aligned
  Divisor to_rows, to_columns;
  int elements;
};

// Cuts matrices down, or pads them with zeros. A thread gathers 16 bytes of the result.
template <typename Bits>
__global__ void __launch_bounds__(kThreads) resize_kernel(const __grid_constant__ Resize job) {
  constexpr int kLength = kVectorLength<Bits>;
  const int first = (blockIdx.x * kThreads + threadIdx.x) * kLength;
  if (first >= job.elements) return;
  const auto source = [&](int index, int length) -> const Bits* {
    const int column = job.to_columns.take_from(index), row = job.to_rows.take_from(index);
    const bool inside =
        row < job.from_rows && column + length <= min(job.from_columns, job.to_columns.value);
    if (!inside) return nullptr;
    return job.from.as<Bits>() + index * job.from.group_stride + row * job.from.row_stride + column;
  };
  Bits* const to = static_cast<Bits*>(job.to) + first;
  alignas(16) Bits values[kLength];
  if (const Bits* from = source(first, kLength)) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = from[i];
  } else {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      from = first + i < job.elements ? source(first + i, 1) : nullptr;
      values[i] = from ? *from : 0;
    }
  }
  if (first + kLength <= job.elements) return store(to, load<kLength>(values));
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    if (first + i < job.elements) to[i] = values[i];
  }
}

void resize(Buffer to, const Extent& after, const Matrices& from, const Extent& before,
            const Gpu& gpu) {
  const int size = size_of(from.dtype);
  const Resize job{from,
                   static_cast<int>(before.rows),
                   static_cast<int>(before.columns),
                   to.data,
                   after.rows,
                   after.columns,
                   static_cast<int>(after.elements())};
  launch(size == 2 ? resize_kernel<uint16_t> : resize_kernel<uint32_t>, gpu,
         {dim3(ceil_div(after.elements() * size, 16 * kThreads)), kThreads}, job);
}

// One of a product's tensors, as it is and as the padded product needs it.
struct Tensor {
  Matrices given;
  Extent extent, padded;

  bool needs_copy() const {
    return given && (padded.elements() != extent.elements() || !has_aligned_rows(given));
  }

  int64_t scratch_bytes() const {
    return needs_copy() ? padded.elements() * size_of(given.dtype) : 0;
  }

  Matrices allocate(const Gpu& gpu) const {
    if (!needs_copy()) return given;
    const int64_t group_stride = given.group_stride ? padded.rows * padded.columns : 0;
    return {{gpu.scratch<char>(scratch_bytes()), given.dtype}, padded.columns, group_stride};
  }

  Matrices read(const Gpu& gpu) const {
    const Matrices matrices = allocate(gpu);
    if (needs_copy()) resize(matrices, padded, given, extent, gpu);
    return matrices;
  }
};

struct Padding {
  int64_t k, n;
  Tensor lhs, rhs, bias, out;

  explicit Padding(const GroupedGemm& gemm) : k(padded(gemm.k, gemm)), n(padded(gemm.n, gemm)) {
    const int64_t groups = gemm.groups.count, m = gemm.groups.rows;
    const auto rows = [&](const Matrices& given, int64_t count) {
      return Tensor{given, {1, count, gemm.n}, {1, count, n}};
    };
    const auto stack = [&](const Matrices& given) {
      return Tensor{given, {groups, gemm.k, gemm.n}, {groups, k, n}};
    };
    const bool stacked = gemm.form == Form::kTransposedLhs;
    lhs = {gemm.lhs, {1, m, gemm.k}, {1, m, k}};
    rhs = stacked                     ? rows(gemm.rhs, m)
          : gemm.form == Form::kPlain ? stack(gemm.rhs)
                                      : Tensor{gemm.rhs, {groups, gemm.n, gemm.k}, {groups, n, k}};
    bias = rows({gemm.bias, gemm.n}, groups);
    out = stacked ? stack({gemm.out, gemm.n, gemm.k * gemm.n}) : rows({gemm.out, gemm.n}, m);
  }

  // Long rows are padded to whole cache lines, which makes the product up to 15% faster.
  static int64_t padded(int64_t length, const GroupedGemm& gemm) {
    const int vector = 16 / size_of(gemm.lhs.dtype);
    return length % vector == 0 ? length : round_up(length, length > 512 ? 8 * vector : vector);
  }
};

}  // namespace

Matrices spaced_copy(const Matrices& matrices, int64_t count, int64_t rows, int64_t columns,
                     int64_t row_stride, const Gpu& gpu) {
  return Tensor{matrices, {count, rows, columns}, {count, rows, row_stride}}.read(gpu);
}

bool suits_padded(const GroupedGemm& gemm, int64_t most_scratch_bytes) {
  if (1.0 * gemm.groups.rows * gemm.k * gemm.n < kFewestProducts) return false;
  const Padding padding(gemm);
  return padding.lhs.scratch_bytes() + padding.rhs.scratch_bytes() + padding.bias.scratch_bytes() +
             padding.out.scratch_bytes() <=
         most_scratch_bytes;
}

void grouped_gemm_padded(const GroupedGemm& gemm, const Gpu& gpu) {
  const Padding padding(gemm);
  const Tensor& out = padding.out;
  const Matrices result = out.allocate(gpu);
  grouped_gemm_gpu({gemm.form, gemm.groups, padding.k, padding.n, padding.lhs.read(gpu),
                    padding.rhs.read(gpu), padding.bias.read(gpu), result},
                   gpu);
  if (out.needs_copy()) resize(gemm.out, out.extent, result, out.padded, gpu);
}

}  // namespace paddle_ops
