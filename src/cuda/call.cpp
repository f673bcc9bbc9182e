#include "cuda/call.hpp"

namespace anyattn::cuda {

using kernels::kStatisticsRows;

ForwardCall::ForwardCall(const Problem& problem, const ForwardTensors& tensors, const ForwardPlan& plan,
                         Workspace& workspace)
    : problem_(problem),
      tensors_(tensors),
      plan_(plan),
      query_(problem.query, workspace),
      key_(problem.key, workspace),
      value_(problem.value, workspace),
      mask_(problem, plan.tiling, Pass::forward, workspace) {}

void ForwardCall::enqueue(Launcher& launcher) const {
  for (const AlignedInput* input : {&query_, &key_, &value_}) input->fill(launcher);
  mask_.fill(launcher, query_, key_);

  kernels::TmaForwardParams params{{.query = query_.view(),
                                    .key = key_.view(),
                                    .value = value_.view(),
                                    .output = view_of(tensors_.output),
                                    .lse = tensors_.lse,
                                    .lse_residual = tensors_.lse_residual,
                                    .scoring = mask_.scoring(),
                                    .jobs = unsigned(problem_.batch * problem_.heads * plan_.query_tiles),
                                    .query_tiles = kernels::Divisor(plan_.query_tiles),
                                    .heads = kernels::Divisor(problem_.heads)}};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_map = query_.tensor_map(tiling.tile_queries, tiling.tma_swizzle);
    params.key_map = key_.tensor_map(tiling.tile_keys, tiling.tma_swizzle);
    params.value_map = value_.tensor_map(tiling.tile_keys, tiling.tma_swizzle);
  }
  launcher.launch(tiling.kernel, plan_.geometry, params);
}

BackwardCall::BackwardCall(const Problem& problem, const BackwardTensors& tensors, const BackwardPlan& plan,
                           Workspace& workspace)
    : problem_(problem),
      tensors_(tensors),
      plan_(plan),
      query_(problem.query, workspace),
      key_(problem.key, workspace),
      value_(problem.value, workspace),
      output_(tensors.output, workspace),
      grad_output_(tensors.grad_output, workspace),
      mask_(problem, plan.tiling, Pass::backward, workspace),
      buffers_(take_buffers(workspace)) {}

kernels::BackwardBuffers BackwardCall::take_buffers(Workspace& workspace) const {
  const kernels::BackwardSchedule& schedule = plan_.schedule;
  const int64_t row_blocks = ceil_div(problem_.queries, kStatisticsRows);
  const int64_t all_row_blocks = problem_.batch * problem_.heads * row_blocks;
  const int64_t queries = plan_.one_key_tile ? 0 : all_row_blocks * kStatisticsRows;
  const int64_t keys = (schedule.units - schedule.whole_units) / problem_.group() * plan_.tiling.tile_keys;
  const int64_t counters = 1 + (problem_.deterministic ? int64_t{schedule.units} * plan_.tiling.ordered_parts : 0);
  return {.statistics = workspace.take<kernels::RowStatistics>(all_row_blocks),
          .row_blocks = int(row_blocks),
          .query_sums = workspace.take<float>(queries * round_up(problem_.head_size, 8)),
          .key_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.head_size, 8)),
          .value_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.value_size, 8)),
          .summed_queries = queries,
          .summed_keys = keys,
          .counters = workspace.take<int>(counters),
          .counter_count = counters};
}

void BackwardCall::enqueue(Launcher& launcher) const {
  for (const AlignedInput* input : {&query_, &key_, &value_, &output_, &grad_output_}) input->fill(launcher);
  mask_.fill(launcher, query_, key_);

  const Extents& mask_shape = tensors_.grad_mask.shape;
  kernels::TmaBackwardParams params{{.query = query_.view(),
                                     .key = key_.view(),
                                     .value = value_.view(),
                                     .output = output_.view(),
                                     .grad_output = grad_output_.view(),
                                     .lse = tensors_.lse,
                                     .lse_residual = tensors_.lse_residual,
                                     .grad_lse = tensors_.grad_lse,
                                     .grad_query = view_of(tensors_.grad_query),
                                     .grad_key = view_of(tensors_.grad_key),
                                     .grad_value = view_of(tensors_.grad_value),
                                     .grad_mask = view_of(tensors_.grad_mask),
                                     .grad_mask_size = mask_shape[0] * mask_shape[1] * mask_shape[2] * mask_shape[3],
                                     .scoring = mask_.scoring(),
                                     .schedule = plan_.schedule,
                                     .buffers = buffers_}};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_map = query_.tensor_map(tiling.tile_queries, tiling.tma_swizzle);
    params.key_map = key_.tensor_map(tiling.tile_keys, tiling.tma_swizzle);
    params.value_map = value_.tensor_map(tiling.tile_keys, tiling.tma_swizzle);
    params.grad_output_map = grad_output_.tensor_map(tiling.tile_queries, tiling.tma_swizzle);
  }
  launcher.launch(plan_.prepare, {problem_.batch * problem_.heads * buffers_.row_blocks, 4 * kStatisticsRows}, params);
  launcher.launch(tiling.kernel, plan_.geometry, params);
  if (const int64_t rows = buffers_.summed_keys + buffers_.summed_queries; rows > 0)
    launcher.launch(plan_.finish, {rows / 64, 128}, params);
}

}  // namespace anyattn::cuda
