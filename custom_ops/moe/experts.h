// moe_experts as a sequence of steps, once op.cc has checked the call.
#pragma once

#include "common/call.h"

namespace paddle_ops {

void experts_forward(Call& call);
void experts_backward(Call& call);

}  // namespace paddle_ops
