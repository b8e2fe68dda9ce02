// A Call on real Paddle tensors, whichever entry point it came through.
#pragma once

#include "common/binding/memory.h"
#include "common/call.h"
#include "common/overlap.h"

namespace paddle_ops {

// Fills in all but the name, on_gpu and wants_gradient.
inline void read_tensor(const Tensor& tensor, const char* name, Operand& operand) {
  if (!tensor.is_dense_tensor()) fail<TypeError>(name, " must be a dense Tensor on one device");
  const phi::DenseTensorMeta& meta = dense(tensor).meta();
  operand.present = true;
  operand.dtype = from_paddle(meta.dtype, name);
  operand.shape.assign(meta.dims.Get(), meta.dims.Get() + std::max(meta.dims.size(), 0));
  const bool empty = operand.numel() == 0;
  if (empty || meta.strides.size() != operand.rank()) {
    operand.strides = contiguous_strides(operand.shape);
  } else {
    operand.strides.assign(meta.strides.Get(), meta.strides.Get() + operand.rank());
  }
  if (!empty && !tensor.initialized()) fail<ValueError>(name, " holds no data");
  operand.data = empty ? nullptr : dense(tensor).data();
}

// False for what Paddle passes in place of an unused result's gradient.
inline bool has_value(const Tensor& tensor) {
  return tensor.defined() && (tensor.initialized() || tensor.numel() == 0);
}

inline bool holds_data(const Tensor& tensor) { return tensor.initialized() && tensor.numel() > 0; }

// An empty tensor may have no allocation, and so no place.
inline std::optional<phi::Place> place_of(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_dense_tensor() || !DenseMembers::memory(tensor))
    return std::nullopt;
  return tensor.place();
}

inline bool is_pinned(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::GPUPINNED;
}

inline bool is_on_host(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::CPU || is_pinned(place);
}

class TensorCall : public Call {
 public:
  // `tensors` has the inputs whose data the call may use; the others are undefined.
  TensorCall(const Operator& op, Arguments arguments, std::vector<Tensor> tensors)
      : Call(op, std::move(arguments)), tensors_(std::move(tensors)) {}

  ~TensorCall() override {
    if constexpr (kWithCuda) {
      try {
        if (previous_device_ >= 0 && previous_device_ != place_.GetDeviceId())
          switch_device(previous_device_);
      } catch (const RuntimeError&) {
        // The next CUDA call reports it; a destructor must not.
      }
    }
  }

