// A Call on real Paddle tensors, whichever door it came through.
#pragma once

#include "common/binding/paddle.h"
#include "common/call.h"

namespace paddle_ops {

inline Shape to_shape(const common::DDim& dims) {
  return Shape(dims.Get(), dims.Get() + std::max(dims.size(), 0));
}

// Fills in all but the name and wants_gradient.
inline void read_tensor(const Tensor& tensor, const char* name, Operand& operand) {
  if (!tensor.is_dense_tensor()) fail<TypeError>(name, " must be a dense Tensor on one device");
  operand.present = true;
  operand.dtype = from_paddle(tensor.dtype(), name);
  operand.shape = to_shape(tensor.dims());
  operand.strides = to_shape(tensor.strides());
  const bool empty = operand.numel() == 0;
  if (empty || operand.strides.size() != operand.shape.size()) {
    operand.strides = contiguous_strides(operand.shape);
  }
  if (!empty && !tensor.initialized()) fail<ValueError>(name, " holds no data");
  operand.data = empty ? nullptr : const_cast<void*>(tensor.data());
}

// An empty tensor may have no allocation, and so no place.
inline std::optional<phi::Place> place_of(const Tensor& tensor) {
  try {
    return tensor.place();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

class TensorCall : public Call {
 public:
  // `tensors` has the inputs whose data the call may use; the others are undefined.
  TensorCall(const Operator& op, Arguments arguments, std::vector<Tensor> tensors)
      : Call(op, std::move(arguments)), tensors_(std::move(tensors)) {}

  ~TensorCall() override {
    if constexpr (kWithCuda) {
      try {
        if (previous_card_ >= 0 && previous_card_ != place_.GetDeviceId())
          switch_card(previous_card_);
      } catch (const RuntimeError&) {
        // The next CUDA call reports it; a destructor must not.
      }
    }
  }

  // One tensor for each output, undefined if it was not declared.
  std::vector<Tensor> forward() {
    results_.resize(op_.outputs.size());
    required(op_.inputs.front().name);
    enter(common_place());
    op_.check(*this);
    op_.declare(*this);
    op_.forward(*this);
    for (int slot : updated_inputs_) tensors_[slot].bump_inplace_version();
    return std::move(results_);
  }

  // Takes the saved outputs and the outputs' gradients. Returns one gradient for each input.
  std::vector<Tensor> backward(const std::vector<Tensor>& outputs,
                               const std::vector<Tensor>& gradients) {
    results_.resize(op_.inputs.size());
    output_gradients_.resize(gradients.size());
    std::optional<phi::Place> place;
    for (size_t i = 0; i < outputs.size(); ++i) {
      output_gradients_[i].name = op_.outputs[i].name;
      if (outputs[i].defined()) read_tensor(outputs[i], op_.outputs[i].name, outputs_[i]);
      if (!gradients[i].defined()) continue;
      read_tensor(gradients[i], op_.outputs[i].name, output_gradients_[i]);
      if (!place) place = place_of(gradients[i]);
    }
    // The saved tensors know better than a gradient that the user made.
    for (const auto* saved : {&outputs, const_cast<const std::vector<Tensor>*>(&tensors_)}) {
      const auto first = std::find_if(saved->begin(), saved->end(), holds_data);
      if (first != saved->end()) place = first->place();
    }
    enter(place.value_or(phi::CPUPlace()));
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs_[i].on_gpu = output_gradients_[i].on_gpu = on_gpu();
      if (holds_data(gradients[i]) && gradients[i].place() != place_) {
        fail<ValueError>("the gradient of ", op_.outputs[i].name, " must be on ",
                         place_.DebugString(), ", but is on ", gradients[i].place().DebugString());
      }
    }
    op_.backward(*this);
    return std::move(results_);
  }

  const phi::Place& place() const { return place_; }

  const Gpu& gpu() override {
#ifdef PADDLE_OPS_WITH_CUDA
    if (!gpu_.allocate) {
      static_cast<Card&>(gpu_) = describe_card(place_.GetDeviceId());
      gpu_.allocate = [this](size_t bytes) {
        return allocate({static_cast<int64_t>(bytes)}, DType::kUInt8, kTemporary);
      };
      gpu_.stream = some_tensor_here().stream();
    }
#endif
    return gpu_;
  }

  void cpu_matmul(const Operand& out, const Operand& lhs, const Operand& rhs, bool transpose_lhs,
                  bool transpose_rhs) override {
    const Tensor result =
        paddle::experimental::matmul(borrowed(lhs), borrowed(rhs), transpose_lhs, transpose_rhs);
    memcpy(out.data, result.data(), out.numel() * size_of(out.dtype));
  }

 private:
  static bool holds_data(const Tensor& tensor) {
    return tensor.initialized() && tensor.numel() > 0;
  }

  static Tensor borrowed(const Operand& matrix) {
    return paddle::from_blob(matrix.data, matrix.shape, to_paddle(matrix.dtype),
                             phi::DataLayout::NCHW, phi::CPUPlace());
  }

  phi::Place common_place() const {
    std::optional<phi::Place> place;
    const char* first = nullptr;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!tensors_[i].defined()) continue;
      const std::optional<phi::Place> own = place_of(tensors_[i]);
      if (!own || (op_.inputs[i].traits & kOrOnHost && is_on_host(*own))) continue;
      if (!place) place = own, first = op_.inputs[i].name;
      if (*own != *place) {
        fail<ValueError>(op_.inputs[i].name, " must be on ", place->DebugString(), ", like ", first,
                         ", but is on ", own->DebugString());
      }
    }
    return place.value_or(phi::CPUPlace());
  }

