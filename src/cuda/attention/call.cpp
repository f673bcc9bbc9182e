#include "cuda/attention/call.hpp"

#include <algorithm>

#include "cuda/attention/split_keys.hpp"

namespace anyattn::cuda {

namespace {

using kernels::kStatisticsRows;

const Tensor& first_present(const Tensor& replacement, const auto& input) {
  return replacement.present() ? replacement : input.tensor();
}

kernels::RowMaps row_maps(const Tensor& tensor, int box_rows, int swizzle_bytes) {
  const int width = int(tensor.shape[3]), chunk = swizzle_bytes / 2;
  kernels::RowMaps maps{.first = tensor_map(tensor, box_rows, swizzle_bytes, std::min(width, chunk))};
  if (width > chunk && width % chunk != 0) maps.last = tensor_map(tensor, box_rows, swizzle_bytes, width % chunk);
  return maps;
}

}  // namespace

ForwardCall::ForwardCall(const Problem& problem, const ForwardTensors& tensors, const ForwardPlan& plan,
                         Workspace& workspace)
    : problem_(plan.key_splits > 0 || plan.writes_packed_heads ? with_packed_heads(problem) : problem),
      tensors_(tensors),
      plan_(plan),
      inputs_(problem_, plan.tiling, Pass::forward, tensors.lse != nullptr || tensors.lse_residual != nullptr,
              workspace),
      split_results_(problem, tensors, plan.key_splits, workspace) {}

void ForwardCall::enqueue(Launcher& launcher) const {
  inputs_.fill(launcher, Pass::forward);

  const Tensor& query = first_present(inputs_.quantised.query_bytes(), inputs_.query);
  const Tensor& key = first_present(inputs_.quantised.key_bytes(), inputs_.key);
  const Tensor& value = first_present(inputs_.quantised.value_bytes(), inputs_.finite);
  kernels::TmaForwardParams params{
      {.query = view_of(query),
       .key = view_of(key),
       .value = view_of(value),
       .output = view_of(plan_.writes_packed_heads ? with_packed_heads(tensors_.output, problem_) : tensors_.output),
       .lse = tensors_.lse,
       .lse_residual = tensors_.lse_residual,
       .output_residual = tensors_.output_residual,
       .scoring = inputs_.mask.scoring(),
       .query_tiles = kernels::Divisor(plan_.query_tiles),
       .heads = kernels::Divisor(problem_.heads),
       .quantised = inputs_.quantised.params(),
       .centres = inputs_.centres.centres(),
       .partials = split_results_.params().partials,
       .causal_order = plan_.causal_order},
      plan_.scheduler};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_maps = row_maps(query, tiling.tile_queries, tiling.tma_swizzle);
    params.key_maps = row_maps(key, tiling.tile_keys, tiling.tma_swizzle);
    params.value_maps = uses_float8(problem_, Pass::forward)
                            ? row_maps(value, int(value.shape[2]), kernels::widest_swizzle(tiling.tile_keys))
                            : row_maps(value, tiling.tile_keys, tiling.tma_swizzle);
    if (tiling.stages_biases) params.bias_map = inputs_.mask.bias_map();
  }
  launcher.launch(tiling.kernel, plan_.geometry, params);
  split_results_.combine(launcher, plan_.combine);
}

BackwardCall::BackwardCall(const Problem& problem, const BackwardTensors& tensors, const BackwardPlan& plan,
                           Workspace& workspace)
    : problem_(problem),
      tensors_(tensors),
      plan_(plan),
      inputs_(problem, plan.tiling, Pass::backward, true, workspace),
      output_(tensors.output, workspace),
      grad_output_(tensors.grad_output, workspace, plan.tiling.streams_sectors),
      finite_grad_output_(problem, grad_output_, workspace),
      grad_weights_(problem, plan.tiling, workspace),
      buffers_(take_buffers(workspace)) {}

