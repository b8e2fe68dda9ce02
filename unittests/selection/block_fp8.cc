// The kernels that block-scaled fp8 takes.

#include "block_fp8/select.h"
#include "expect.h"

using namespace paddle_ops;

Quantize blocks(int64_t columns, int64_t block_rows) {
  Quantize step{};
  step.matrices = 1, step.columns = columns, step.block_rows = block_rows, step.block_columns = 128;
  step.values = {buffer(DType::kBFloat16), columns};
  step.codes = {buffer(DType::kUInt8), columns};
  return step;
}

int main() {
  EXPECT(select(blocks(7168, 1)) == QuantizeKernel::kSegments);
  EXPECT(select(blocks(7168, 128)) == QuantizeKernel::kSquares);
  EXPECT(select(blocks(7168, 2)) == QuantizeKernel::kGeneral);
  EXPECT(select(blocks(131, 1)) == QuantizeKernel::kGeneral);

  const Matrices gate_up{buffer(DType::kUInt8), 2048, 2048 * 1536};
  EXPECT(can_fuse_experts(gate_up, 2048, 768, h100()));
  EXPECT(!can_fuse_experts(gate_up, 2048, 704, h100()));
  EXPECT(!can_fuse_experts(gate_up, 2048, 768, a10()));
}
