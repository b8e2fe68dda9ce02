// Forward keeps only `inner`, the first product's result. Backward sorts again, and frees each
// temporary before it allocates the next weight's gradient.

#include "moe/experts.h"

#include "moe/select.h"
#include "moe/sorted.h"

namespace paddle_ops {
namespace {

// A call's weights, each with adjacent elements along one of its last two axes.
struct Weights {
  Operand first[2], down;  // gate_up and nothing, or the gate's and up's
  ExpertWeights in_memory;

  explicit Weights(Call& call) : first{call["gate_up"], call["up"]}, down(call["down"]) {
    const bool unlike = first[1] && is_transposed(first[0]) != is_transposed(first[1]);
    for (Operand* weight : {&first[0], &first[1], &down}) {
      if (*weight && (unlike || !is_transposed(*weight)))
        *weight = call.as_rows(*weight, weight->shape);
    }
    const auto matrices = [&](const Operand& weight, const Operand& whole) {
      return matrices_of(call, is_transposed(whole) ? weight.transposed(1, 2) : weight);
    };
    const int width = down.dim(1);
    in_memory = {int(down.dim(0)),
                 int(down.dim(2)),
                 width,
                 matrices(first[0].sliced(2, 0, width), first[0]),
                 matrices(first[1] ? first[1] : first[0].sliced(2, width, width), first[0]),
                 matrices(down, down),
                 is_transposed(first[0]),
                 is_transposed(down)};
  }

  ExpertsKernel choose(Call& call, const KernelNames<3>& pass) const {
    if (!call.on_gpu()) return ExpertsKernel::kGeneral;
    const ExpertsProblem problem{in_memory, call["ids"].dim(0), call["ids"].dim(1),
                                 bool(call["inner"])};
    const auto runs = [&](ExpertsKernel kernel) { return can_run(kernel, problem, call.gpu()); };
    return choose_kernel(pass, select(problem, call.gpu()), runs);
  }
};

class Experts {
 public:
  Experts(Call& call, const Weights& weights, ExpertsKernel kernel, const Operand& routing_to_sort)
      : call_(call),
        weights_(weights),
        fused_(kernel == ExpertsKernel::kFused),
        apart_(call["up"]),
        hidden_(weights.in_memory.hidden),
        width_(weights.in_memory.width),
        sorted_(call, weights.in_memory.experts, routing_to_sort),
        products_(call, sorted_.rows(), sorted_.sizes) {}

  void forward() {
    const Operand activated = rows(width_);
    project_up(activated);
    const Operand outputs = rows(hidden_);
    products_.multiply(outputs, Form::kPlain, activated, weights_.down);
    combine(call_, call_["y"], outputs, sorted_.positions, call_["weights"]);
  }

  void backward(const Operand& dy) {
    const Operand &x = call_["x"], weighted = rows(width_), dinner = rows(2 * width_);
    project_down_backward(dy, weighted, dinner);

    if (const Operand dx = call_.new_gradient("x", x.shape)) {
      const Operand drows = call_.temporary({parts(), sorted_.rows(), hidden_}, x.dtype);
      for (int i = 0; i < parts(); ++i) {
        products_.multiply(matrix(drows, i), Form::kTransposedRhs, part(dinner, i),
                           weights_.first[i]);
      }
      combine(call_, dx, apart_ ? drows : matrix(drows, 0), sorted_.positions);
      call_.release(drows);
    }
    for (int i = 0; i < parts(); ++i) {
      weight_gradient(i == 0 ? "gate_up" : "up", part(dinner, i), x, true);
    }
    call_.release(dinner);
    weight_gradient("down", weighted, dy, false);
  }

 private:
  void project_up(const Operand& activated) {
    const Operand inner = call_["inner"] || fused_ ? call_["inner"] : rows(2 * width_);
    const Activate activate = describe_activation(inner, activated);
    if constexpr (kWithSm90a) {
      if (fused_) {
        const ExpertWeights& weights = weights_.in_memory;
        return project_up_fused(gathering(call_["x"], weights.gate, weights.first_is_transposed),
                                weights.up, tokens(), activate, call_.gpu());
      }
    }
    const Operand gathered = sorted_.gathered(call_, call_["x"]);
    for (int i = 0; i < parts(); ++i) {
      products_.multiply(part(inner, i), Form::kPlain, gathered, weights_.first[i]);
    }
    call_.release(gathered);
    run(call_, activate);
  }