  static bool is_on_host(const phi::Place& place) {
    return place.GetType() == phi::AllocationType::CPU ||
           place.GetType() == phi::AllocationType::GPUPINNED;
  }

  // Paddle allocates on the current card and hands out its stream, so make the tensors' current.
  void enter(const phi::Place& place) {
    place_ = place;
    const bool gpu = place.GetType() == phi::AllocationType::GPU;
    if (!gpu && place.GetType() != phi::AllocationType::CPU) {
      fail<ValueError>("tensors must be on the CPU or a CUDA GPU, but are on ",
                       place.DebugString());
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const bool on_host = op_.inputs[i].traits & kOrOnHost && holds_data(tensors_[i]) &&
                           is_on_host(tensors_[i].place());
      arguments_.inputs[i].on_gpu = gpu && !on_host;
    }
    if (!gpu) return;
    if constexpr (kWithCuda) {
      previous_card_ = switch_card(place.GetDeviceId());
    } else {
      fail<RuntimeError>(
          "got a GPU tensor, but paddle_ops was built without CUDA because nvcc was not found. "
          "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME");
    }
  }

  const Tensor& some_tensor_here() {
    for (const auto* group : {&results_, &tensors_, &temporaries_}) {
      for (const Tensor& tensor : *group) {
        if (holds_data(tensor) && tensor.is_gpu()) return tensor;
      }
    }
    allocate({1}, DType::kUInt8, kTemporary);
    return temporaries_.back();
  }

  void* allocate(const Shape& shape, DType dtype, int result) override {
    Tensor& tensor = result == kTemporary ? temporaries_.emplace_back() : results_[result];
    tensor = new_tensor(shape, dtype, place_);
    const int64_t bytes = product(shape) * size_of(dtype);
    if (!on_gpu()) advise_huge_pages(tensor.data(), bytes);
    return bytes == 0 ? nullptr : tensor.data();
  }

  void set_strides(int result, const Shape& strides) override {
    static_cast<phi::DenseTensor&>(*results_[result].impl())
        .set_strides(common::make_ddim(strides));
  }

  std::vector<Tensor> tensors_;
  std::vector<Tensor> results_;
  std::vector<Tensor> temporaries_;
  phi::Place place_;
  Gpu gpu_;
  int previous_card_ = -1;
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

// The Python exception for the one in flight, and its message.
inline std::pair<const char*, std::string> describe_failure(const std::string& function) {
  const auto named = [&](const std::exception& error) { return function + ": " + error.what(); };
  try {
    throw;
  } catch (const ValueError& error) {
    return {"ValueError", named(error)};
  } catch (const TypeError& error) {
    return {"TypeError", named(error)};
  } catch (const std::bad_alloc&) {
    return {"MemoryError", function + ": out of memory"};
  } catch (const std::exception& error) {
    const char* exhausted = std::strstr(error.what(), "ResourceExhausted");  // after Paddle's trace
    if (exhausted) return {"MemoryError", function + ": " + exhausted};
    return {"RuntimeError", named(error)};
  }
}

}  // namespace paddle_ops
