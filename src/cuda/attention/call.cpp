#include "cuda/attention/call.hpp"

namespace anyattn::cuda {

namespace {

using kernels::kStatisticsRows;

const Tensor& first_present(const Tensor& replacement, const AlignedInput& input) {
  return replacement.present() ? replacement : input.tensor();
}

}  // namespace

ForwardCall::ForwardCall(const Problem& problem, const ForwardTensors& tensors, const ForwardPlan& plan,
                         Workspace& workspace)
    : problem_(problem),
      tensors_(tensors),
      plan_(plan),
      inputs_(problem, plan.tiling, Pass::forward, tensors.lse != nullptr || tensors.lse_residual != nullptr,
              workspace) {}

void ForwardCall::enqueue(Launcher& launcher) const {
  inputs_.fill(launcher);

  const Tensor& query = first_present(inputs_.quantised.query_bytes(), inputs_.query);
  const Tensor& key = first_present(inputs_.quantised.key_bytes(), inputs_.key);
  const Tensor& value = first_present(inputs_.quantised.value_bytes(), inputs_.value);
  kernels::TmaForwardParams params{{.query = view_of(query),
                                    .key = view_of(key),
                                    .value = view_of(value),
                                    .output = view_of(tensors_.output),
                                    .lse = tensors_.lse,
                                    .lse_residual = tensors_.lse_residual,
                                    .scoring = inputs_.mask.scoring(),
                                    .query_tiles = kernels::Divisor(plan_.query_tiles),
                                    .heads = kernels::Divisor(problem_.heads),
                                    .quantised = inputs_.quantised.params(),
                                    .centres = inputs_.centres.centres()},
                                   plan_.scheduler};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_map = tensor_map(query, tiling.tile_queries, tiling.tma_swizzle);
    params.key_map = tensor_map(key, tiling.tile_keys, tiling.tma_swizzle);
    params.value_map = uses_float8(problem_, Pass::forward)
                           ? tensor_map(value, int(value.shape[2]), kernels::float8_swizzle(tiling.tile_keys))
                           : tensor_map(value, tiling.tile_keys, tiling.tma_swizzle);
  }
  launcher.launch(tiling.kernel, plan_.geometry, params);
}

BackwardCall::BackwardCall(const Problem& problem, const BackwardTensors& tensors, const BackwardPlan& plan,
                           Workspace& workspace)
    : problem_(problem),
      tensors_(tensors),
      plan_(plan),
      inputs_(problem, plan.tiling, Pass::backward, true, workspace),
      output_(tensors.output, workspace),
      grad_output_(tensors.grad_output, workspace),
      buffers_(take_buffers(workspace)) {}

kernels::BackwardBuffers BackwardCall::take_buffers(Workspace& workspace) const {
  const kernels::BackwardSchedule& schedule = plan_.schedule;
  const int64_t row_blocks = ceil_div(problem_.queries, kStatisticsRows);
  const int64_t all_row_blocks = problem_.batch * problem_.heads * row_blocks;
  const int64_t queries = plan_.one_key_tile ? 0 : all_row_blocks * kStatisticsRows;
  const int64_t keys = (schedule.work_tiles - schedule.unsplit) / problem_.group() * plan_.tiling.tile_keys;
  const int64_t before_groups = 1 + (plan_.ordered ? int64_t{schedule.work_tiles} * plan_.tiling.order_counters : 0);
  const int64_t counter_count = before_groups + plan_.groups * kernels::kGroupCounters;
  int* counters = workspace.take<int>(counter_count);
  return {.statistics = workspace.take<kernels::RowStatistics>(all_row_blocks),
          .row_blocks = int(row_blocks),
          .query_sums = workspace.take<float>(queries * plan_.query_copies * round_up(problem_.head_size, 8)),
          .row_sums = sums_rows(problem_) ? workspace.take<float>(queries * plan_.query_copies) : nullptr,
          .key_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.head_size, 8)),
          .value_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.value_size, 8)),
          .summed_queries = queries,
          .summed_keys = keys,
          .counters = counters,
          .counter_count = counter_count,
          .groups = {counters + before_groups, workspace.take<std::byte>(plan_.group_places * plan_.tiling.group_bytes),
                     unsigned(plan_.group_places)}};
}

void BackwardCall::enqueue(Launcher& launcher) const {
  inputs_.fill(launcher);
  output_.fill(launcher);
  grad_output_.fill(launcher);

  const Extents& mask_shape = tensors_.grad_mask.shape;
  const Tensor& key = first_present(inputs_.quantised.centred_key(), inputs_.key);
  kernels::TmaBackwardParams params{
      {.query = inputs_.query.view(),
       .key = view_of(key),
       .value = inputs_.value.view(),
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
       .scoring = inputs_.mask.scoring(),
       .schedule = plan_.schedule,
       .buffers = buffers_,
       .quantised = inputs_.quantised.params(),
       .key_centres = inputs_.centres.centres().key,
       .statistics_wait = output_.copied() || grad_output_.copied() || uses_int8(problem_)}};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_map = tensor_map(inputs_.query.tensor(), tiling.tile_queries, tiling.tma_swizzle);
    params.key_map = tensor_map(key, tiling.tile_keys, tiling.tma_swizzle);
    params.value_map = tensor_map(inputs_.value.tensor(), tiling.tile_keys, tiling.tma_swizzle);
    params.grad_output_map = tensor_map(grad_output_.tensor(), tiling.tile_queries, tiling.tma_swizzle);
  }
  if (tiling.tma_swizzle != 0 && uses_int8(problem_)) {
    params.query_bytes_map = tensor_map(inputs_.quantised.query_bytes(), tiling.tile_queries, tiling.tma_swizzle);
    params.key_bytes_map = tensor_map(inputs_.quantised.key_bytes(), tiling.tile_keys, tiling.tma_swizzle);
  }
  launcher.launch(plan_.prepare, {problem_.batch * problem_.heads * buffers_.row_blocks, 4 * kStatisticsRows}, params);
  launcher.launch(tiling.kernel, plan_.geometry, params);
  if (const int64_t rows = 2 * buffers_.summed_keys + buffers_.summed_queries; rows > 0)
    launcher.launch(plan_.finish, {rows / 64, 128}, params);
}

}  // namespace anyattn::cuda