kernels::BackwardBuffers BackwardCall::take_buffers(Workspace& workspace) const {
  const kernels::BackwardSchedule& schedule = plan_.schedule;
  const int64_t row_blocks = ceil_div(problem_.queries, kStatisticsRows);
  const int64_t all_row_blocks = problem_.batch * problem_.heads * row_blocks;
  const int64_t queries = plan_.one_key_tile ? 0 : all_row_blocks * kStatisticsRows;
  const int64_t keys = (schedule.work_tiles - schedule.unsplit) / problem_.group() * plan_.tiling.tile_keys;
  const int64_t before_groups = 1 + (plan_.ordered ? int64_t{schedule.work_tiles} * plan_.tiling.order_counters : 0);
  const int64_t counter_count = before_groups + plan_.groups * kernels::kGroupCounters;
  kernels::BackwardBuffers buffers{
      .statistics = workspace.take<kernels::RowStatistics>(all_row_blocks),
      .row_blocks = int(row_blocks),
      .query_sums = workspace.take<float>(queries * plan_.query_copies * round_up(problem_.head_size, 8)),
      .row_sums = workspace.take<float>(plan_.sums_rows ? queries * plan_.query_copies : 0),
      .key_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.head_size, 8)),
      .value_sums = workspace.take<float>(keys * schedule.copies * round_up(problem_.value_size, 8)),
      .summed_queries = queries,
      .summed_keys = keys,
      .counters = workspace.take<int>(counter_count)};
  buffers.groups = {buffers.counters + before_groups,
                    workspace.take<std::byte>(plan_.group_places * plan_.tiling.group_bytes),
                    unsigned(plan_.group_places)};
  buffers.zeroed = buffers.query_sums;
  buffers.zeroed_runs =
      int64_t(reinterpret_cast<uintptr_t>(buffers.groups.memory) - reinterpret_cast<uintptr_t>(buffers.zeroed)) / 16;
  return buffers;
}

void BackwardCall::enqueue(Launcher& launcher) const {
  inputs_.fill(launcher, Pass::backward);
  output_.fill(launcher);
  grad_output_.fill(launcher);
  finite_grad_output_.fill(launcher, inputs_.mask, Pass::backward);
  grad_weights_.fill(launcher, grad_output_, inputs_.value, output_.tensor(), inputs_.mask.scoring());

  const Extents& mask_shape = tensors_.grad_mask.shape;
  const Tensor& key = first_present(inputs_.quantised.centred_key(), inputs_.key);
  kernels::TmaBackwardParams params{{.query = view_of(inputs_.finite.tensor()),
                                     .key = view_of(key),
                                     .value = inputs_.value.view(),
                                     .output = output_.view(),
                                     .grad_output = grad_output_.view(),
                                     .lse = tensors_.lse,
                                     .lse_residual = tensors_.lse_residual,
                                     .output_residual = tensors_.output_residual,
                                     .given_lse = tensors_.given.lse,
                                     .given_lse_residual = tensors_.given.lse_residual,
                                     .grad_lse = tensors_.grad_lse,
                                     .grad_query = view_of(tensors_.grad_query),
                                     .grad_key = view_of(tensors_.grad_key),
                                     .grad_value = view_of(tensors_.grad_value),
                                     .grad_mask = view_of(tensors_.grad_mask),
                                     .grad_mask_size = mask_shape[0] * mask_shape[1] * mask_shape[2] * mask_shape[3],
                                     .scoring = inputs_.mask.scoring(),
                                     .heads = kernels::Divisor(problem_.heads),
                                     .row_blocks = kernels::Divisor(buffers_.row_blocks),
                                     .schedule = plan_.schedule,
                                     .buffers = buffers_,
                                     .quantised = inputs_.quantised.params(),
                                     .grad_weights = grad_weights_.params(),
                                     .key_centres = inputs_.centres.centres().key,
                                     .centre_blocks = unsigned(inputs_.centres.sampling_blocks()),
                                     .statistics_wait = problem_.visibility.packing || inputs_.key.copied() ||
                                                        output_.copied() || grad_output_.copied() ||
                                                        uses_int8(problem_)}};
  const Tiling& tiling = plan_.tiling;
  if (tiling.tma_swizzle != 0) {
    params.query_maps = row_maps(inputs_.finite.tensor(), tiling.tile_queries, tiling.tma_swizzle);
    params.key_maps = row_maps(key, tiling.tile_keys, tiling.tma_swizzle);
    params.value_maps = row_maps(inputs_.value.tensor(), tiling.tile_keys, tiling.tma_swizzle);
    params.grad_output_maps = row_maps(finite_grad_output_.tensor(), tiling.tile_queries, tiling.tma_swizzle);
    if (tiling.stages_biases) params.bias_map = inputs_.mask.bias_map();
  }
  if (tiling.tma_swizzle != 0 && uses_int8(problem_)) {
    params.query_bytes_map = tensor_map(inputs_.quantised.query_bytes(), tiling.tile_queries, tiling.tma_swizzle);
    params.key_bytes_map = tensor_map(inputs_.quantised.key_bytes(), tiling.tile_keys, tiling.tma_swizzle);
  }
  launcher.launch(
      plan_.prepare,
      {params.centre_blocks + problem_.batch * problem_.heads * buffers_.row_blocks, kernels::kPrepareThreads}, params);
  params.grad_output = view_of(finite_grad_output_.tensor());
  launcher.launch(tiling.kernel, plan_.geometry, params);
  if (const int64_t rows = 2 * buffers_.summed_keys + buffers_.summed_queries; rows > 0)
    launcher.launch(plan_.finish, {rows / 64, 128}, params);
}

}  // namespace anyattn::cuda
