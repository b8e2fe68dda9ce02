// The one source file that sees Paddle. It registers the family's operators, and gives Python an
// entry point for each way to call one.

#include "common/binding/python_arguments.h"
#include "common/binding/registered_operator.h"
#ifdef PADDLE_OPS_WITH_GRAD_NODE
#include "common/binding/grad_node.h"
#include "common/binding/python_node.h"
#endif

namespace paddle_ops {
namespace {

constexpr size_t kMostOperators = 8;
const bool kAllRegistered = register_operators(std::make_index_sequence<kMostOperators>());

// A launch is over sooner than other threads could use the time, so only the CPU unlocks Python.
std::vector<Tensor> run_forward_unlocked(TensorCall& call) {
  const Tensor& first = call.inputs().front();
  std::optional<py::gil_scoped_release> unlocked;
  if (first.initialized() && !first.is_gpu()) unlocked.emplace();
  return call.forward();
}

TensorCall eager_call(size_t index, const std::string& function, py::handle keywords,
                      bool records) {
  const Operator& op = operators().at(index);
  PythonArguments given(op, function, keywords, records);
  return TensorCall(op, std::move(given.arguments), std::move(given.tensors));
}

py::tuple call_directly(size_t index, const std::string& function, py::handle keywords) {
  return raising_python_errors(function, [&] {
    TensorCall call = eager_call(index, function, keywords, false);
    return to_python(run_forward_unlocked(call));
  });
}

#ifdef PADDLE_OPS_WITH_GRAD_NODE
py::tuple call_with_grad_node(size_t index, const std::string& function, py::handle keywords) {
  return raising_python_errors(function, [&] {
    TensorCall call = eager_call(index, function, keywords, true);
    return GradNode::record(call, run_forward_unlocked(call));
  });
}
#endif

// `run` takes the inputs and the attribute, and calls the registered operator. Views go as copies:
// Paddle would lose a write to one, and mangle it under saved-tensor hooks.
py::object call_registered(size_t index, const std::string& function, py::handle keywords,
                           py::function run) {
  return raising_python_errors(function, [&] {
    TensorCall call = eager_call(index, function, keywords, true);
    call.prepare_inputs();
    std::vector<Tensor> inputs;
    for (const Slot& slot : call.op().inputs) {
      call.pack(inputs.size());
      const Tensor& tensor = call.inputs()[inputs.size()];
      const bool detached = tensor.defined() && !(slot.traits & kDifferentiable);
      inputs.push_back(detached ? Tensor(tensor.impl()) : tensor);
    }
    py::object results = run(to_python(inputs), encode_arguments(call.arguments()));
    call.write_back();
    return results;
  });
}

DType dtype_named(const std::string& dtype, const char* input) {
  for (const auto& known : kPaddleDTypes) {
    if (dtype == name_of(known.first)) return known.first;
  }
  fail<TypeError>(input, " has the unsupported dtype ", dtype);
}

// The attribute for a traced call, which outputs it has, and whether it writes in place. `symbols`
// has each input's shape and dtype, or None.
py::tuple prepare_traced(size_t index, const std::string& function, py::dict options,
                         py::list symbols, bool records) {
  return raising_python_errors(function, [&] {
    const Operator& op = operators().at(index);
    Arguments arguments = PythonArguments(op, function, options, records).arguments;
    bool sizes_known = true;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      Operand& input = arguments.inputs[i];
      if (input) fail<TypeError>(op.inputs[i].name, " must be part of the graph being traced");
      if (symbols[i].is_none()) continue;
      const auto [shape, dtype] = symbols[i].cast<std::pair<Shape, std::string>>();
      input.present = true;
      // A saved program may be loaded with other tensors frozen, so every gradient is made.
      input.wants_gradient = records && op.inputs[i].traits & kDifferentiable;
      input.dtype = dtype_named(dtype, op.inputs[i].name);
      input.shape = shape;
      input.strides = contiguous_strides(shape);
      for (int64_t size : shape) sizes_known &= size >= 0;
    }
    ShapeCall call(op, arguments);
    call.required(op.inputs.front().name);
    if (sizes_known) op.check(call);
    py::list declared;
    for (const Operand& output : call.declared_outputs()) declared.append(output.present);
    bool writes = false;
    for (size_t i = 0; i < op.inputs.size(); ++i) writes |= call.updates(i);
    return py::make_tuple(encode_arguments(arguments), declared, writes);
  });
}

py::dict describe_slots(const std::vector<Slot>& slots) {
  py::dict traits;
  for (const Slot& slot : slots) traits[slot.name] = slot.traits;
  return traits;
}

// Each operator's index, inputs and outputs, by its name.
py::dict describe_operators() {
  if (!kAllRegistered) fail<RuntimeError>("a family has at most ", kMostOperators, " operators");
  py::dict described;
  for (size_t index = 0; index < operators().size(); ++index) {
    const Operator& op = operators()[index];
    described[op.name] =
        py::make_tuple(index, describe_slots(op.inputs), describe_slots(op.outputs));
  }
  return described;
}

}  // namespace
}  // namespace paddle_ops

PYBIND11_MODULE(paddle_ops_binding, module) {
  module.def("call_directly", paddle_ops::call_directly);
#ifdef PADDLE_OPS_WITH_GRAD_NODE
  if (paddle_ops::grad_node_base_is_as_declared()) {
    module.def("call_with_grad_node", paddle_ops::call_with_grad_node);
    module.def("record_python", paddle_ops::PythonNode::record);
  }
#endif
  module.def("call_registered", paddle_ops::call_registered);
  module.def("prepare_traced", paddle_ops::prepare_traced);
  module.def("describe_operators", paddle_ops::describe_operators);
}
