// Records an eager call in Paddle's autograd graph. One kind of node serves every operator: its
// incoming slots are the operator's outputs, and its outgoing slots the inputs.
#pragma once

#include "common/binding/eager_internals.h"
#include "common/binding/errors.h"
#include "common/binding/python_arguments.h"

namespace paddle_ops {

// Makes a node the producer of a tensor. `object` is the tensor in Python, made by this function.
inline py::object produced_by(const std::shared_ptr<egr::GradNodeBase>& node, size_t slot,
                              Tensor& tensor) {
  static PyObject* const kStopGradient = PyUnicode_InternFromString("stop_gradient");
  egr::AutogradMeta* meta = egr::EagerUtils::autograd_meta(&tensor);
  egr::EagerUtils::SetOutRankWithSlot(meta, slot);
  egr::EagerUtils::SetHistory(meta, node);
  // Only Python can reach the flag. Set any earlier, it would make the tensor a leaf.
  py::object object = to_python(tensor);
  py::setattr(object, kStopGradient, Py_False);
  node->SetGradInMeta(tensor, slot);
  return object;
}

// Produces the gradients under create_graph, so that differentiating them is an error, not zero.
class SecondDerivativeNode final : public egr::GradNodeBase {
 public:
  static void record(const std::string& function, std::vector<Tensor>& gradients,
                     const std::vector<Tensor>& sources) {
    const auto node =
        std::make_shared<SecondDerivativeNode>(function, gradients.size(), sources.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i].defined()) node->SetGradOutMeta(sources[i], i);
    }
    const py::gil_scoped_acquire locked;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) produced_by(node, i, gradients[i]);
    }
  }

  SecondDerivativeNode(const std::string& function, size_t gradients, size_t sources)
      : GradNodeBase(gradients, sources), function_(function) {}

  egr::Slots operator()(egr::Slots&, bool, bool) override {
    PADDLE_THROW(phi::errors::InvalidArgument("%s: %s", function_, kNoSecondDerivative));
  }

  void ClearTensorWrappers() override {}
  std::shared_ptr<GradNodeBase> Copy() const override {
    return std::make_shared<SecondDerivativeNode>(*this);
  }
  std::string name() override { return "paddle_ops_second_derivative"; }

 private:
  std::string function_;
};

// One for each incoming slot, undefined where the result went unused.
inline std::vector<Tensor> gradients_in(const egr::Slots& hooked) {
  std::vector<Tensor> gradients(hooked.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!hooked[i].empty() && has_value(hooked[i][0])) gradients[i] = hooked[i][0];
  }
  return gradients;
}

// What a node returns. The engine counts on one entry for each edge, be it undefined.
template <typename HasEdge>
egr::Slots outgoing_slots(egr::GradNodeBase& node, const egr::Slots& hooked,
                          std::vector<Tensor> results, HasEdge has_edge) {
  egr::Slots outgoing(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (has_edge(i)) outgoing[i].push_back(std::move(results[i]));
  }
#if PADDLE_OPS_PADDLE_MAJOR >= 3
  if (node.HasNodePostHook()) return node.ApplyNodePostHooks(outgoing, hooked);
#endif
  return outgoing;
}

class GradNode final : public egr::GradNodeBase {
 public:
  // Takes a call whose forward has given these results, and returns them for Python.
  static py::tuple record(TensorCall& call, std::vector<Tensor> results) {
    const Operator& op = call.op();
    const auto node = std::make_shared<GradNode>(op, call.place());
    py::tuple objects(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const bool differentiable = results[i].defined() && op.outputs[i].traits & kDifferentiable;
      objects[i] = differentiable ? produced_by(node, i, results[i]) : to_python(results[i]);
    }

    // Hooks give a saved tensor new memory, but Paddle keeps its strides and offset.
    const bool hooked = egr::SavedTensorsHooks::GetInstance().pack_hook;
    node->saved_.reserve(op.inputs.size() + op.outputs.size());
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (call.arguments().inputs[i].wants_gradient) node->SetGradOutMeta(call.inputs()[i], i);
      if (!call.backward_reads(i)) continue;
      if (hooked) call.pack(i);
      node->saved_.emplace_back(i, call.inputs()[i]);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined() || !(op.outputs[i].traits & kSaved)) continue;
      node->saved_.emplace_back(op.inputs.size() + i, results[i]);
    }
    call.hand_over(node->arguments_, node->outputs_);
    return objects;
  }

  GradNode(const Operator& op, const phi::Place& place)
      : GradNodeBase(op.outputs.size(), op.inputs.size()), op_(op), place_(place) {}

  egr::Slots operator()(egr::Slots& incoming, bool create_graph, bool) override {
    if (cleared_) {
      PADDLE_THROW(phi::errors::PreconditionNotMet(
          "%s: an earlier backward has freed the saved tensors; give that one retain_graph=True",
          arguments_.function));
    }
    const egr::Slots hooked = ApplyGradientHooks(incoming);
    std::vector<Tensor> inputs(op_.inputs.size()), outputs(op_.outputs.size());
    std::vector<Tensor> gradients = gradients_in(hooked);
    for (Saved& saved : saved_) {
      const bool is_input = saved.slot < inputs.size();
      (is_input ? inputs[saved.slot] : outputs[saved.slot - inputs.size()]) =
          saved.tensor.recover();
    }
    std::vector<Tensor> sources;
    if (create_graph) sources = inputs + outputs + gradients;

    std::vector<Tensor> results = raising_paddle_errors(arguments_.function, [&] {
      expect_shapes_of_outputs(gradients);
      return TensorCall(op_, arguments_, std::move(inputs))
          .backward(place_, outputs_, std::move(outputs), std::move(gradients));
    });
    if (create_graph) SecondDerivativeNode::record(arguments_.function, results, sources);
    return outgoing_slots(*this, hooked, std::move(results),
                          [&](size_t i) { return arguments_.inputs[i].wants_gradient; });
  }

  void ClearTensorWrappers() override {
    saved_.clear();
    cleared_ = true;
  }

  std::shared_ptr<GradNodeBase> Copy() const override { return std::make_shared<GradNode>(*this); }
  std::string name() override { return std::string("paddle_ops_") + op_.name; }

 private:
  struct Saved {
    Saved(size_t slot, const Tensor& tensor) : slot(slot), tensor(tensor, false) {}

    size_t slot;  // the inputs, then the outputs
    egr::TensorWrapper tensor;
  };

  // The engine passes on whatever a hook returns.
  void expect_shapes_of_outputs(const std::vector<Tensor>& gradients) const {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined() || gradients[i].shape() == outputs_[i].shape) continue;
      fail<ValueError>("the gradient of ", op_.outputs[i].name, " must have shape ",
                       outputs_[i].shape, ", but has ", gradients[i].shape());
    }
  }

  const Operator& op_;
  phi::Place place_;
  Arguments arguments_;
  std::vector<Operand> outputs_;
  std::vector<Saved> saved_;
  bool cleared_ = false;
};

}  // namespace paddle_ops
