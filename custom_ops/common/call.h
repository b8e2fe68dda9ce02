// One call of an operator: its tensors and options by their Python names, its results, and memory.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "common/gpu.h"
#include "common/operand.h"
#include "common/operator.h"

namespace paddle_ops {

// A Python value of a type that no option takes, kept to be named in the error.
struct Unsupported {
  std::string type;
};

// Saved programs hold these alternatives' positions: add new ones at the end.
using OptionValue =
    std::variant<std::monostate, bool, int64_t, double, std::string, Shape, Unsupported>;

struct Option {
  std::string name;
  OptionValue value;
};

// All that a call is given.
struct Arguments {
  std::string function;  // the public function, for error messages
  bool records = false;
  std::vector<Operand> inputs;  // one for each of the operator's
  std::vector<Option> options;
};

class Call {
 public:
  Call(const Operator& op, Arguments arguments);
  virtual ~Call() = default;

  const Operator& op() const { return op_; }
  const Arguments& arguments() const { return arguments_; }
  const std::string& function() const { return arguments_.function; }
  // Whether a backward call may follow, so that saved outputs are needed.
  bool records() const { return arguments_.records; }
  bool on_gpu() const { return arguments_.inputs.front().on_gpu; }
  virtual const Gpu& gpu() = 0;

  // An input or an output; false if it was not given or not declared.
  const Operand& operator[](std::string_view name) const;
  // The same, but absence is a TypeError.
  const Operand& required(std::string_view name) const;

  // Options. None and not given are alike. A value of another type is a TypeError.
  bool has(std::string_view name) const;
  bool flag(std::string_view name) const;  // false if not given
  int64_t integer(std::string_view name) const;
  double number(std::string_view name) const;
  double number(std::string_view name, double otherwise) const;
  const std::string& text(std::string_view name) const;
  const Shape& integers(std::string_view name) const;
  // The option's position among `choices`, where "None" stands for None; else a ValueError.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;

  // Allocates an output, contiguous and uninitialised.
  void declare(std::string_view name, const Shape& shape, DType dtype);
  // The same with the last two axes swapped in memory. Not for a call that records.
  void declare_transposed(std::string_view name, const Shape& shape, DType dtype);

  // In backward: the incoming gradient of an output, which is absent if the output went unused.
  const Operand& gradient_of(std::string_view output) const;
  // In backward: allocates an input's gradient, in its dtype. Absent if none is wanted.
  Operand new_gradient(std::string_view input, const Shape& shape);

  // Contiguous, uninitialised memory on the call's place, which lasts as long as the call.
  Operand temporary(const Shape& shape, DType dtype);
  // Frees a temporary early, after the last kernel that uses it has been launched.
  virtual void release(const Operand& /*temporary*/) {}
  // These three return a view where they can and a copy where they must. Absent stays absent.
  Operand contiguous(const Operand& tensor);
  Operand reshaped(const Operand& tensor, const Shape& shape);  // any strides
  Operand as_rows(const Operand& tensor, const Shape& shape);   // the last stride is 1
  // Between tensors of one shape and dtype, with any strides.
  void copy(const Operand& to, const Operand& from);
  // Of a contiguous tensor; nothing if it is absent.
  void zero(const Operand& tensor);

  // Paddle's own matmul, on contiguous float32 or float64 matrices on the CPU. `out` is contiguous.
  virtual void cpu_matmul(const Operand& out, const Operand& lhs, const Operand& rhs,
                          bool transpose_lhs, bool transpose_rhs) = 0;

  // Whether forward writes the input at this position, and whether backward reads it.
  bool updates(size_t input) const {
    return op_.inputs[input].traits & kUpdated && arguments_.inputs[input] &&
           (!op_.updates || op_.updates(*this));
  }
  bool backward_reads(size_t input) const;

 protected:
  // Refuses updated inputs that share memory, with themselves or each other.
  void check_updates() const;

  static constexpr int kTemporary = -1;
  // `result` is the position of an output, or in backward of the input whose gradient this is.
  virtual void* allocate(const Shape& shape, DType dtype, int result) = 0;
  virtual void set_strides(int /*result*/, const Shape& /*strides*/) {}

  const Operator& op_;
  Arguments arguments_;
  std::vector<Operand> outputs_;
  std::vector<Operand> output_gradients_;

 private:
  Operand make(const char* name, const Shape& shape, DType dtype, int result);
  const OptionValue& option(std::string_view name) const;
};

// A Call without data, for shape and dtype inference and for checks while a graph is traced.
class ShapeCall : public Call {
 public:
  using Call::Call;

  const std::vector<Operand>& declared_outputs() {
    op_.declare(*this);
    return outputs_;
  }

  const Gpu& gpu() override { fail<RuntimeError>("shape inference has no GPU"); }

  void cpu_matmul(const Operand&, const Operand&, const Operand&, bool, bool) override {
    fail<RuntimeError>("shape inference has no data");
  }

 private:
  void* allocate(const Shape&, DType, int) override { return nullptr; }
};

}  // namespace paddle_ops
