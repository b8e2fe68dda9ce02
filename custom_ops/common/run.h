// Sends a step to the kernel for the call's place. A family declares run_cpu(step) and
// run_gpu(step, gpu) beside each struct of its args.h.
#pragma once

#include "common/call.h"

namespace paddle_ops {

template <typename Step>
void run(Call& call, const Step& step) {
  if (!call.on_gpu()) {
    run_cpu(step);
  } else if constexpr (kWithCuda) {
    run_gpu(step, call.gpu());
  }
}

}  // namespace paddle_ops
