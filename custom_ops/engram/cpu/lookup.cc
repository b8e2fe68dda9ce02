// The lookup on the CPU, whose threads share out the rows, and the moves of a pool's slots.

#include "common/cpu/convert.h"
#include "common/cpu/parallel.h"
#include "common/fp8.h"
#include "engram/args.h"

namespace paddle_ops {
namespace {

template <typename Real>
void look_up(const Lookup& step, int64_t begin, int64_t end) {
  Staging<Real> staging;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = step.rows.index_at(i);
    if (step.known_rows && step.known_rows.index_at(i) == row) continue;
    const Buffer out = step.out + i * step.width;
    Real* values = staging.target(out, step.width);
    if (row < 0 || row >= step.table_rows) {
      std::fill_n(values, step.width, 0);
    } else if (!step.scales) {
      widen(values, step.table + row * step.table_stride, step.width, step.table_step);
    } else {
      const uint8_t* codes = step.table.as<uint8_t>() + row * step.table_stride;
      for (int64_t c = 0; c < step.width; ++c) {
        values[c] = Real(decode_fp8(codes[c * step.table_step], Fp8Format::kE4M3)) *
                    step.scales[row * step.scales_stride + c / kLookupBlock * step.scales_step];
      }
    }
    staging.commit(out, step.width);
  }
}

}  // namespace

void run_cpu(const Lookup& step) {
  dispatch_real(step.out.dtype, [&](auto tag) {
    parallel_for(step.count, step.width, [&](int64_t begin, int64_t end) {
      look_up<typename decltype(tag)::type>(step, begin, end);
    });
  });
}

void run_cpu(const MoveSlots& step) {
  for (int64_t i = 0; i < step.count; ++i) {
    const int64_t slot = step.slots.index_at(i);
    char* row = step.rows + i * step.bytes;
    if (slot >= 0 && slot < step.slot_count) {
      char* kept = step.pool + slot * step.bytes;
      memcpy(step.writes_pool ? kept : row, step.writes_pool ? row : kept, step.bytes);
    } else if (!step.writes_pool) {
      memset(row, 0, step.bytes);
    }
  }
}

}  // namespace paddle_ops
