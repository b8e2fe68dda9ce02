// Chooses among the kernels.
#pragma once

#include "channel_norm/channel_first.cuh"
#include "channel_norm/channel_last.cuh"
#include "channel_norm/flat_backward.cuh"
#include "channel_norm/flat_forward.cuh"
#include "channel_norm/kernel.cuh"
#include "channel_norm/register_kernel.cuh"
#include "channel_norm/small_kernels.cuh"

namespace paddle_ops {

// Plans a call, and launches the pass that make_pass(rows of partial gradients) returns.
template <typename Pass, typename MakePass>
void run_pass(const ChannelShape& shape, DType dtype, bool sums, const Gpu& gpu,
              MakePass make_pass) {
  if (shape.sets() * shape.groups() > INT32_MAX || shape.channels > INT32_MAX / 2) {
    fail<ValueError>("x must have under 2^31 groups and 2^30 channels on the GPU, but has ",
                     shape.sets() * shape.groups(), " and ", shape.channels);
  }
  dispatch_float(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const Job job{shape, kVectorLength<T>, Pass::kInputs, sizeof(typename Pass::Total), sums, gpu};
    if (is_flat(shape, job.vector)) {
      if constexpr (Pass::kFindsMean) {
        return launch_flat_forward<T>(job, make_pass(0));
      } else {
        const FlatBackwardPlan plan(job);
        return launch_flat_backward<T>(plan, make_pass(plan.parts), gpu);
      }
    }
    if (SmallPlan::suits(job)) {
      const SmallPlan plan(job);
      return launch_small<T>(plan, make_pass(plan.rows()), job);
    }
    if (ChannelLastPlan::suits(job)) {
      const ChannelLastPlan plan(job);
      return launch_teams(plan.ragged ? channel_norm_kernel<T, ChannelLast<T, true>, Pass>
                                      : channel_norm_kernel<T, ChannelLast<T, false>, Pass>,
                          make_pass(shape.sets() * plan.parts), plan, job);
    }
    const ChannelFirstPlan plan(job);
    const Pass pass = make_pass(shape.sets() * plan.parts);
    if (fits_in_registers(job, plan)) {
      return launch(plan.ragged ? channel_norm_in_registers<T, true, Pass>
                                : channel_norm_in_registers<T, false, Pass>,
                    gpu, {dim3(plan.teams), dim3(plan.threads)}, pass, plan);
    }
    launch_teams(plan.ragged ? channel_norm_kernel<T, ChannelFirst<T, true>, Pass>
                             : channel_norm_kernel<T, ChannelFirst<T, false>, Pass>,
                 pass, plan, job);
  });
}

}  // namespace paddle_ops
