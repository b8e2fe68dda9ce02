// The kernels that the experts take.

#include "expect.h"
#include "moe/select.h"

using namespace paddle_ops;

ExpertsProblem layer(int64_t tokens, int64_t width, bool records, DType dtype = DType::kBFloat16) {
  ExpertsProblem problem{};
  problem.experts = 128, problem.hidden = 2048, problem.width = width;
  problem.gate = problem.up = {buffer(dtype), 2 * width, 4096 * width};
  problem.down = {buffer(dtype), 2048, 2048 * width};
  problem.tokens = tokens, problem.k = 8, problem.records = records;
  return problem;
}

int main() {
  EXPECT(select(layer(8192, 768, true), h100()) == ExpertsKernel::kFused);
  EXPECT(select(layer(8192, 768, true), a10()) == ExpertsKernel::kGeneral);
  EXPECT(select(layer(8192, 767, true), h100()) == ExpertsKernel::kGeneral);
  EXPECT(select(layer(8192, 768, true, DType::kFloat32), h100()) == ExpertsKernel::kGeneral);
  EXPECT(select(layer(1, 768, false), a10()) == ExpertsKernel::kFewTokens);
  EXPECT(select(layer(1, 768, true), h100()) == ExpertsKernel::kFused);
  EXPECT(select(layer(16, 768, false), h100()) == ExpertsKernel::kFused);
}
