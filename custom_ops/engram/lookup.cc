#include "engram/lookup.h"

#include <unordered_set>

#include "common/checks.h"
#include "common/run.h"
#include "engram/args.h"

namespace paddle_ops {
namespace {

bool holds_codes(const Operand& table) {
  return table.dtype == DType::kFloat8E4M3 || table.dtype == DType::kUInt8;
}

DType result_dtype(const Call& call) {
  constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  if (call.has("dtype"))
    return kDTypes[call.choice("dtype", {"float16", "bfloat16", "float32", "float64"})];
  return holds_codes(call["table"]) ? DType::kBFloat16 : call["table"].dtype;
}

void check_table(const Call& call) {
  const Operand &rows = call["rows"], &table = call.required("table"), &scales = call["scales"];
  expect_index(rows);
  expect_rank(rows, 1, INT32_MAX, "[..., heads]");
  expect_rank(table, 2, 2, "[R, width]");
  if (table.dim(1) > INT32_MAX) {
    fail<ValueError>("table must have at most ", INT32_MAX, " columns, but has shape ",
                     table.shape);
  }
  if (holds_codes(table)) {
    expect_dtype(call.required("scales"), DType::kFloat32, "as scales are");
    expect_shape(scales, {table.dim(0), ceil_div(table.dim(1), kLookupBlock)},
                 "one for each 128 columns of a row");
  } else {
    expect_float(table);
    if (scales)
      fail<ValueError>("scales must be None unless table is fp8, but table is ", table.dtype);
  }
  if (call.on_gpu() && (result_dtype(call) == DType::kFloat64 || table.dtype == DType::kFloat64)) {
    fail<TypeError>("table and dtype must not be float64 on the GPU");
  }
  result_dtype(call);
}

Shape result_shape(const Call& call) {
  Shape shape = call["rows"].shape;
  const int64_t width = call["table"].dim(1);
  shape.back() = shape.back() < 0 || width < 0 ? -1 : shape.back() * width;
  return shape;
}

// With `values`, the result of an earlier lookup of `known_rows`, that is brought up to date
// instead.
void check(const Call& call) {
  check_table(call);
  if (!call["values"]) return;
  expect_index(call.required("known_rows"));
  expect_shape(call["known_rows"], call["rows"].shape, "like rows");
  expect_dtype(call["values"], result_dtype(call), "like the result");
  expect_shape(call["values"], result_shape(call), "like the result");
}

void declare(Call& call) {
  if (!call["values"]) call.declare("out", result_shape(call), result_dtype(call));
}

void look_up(Call& call, const Operand& out, const Operand& known_rows) {
  const Operand &rows = call["rows"], &table = call["table"], &scales = call["scales"];
  for (const Operand* tensor : {&table, &scales}) {
    if (!call.on_gpu() || !tensor->data || tensor->on_gpu || tensor->pinned) continue;
    fail<ValueError>(tensor->name,
                     " must be on the GPU, like rows, or in pinned memory, but is on the CPU");
  }
  if (!out.data || !table.data) return call.zero(out);
  run(call, Lookup{rows.numel(), table.dim(0), table.dim(1), call.contiguous(rows), table,
                   table.stride(0), table.stride(1), table.pinned, scales.as<float>(),
                   scales ? scales.stride(0) : 0, scales ? scales.stride(1) : 0, out,
                   call.contiguous(known_rows)});
}

// Calls f on a contiguous form of a tensor that it writes.
template <typename F>
void writing(Call& call, const Operand& tensor, F f) {
  const Operand packed = call.contiguous(tensor);
  f(packed);
  if (packed.data != tensor.data) call.copy(tensor, packed);
}

void forward(Call& call) {
  if (!call["values"]) return look_up(call, call["out"], {});
  writing(call, call["values"],
          [&](const Operand& values) { look_up(call, values, call["known_rows"]); });
}

Shape shape_of_slots(const Call& call) {
  Shape shape = call["pool"].shape;
  shape[0] = call["slots"].dim(0);
  return shape;
}

void check_slots(const Call& call) {
  expect_index(call.required("slots"));
  expect_rank(call["slots"], 1, 1, "[B]");
  expect_rank(call["pool"], 1, INT32_MAX, "[slots, ...]");
}

void check_writing_slots(const Call& call) {
  check_slots(call);
  expect_dtype(call.required("rows"), call["pool"].dtype, "like the pool");
  expect_shape(call["rows"], shape_of_slots(call), "one for each of the slots");
}

void move_slots(Call& call, const Operand& rows, const Operand& pool, bool writes_pool) {
  if (!rows.data) return;
  const MoveSlots step{rows.dim(0),
                       pool.dim(0),
                       rows.numel() / rows.dim(0) * size_of(rows.dtype),
                       call.contiguous(call["slots"]),
                       rows.as<char>(),
                       pool.as<char>(),
                       writes_pool};
  std::unordered_set<int64_t> seen;
  for (int64_t i = 0; !call.on_gpu() && i < step.count; ++i) {
    const int64_t slot = step.slots.index_at(i);
    if (slot < 0 || slot >= step.slot_count || seen.insert(slot).second) continue;
    fail<ValueError>("slots must be distinct, but ", slot, " is there twice");
  }
  run(call, step);
}

void declare_slots(Call& call) { call.declare("rows", shape_of_slots(call), call["pool"].dtype); }

void declare_nothing(Call& call) { call.declare("nothing", {0}, DType::kFloat32); }

void read_slots(Call& call) {
  move_slots(call, call["rows"], call.contiguous(call["pool"]), false);
}

void write_slots(Call& call) {
  writing(call, call["pool"], [&](const Operand& pool) {
    move_slots(call, call.contiguous(call["rows"]), pool, true);
  });
}

}  // namespace

std::vector<Operator> table_operators() {
  const Slot rows{"rows"}, table{"table", kOrOnHost}, scales{"scales", kOrOnHost},
      nothing{"nothing"};
  return {
      {"engram_lookup",
       {rows, table, scales, {"known_rows"}, {"values", kUpdated}},
       {{"out"}},
       check,
       declare,
       forward},
      {"engram_read_slots", {{"pool"}, {"slots"}}, {rows}, check_slots, declare_slots, read_slots},
      {"engram_write_slots",
       {{"pool", kUpdated}, {"slots"}, rows},
       {nothing},
       check_writing_slots,
       declare_nothing,
       write_slots},
  };
}

}  // namespace paddle_ops
