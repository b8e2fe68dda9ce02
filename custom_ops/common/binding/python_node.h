// A grad node whose backward is a Python function. Paddle's own, that of PyLayer, crashes the
// process in a second backward after retain_graph=True.
#pragma once

#include "common/binding/grad_node.h"

namespace paddle_ops {

class PythonNode final : public egr::GradNodeBase {
 public:
  // Returns the outputs as functions of the inputs. `backward` takes a gradient or None for each
  // output, and returns one for each input.
  static py::tuple record(const std::string& function, py::tuple inputs, py::tuple outputs,
                          py::object backward) {
    const auto node = std::make_shared<PythonNode>(function, inputs.size(), outputs.size());
    node->backward_.reset(new py::object(std::move(backward)), [](py::object* object) {
      const py::gil_scoped_acquire locked;
      delete object;
    });
    for (size_t i = 0; i < inputs.size(); ++i) {
      node->wanted_[i] = needs_gradient(inputs[i]);
      if (node->wanted_[i]) node->SetGradOutMeta(tensor_of(inputs[i]), i);
    }
    py::tuple objects(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      Tensor output(tensor_of(outputs[i]).impl());
      objects[i] = produced_by(node, i, output);
    }
    return objects;
  }

  PythonNode(const std::string& function, size_t inputs, size_t outputs)
      : GradNodeBase(outputs, inputs), function_(function), wanted_(inputs) {}

  egr::Slots operator()(egr::Slots& incoming, bool create_graph, bool) override {
    const egr::Slots hooked = ApplyGradientHooks(incoming);
    std::vector<Tensor> gradients = gradients_in(hooked), results(wanted_.size());
    raising_paddle_errors(function_, [&] {
      const py::gil_scoped_acquire locked;
      const py::tuple returned = (*backward_)(*to_python(gradients));
      for (size_t i = 0; i < results.size(); ++i) {
        if (wanted_[i]) results[i] = Tensor(tensor_of(returned[i]).impl());
      }
    });
    if (create_graph) SecondDerivativeNode::record(function_, results, gradients);
    return outgoing_slots(*this, hooked, std::move(results), [&](size_t i) { return wanted_[i]; });
  }

  void ClearTensorWrappers() override {}
  std::shared_ptr<GradNodeBase> Copy() const override {
    return std::make_shared<PythonNode>(*this);
  }
  std::string name() override { return "paddle_ops_python"; }

 private:
  static Tensor tensor_of(py::handle object) {
    return paddle::pybind::CastPyArg2Tensor(object.ptr(), 0);
  }

  std::string function_;
  std::vector<bool> wanted_;
  std::shared_ptr<py::object> backward_;  // shared, since the engine copies nodes without the GIL
};

}  // namespace paddle_ops
