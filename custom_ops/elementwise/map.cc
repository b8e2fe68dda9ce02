#include "elementwise/map.h"

#include "common/operand.h"

namespace paddle_ops {
namespace {

struct Axis {
  int64_t size;
  int64_t strides[Map::kMaxTensors];
};

// Axes count from the end, as in broadcasting.
int64_t broadcast_stride(const Operand& tensor, int axis) {
  return -axis <= tensor.rank() && tensor.dim(axis) != 1 ? tensor.stride(axis) : 0;
}

bool continues(const Axis& inner, const Axis& outer) {
  for (int t = 0; t < Map::kMaxTensors; ++t) {
    if (outer.strides[t] != inner.strides[t] * inner.size) return false;
  }
  return true;
}

}  // namespace

Map plan_map(std::initializer_list<const Operand*> inputs,
             std::initializer_list<const Operand*> outputs) {
  const Operand* tensors[Map::kMaxTensors];
  int count = 0;
  for (const Operand* tensor : inputs) tensors[count++] = tensor;
  for (const Operand* tensor : outputs) tensors[count++] = tensor;
  const Operand& output = *tensors[count - 1];
  if (output.rank() > Map::kMaxRank) {
    fail<ValueError>("tensors must have at most ", Map::kMaxRank, " axes, but one has ",
                     output.rank());
  }

  // Innermost first. The first becomes the columns, so the outputs must step through it by 1.
  Axis axes[Map::kMaxRank + 1] = {{1}};
  int last = 0;
  for (int from_end = -1; from_end >= -output.rank(); --from_end) {
    Axis axis = {output.dim(from_end)};
    if (axis.size == 1) continue;
    for (int t = 0; t < count; ++t) axis.strides[t] = broadcast_stride(*tensors[t], from_end);
    if (axis.strides[count - 1] == 1) {
      axes[0] = axis;
    } else if (continues(axes[last], axis)) {
      axes[last].size *= axis.size;
    } else {
      axes[++last] = axis;
    }
  }

  Map map = {};
  map.width = axes[0].size;
  map.rows = output.numel() / map.width;
  map.rank = last;
  for (int axis = 0; axis < map.rank; ++axis) map.sizes[axis] = axes[last - axis].size;
  for (int t = 0; t < count; ++t) {
    Map::Tensor& tensor = map.tensors[t];
    static_cast<Buffer&>(tensor) = *tensors[t];
    tensor.step = map.width == 1 ? 1 : axes[0].strides[t];
    for (int axis = 0; axis < map.rank; ++axis) tensor.strides[axis] = axes[last - axis].strides[t];
  }
  return map;
}

}  // namespace paddle_ops