  // One tensor for each output, undefined if it was not declared.
  std::vector<Tensor> forward() {
    results_.resize(op_.outputs.size());
    prepare_inputs();
    op_.declare(*this);
    op_.forward(*this);
    write_back();
    hold(tensors_);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (updates(i) && arguments_.inputs[i].data) tensors_[i].bump_inplace_version();
    }
    return std::move(results_);
  }

  // Checks the arguments, and copies each input that the kernels could not use where it is.
  void prepare_inputs() {
    required(op_.inputs.front().name);
    enter(common_place());
    op_.check(*this);
    check_updates();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!arguments_.inputs[i].data) continue;
      const bool pinned = arguments_.inputs[i].on_gpu && is_pinned(tensors_[i].place());
      if (pinned || may_be_overwritten(i)) replace_with_copy(i);
    }
  }

  // Leaves an input contiguous, and at the start of its memory.
  void pack(size_t slot) {
    const Operand& input = arguments_.inputs[slot];
    if (!input.data) return;
    const bool offset = dense(tensors_[slot]).meta().offset != 0;
    if (offset || input.strides != contiguous_strides(input.shape)) replace_with_copy(slot);
  }

  // Where a copy was updated, brings that to the caller's tensor.
  void write_back() {
    for (const Replaced& original : replaced_) {
      if (updates(original.slot)) {
        copy_and_release(original.tensor, original.operand, arguments_.inputs[original.slot]);
      }
    }
  }

  // Takes what forward declared, the saved outputs, and the outputs' gradients. Returns one
  // gradient for each input.
  std::vector<Tensor> backward(const phi::Place& place, const std::vector<Operand>& declared,
                               std::vector<Tensor> outputs, std::vector<Tensor> gradients) {
    in_backward_ = true;
    results_.resize(op_.inputs.size());
    output_gradients_.resize(gradients.size());
    enter(place);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      arguments_.inputs[i].data = nullptr;
      receive(tensors_[i], "the saved ", arguments_.inputs[i]);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      output_gradients_[i].name = op_.outputs[i].name;
      outputs_[i].on_gpu = output_gradients_[i].on_gpu = on_gpu();
      receive(outputs[i], "the saved ", outputs_[i]);
      if (holds_data(gradients[i]) && gradients[i].dtype() != to_paddle(declared[i].dtype)) {
        gradients[i] = paddle::experimental::cast(gradients[i], to_paddle(declared[i].dtype));
      }
      receive(gradients[i], "the gradient of ", output_gradients_[i]);
    }
    op_.backward(*this);
    hold(tensors_), hold(outputs), hold(gradients);
    return std::move(results_);
  }

  const phi::Place& place() const { return place_; }
  const std::vector<Tensor>& inputs() const { return tensors_; }

  // Ends the call, and gives away what backward must know of it.
  void hand_over(Arguments& arguments, std::vector<Operand>& outputs) {
    arguments = std::move(arguments_);
    outputs = std::move(outputs_);
  }

  const Gpu& gpu() override { return gpu_; }

  void release(const Operand& temporary) override {
    for (Tensor& tensor : temporaries_) {
      if (tensor.defined() && DenseMembers::memory(tensor)->ptr() == temporary.data) tensor = {};
    }
  }

  void cpu_matmul(const Operand& out, const Operand& lhs, const Operand& rhs, bool transpose_lhs,
                  bool transpose_rhs) override {
    const Tensor result =
        paddle::experimental::matmul(borrowed(lhs), borrowed(rhs), transpose_lhs, transpose_rhs);
    memcpy(out.data, result.data(), out.numel() * size_of(out.dtype));
  }

 private:
  // An input as the caller gave it.
  struct Replaced {
    size_t slot;
    Tensor tensor;
    Operand operand;
  };

  static Tensor borrowed(const Operand& matrix) {
    return paddle::from_blob(matrix.data, matrix.shape, to_paddle(matrix.dtype),
                             phi::DataLayout::NCHW, phi::CPUPlace());
  }

  // Pinned and empty tensors go where the others are. Pinned ones alone go to the current device.
  phi::Place common_place() const {
    std::optional<phi::Place> place, otherwise;
    const char* first = nullptr;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const std::optional<phi::Place> own = place_of(tensors_[i]);
      if (!own || (op_.inputs[i].traits & kOrOnHost && is_on_host(*own))) continue;
      if (is_pinned(*own)) {
        otherwise = phi::Place(phi::AllocationType::GPU, current_device());
      } else if (!arguments_.inputs[i].data) {
        if (!otherwise) otherwise = own;
      } else if (!place) {
        place = own, first = op_.inputs[i].name;
      } else if (*own != *place) {
        fail<ValueError>(op_.inputs[i].name, " must be on ", place->DebugString(), ", like ", first,
                         ", but is on ", own->DebugString());
      }
    }
    return place.value_or(otherwise.value_or(phi::CPUPlace()));
  }

  // Paddle allocates on the current device and hands out its stream, so make the tensors' current.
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
      arguments_.inputs[i].pinned = on_host && is_pinned(tensors_[i].place());
    }
    if (!gpu) return;
    if constexpr (kWithCuda) {
      previous_device_ = switch_device(place.GetDeviceId());
      static_cast<Device&>(gpu_) = describe_device(place.GetDeviceId());
      gpu_.stream = current_stream();
      gpu_.allocate = [this](size_t bytes) {
        return allocate({static_cast<int64_t>(bytes)}, DType::kUInt8, kTemporary);
      };
    } else {
      fail<RuntimeError>(
          "got a GPU tensor, but paddle_ops was built without CUDA because nvcc was not found. "
          "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME");
    }
  }

  // Tensors may come from another stream's pool, as those that a layer makes on the way do.
  void hold(const std::vector<Tensor>& tensors) const {
    if (!on_gpu()) return;
    for (const Tensor& tensor : tensors) {
      if (holds_data(tensor) && tensor.is_gpu()) hold_for_stream(tensor, gpu_.stream);
    }
  }

  bool may_be_overwritten(size_t slot) const {
    for (size_t other = 0; other < tensors_.size(); ++other) {
      if (updates(other) && spans_meet(arguments_.inputs[slot], arguments_.inputs[other])) {
        return !updates(slot);
      }
    }
    return false;
  }

  // The copy keeps the input's place in the autograd graph, and its count of changes in place.
  void replace_with_copy(size_t slot) {
    Tensor& tensor = tensors_[slot];
    replaced_.push_back({slot, tensor, arguments_.inputs[slot]});
    const Tensor copied = copy_of(tensor, arguments_.inputs[slot]);
    DenseMembers::inplace_version(copied) = DenseMembers::inplace_version(tensor);
    tensor.set_impl(copied.impl());
  }

  // Returns a contiguous copy of a tensor, and points its operand at that.
  Tensor copy_of(const Tensor& tensor, Operand& operand) {
    const Operand original = operand;
    const Tensor copied =
        operand.on_gpu
            ? new_tensor(operand.shape, operand.dtype, place_, private_pool_of(gpu_.stream))
            : new_tensor(operand.shape, operand.dtype, phi::CPUPlace());
    read_tensor(copied, operand.name, operand);
    copy_and_release(tensor, operand, original);
    return copied;
  }

  // Kernels can reach pinned memory, but its owner may use it as soon as the call returns.
  void copy_and_release(const Tensor& callers, const Operand& to, const Operand& from) {
    copy(to, from);
    if (to.on_gpu && is_pinned(callers.place())) wait_for_stream(gpu_.stream);
  }

  // In backward. A hook, or whoever made the gradient, may have put a tensor elsewhere.
  void receive(Tensor& tensor, const char* role, Operand& operand) {
    if (!tensor.defined()) return;
    read_tensor(tensor, operand.name, operand);
    if (!operand.data) return;
    const phi::Place& place = tensor.place();
    if (operand.on_gpu && is_pinned(place)) {
      tensor = copy_of(tensor, operand);
    } else if (operand.on_gpu ? place != place_ : !is_on_host(place)) {
      fail<ValueError>(role, operand.name, " must be on ", place_.DebugString(), ", but is on ",
                       place.DebugString());
    }
  }

  void* allocate(const Shape& shape, DType dtype, int result) override {
    const bool temporary = result == kTemporary;
    Tensor& tensor = temporary ? temporaries_.emplace_back() : results_[result];
    std::optional<Pool> pool;
    if (on_gpu()) {
      const bool statistic = !temporary && !in_backward_ && op_.outputs[result].traits == kSaved;
      pool = temporary || statistic ? private_pool_of(gpu_.stream) : pool_of(gpu_.stream);
    }
    tensor = new_tensor(shape, dtype, place_, pool);
    return product(shape) == 0 ? nullptr : DenseMembers::memory(tensor)->ptr();
  }

  void set_strides(int result, const Shape& strides) override {
    dense(results_[result]).set_strides(common::make_ddim(strides));
  }

  std::vector<Tensor> tensors_;
  std::vector<Replaced> replaced_;
  std::vector<Tensor> results_;
  std::vector<Tensor> temporaries_;
  phi::Place place_;
  Gpu gpu_;
  int previous_device_ = -1;
  bool in_backward_ = false;
};

}  // namespace paddle_ops
