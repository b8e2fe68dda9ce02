// The operators that move rows by index: those of the table, which may lie in pinned host memory,
// and those of a pool of caches.
#pragma once

#include "common/operator.h"

namespace paddle_ops {

std::vector<Operator> table_operators();

}  // namespace paddle_ops
