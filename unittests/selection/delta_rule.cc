// The kernels that the delta rule takes.

#include "delta_rule/select.h"
#include "expect.h"

using namespace paddle_ops;

DeltaRule rule(int sequences, int tokens, int width, DType dtype = DType::kBFloat16) {
  DeltaRule args{};
  args.sequences = sequences, args.tokens = tokens, args.key_dim = args.value_dim = width;
  args.v.dtype = dtype;
  return args;
}

int main() {
  EXPECT(select(rule(2, 8192, 128), false, h100()) == Kernel::kChunks);
  EXPECT(select(rule(2, 8192, 128), true, h100()) == Kernel::kGeneral);
  EXPECT(select(rule(2, 8192, 128), false, a10()) == Kernel::kGeneral);
  EXPECT(select(rule(2, 8192, 64), false, h100()) == Kernel::kGeneral);
  EXPECT(select(rule(2, 8192, 128, DType::kFloat32), false, h100()) == Kernel::kGeneral);
  EXPECT(select(rule(256, 256, 128), false, h100()) == Kernel::kGeneral);
}