  // Also gives the routing weights their gradient.
  void project_down_backward(const Operand& dy, const Operand& weighted, const Operand& dinner) {
    ActivateBackward step{describe_activation(call_["inner"], weighted), sorted_.row_weights};
    step.dinner = halves(dinner);
    step.parts = fused_ ? ceil_div(width_, kColumnsInDot) : 1;
    step.dots = call_.temporary({step.rows, step.parts}, sorted_.row_weights.dtype);
    if (!fused_) {
      const Operand gathered = sorted_.gathered(call_, dy), dactivated = rows(width_);
      products_.multiply(dactivated, Form::kTransposedRhs, gathered, weights_.down);
      step.dactivated = dactivated;
      run(call_, step);
      call_.release(gathered), call_.release(dactivated);
    } else if constexpr (kWithSm90a) {
      const ExpertWeights& weights = weights_.in_memory;
      project_down_backward_fused(gathering(dy, weights.down, !weights.down_is_transposed),
                                  tokens(), step, call_.gpu());
    }
    if (const Operand dweights = call_.new_gradient("weights", call_["weights"].shape)) {
      run(call_, SumDots{step.rows, sorted_.positions.as<int>(), step.dots, step.parts, dweights});
    }
  }

  // For each expert, by_rowᵀ · by_token, or its transpose.
  void weight_gradient(const char* name, const Operand& by_row, const Operand& by_token,
                       bool transposed) {
    const Operand out = call_.new_gradient(name, call_[name].shape);
    if (!out) return;
    if constexpr (kWithSm90a) {
      if (fused_) {
        const GroupedGemm gemm{Form::kTransposedLhs,
                               products_.groups(),
                               by_row.dim(1),
                               hidden_,
                               matrices_of(call_, by_row),
                               aligned_rows(call_, by_token),
                               {},
                               out};
        return weight_gradient_fused(gemm, tokens(), transposed, call_.gpu());
      }
    }
    const Operand gathered = sorted_.gathered(call_, by_token);
    products_.multiply(out, Form::kTransposedLhs, transposed ? gathered : by_row,
                       transposed ? by_row : gathered);
    call_.release(gathered);
  }

  // by_token · weight, for a fused kernel.
  GroupedGemm gathering(const Operand& by_token, const Matrices& weight, bool transposed) {
    const Form form = transposed ? Form::kTransposedRhs : Form::kPlain;
    return {form, products_.groups(), hidden_, width_, aligned_rows(call_, by_token), weight};
  }

  Activate describe_activation(const Operand& inner, const Operand& activated) const {
    return {sorted_.rows(), width_, call_.number("limit", INFINITY), halves(inner), activated};
  }

  // With the gate's and up's weights apart, there are two products, and `inner` holds one result
  // after the other.
  int parts() const { return apart_ ? 2 : 1; }

  Operand part(const Operand& inner, int i) const {
    return apart_ ? matrix(*inner.view({2, sorted_.rows(), width_}), i) : inner;
  }

  GatedRows halves(const Operand& inner) const {
    return {inner, inner + (apart_ ? sorted_.rows() * width_ : width_), 2 * width_ / parts()};
  }

  static Operand matrix(const Operand& stack, int i) {
    return *stack.sliced(0, i, 1).view(stack.dims(1, 3));
  }

  Operand rows(int64_t width) {
    return call_.temporary({sorted_.rows(), width}, weights_.down.dtype);
  }
  const int* tokens() const { return sorted_.tokens.as<int>(); }

  Call& call_;
  const Weights& weights_;
  const bool fused_, apart_;
  const int64_t hidden_, width_;
  const SortedChoices sorted_;
  Products products_;
};

bool is_empty(const Call& call) { return !call["ids"].data || !call["down"].data; }

}  // namespace

void experts_forward(Call& call) {
  if (is_empty(call)) return call.zero(call["y"]);
  const Weights weights(call);
  const ExpertsKernel kernel = weights.choose(call, kExpertsForwardKernels);
  if (kernel != ExpertsKernel::kFewTokens) return Experts(call, weights, kernel, {}).forward();
  if constexpr (kWithCuda) {
    const Operand& ids = call["ids"];
    run_gpu(FewTokens{weights.in_memory, int(ids.dim(0)), int(ids.dim(1)),
                      float(call.number("limit", INFINITY)), aligned_rows(call, call["x"]),
                      call.contiguous(ids), call.contiguous(call["weights"]), call["y"]},
            call.gpu());
  }
}

void experts_backward(Call& call) {
  const Operand& dy = call.gradient_of("y");
  if (dy.data && !is_empty(call)) {
    const Weights weights(call);
    return Experts(call, weights, weights.choose(call, kExpertsBackwardKernels), call["weights"])
        .backward(dy);
  }
  for (const char* name : {"x", "gate_up", "up", "down", "weights"}) {
    call.zero(call.new_gradient(name, call[name].shape));
  }
}

}  // namespace paddle_ops
