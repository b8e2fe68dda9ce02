// The launcher of each kernel, and what they share. Each needs can_run() of select.h to hold.
#pragma once

#include "common/cuda/launch.cuh"
#include "row_norm/formulas.h"
#include "row_norm/select.h"

namespace paddle_ops {

void forward_general(const RowNormForward& args, const Gpu& gpu);
void forward_narrow(const RowNormForward& args, const Gpu& gpu);
void forward_wide(const RowNormForward& args, const Gpu& gpu);

void backward_general(const RowNormBackward& args, const Gpu& gpu);
void backward_many_rows(const RowNormBackward& args, const Gpu& gpu);
void backward_separate_rows(const RowNormBackward& args, const Gpu& gpu);

// Whether many_rows needs no cluster, or the device can hold one. A MIG instance may not.
bool has_room_for_many_rows(const RowNormBackward& args, const Gpu& gpu);

using Statistics = RowStatistics<float>;

// Forward's second large input, if it has one.
enum class Extra { kNone, kResidual, kGate, kAdaptiveResidual, kRowGate };

PADDLE_OPS_INLINE constexpr bool adds(Extra extra) {
  return extra == Extra::kResidual || extra == Extra::kAdaptiveResidual;
}

template <int N>
__device__ __forceinline__ Floats<N> activated(const GateActivation& activation,
                                               const Floats<N>& z) {
  return Floats<N>::from([&](int i) { return activation.value(z[i], sigmoid(z[i])); });
}

// Calls f(Tag<T>, Tag<T or float>): the activations' type, and that of the sum or the parameters.
template <typename F>
void dispatch_types(DType activations, DType other, F&& f) {
  dispatch_float(activations,
                 [&](auto tag) { other == activations ? f(tag, tag) : f(tag, Tag<float>()); });
}

// Where blocks write their sums for the parameters: a row for each of a sample's `parts`. With one
// part these are the gradients themselves, and otherwise float32 scratch.
struct PartialGradients {
  Buffer dweight, dbias, dgate;

  static PartialGradients of(const RowNormBackward& args, int parts, const Gpu& gpu) {
    const auto rows_for = [&](const Buffer& gradient) {
      if (!gradient || parts == 1) return gradient;
      return Buffer{gpu.scratch<float>(args.samples() * parts * args.width)};
    };
    return {rows_for(args.dweight), rows_for(args.dbias), rows_for(args.dgate)};
  }

  // Adds the parts in a fixed order, once the kernel is launched.
  void add_up(const RowNormBackward& args, int parts, const Gpu& gpu) const {
    if (parts == 1) return;
    const auto sum = [&](const Buffer& partials, const Buffer& gradient) {
      return PartialSum{partials.as<float>(), gradient, args.width, parts, args.samples()};
    };
    sum_partials(gpu, {sum(dweight, args.dweight), sum(dbias, args.dbias), sum(dgate, args.dgate)});
  }
};

}  // namespace paddle_ops
