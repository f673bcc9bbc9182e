#include "cuda/rowwise/call.hpp"

#include <algorithm>

#include "cuda/kernels/rowwise/params.hpp"
#include "cuda/rowwise/plan.hpp"

namespace anyattn::cuda {
namespace {

using namespace rowwise;
using kernels::AddPartialsParams;
using kernels::RowParams;

constexpr KernelFile kAddPartials{"rowwise/add_partials.cuh", "anyattn_add_partials"};
constexpr kernels::RowOperand RowParams::*kOperands[kRoles] = {
    &RowParams::x,     &RowParams::y,   &RowParams::gate, &RowParams::weight, &RowParams::bias,  &RowParams::scale,
    &RowParams::shift, &RowParams::cos, &RowParams::sin,  &RowParams::sum,    &RowParams::output};

kernels::View view_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

Card card_for(const Problem& problem, int architecture) {
  if (architecture != 0) return find_card(0, architecture);
  if (problem.device.type != DeviceType::cuda)
    fail<Unsupported>("the row-wise kernels need a CUDA device, not ", problem.device);
  const Card card = find_card(problem.device.index, 0);
  if (card.architecture < 75) fail<Unsupported>("the row-wise kernels need an sm_75 card or a newer one");
  if (const auto why = compiler_objection(problem.device.index)) fail<Unsupported>(*why);
  return card;
}

/// The kernels' arguments.
struct Call {
  Call(const Problem& problem, const RowPlan& plan, Workspace& workspace)
      : rows{.tokens = int(problem.tokens),
             .tokens_per_block = int(plan.tokens_per_block),
             .blocks_per_sample = int(plan.blocks_per_sample),
             .eps = problem.eps,
             .weight_offset = problem.weight_offset},
        partials{.channels = int(problem.channels),
                 .column_blocks = int(ceil_div(problem.channels, AddPartialsParams::kColumns))} {
    for (size_t role = 0; role < kRoles; ++role) {
      const Tensor& gradient = problem[role].gradient;
      rows.*kOperands[role] = {view_of(problem[role].value),
                               is_summed(problem, role) ? add_sum(problem, gradient, workspace) : view_of(gradient)};
    }
  }

  /// Partial sums are (blocks, heads, channels). The gradient has a row for each head, or each sample, or just one.
  kernels::View add_sum(const Problem& problem, const Tensor& gradient, Workspace& workspace) {
    const int64_t width = round_up(problem.channels, kernels::kChunk), block_stride = gradient.shape[1] * width;
    const int64_t blocks = problem.batch * rows.blocks_per_sample;
    const bool per_sample = gradient.shape[0] != 1;
    float* memory = workspace.take<float>(blocks * block_stride);
    const int results = int(gradient.shape[0] * gradient.shape[1]);
    partials.sums[sums++] = {.partials = memory,
                             .result_stride = per_sample ? rows.blocks_per_sample * block_stride : width,
                             .term_stride = block_stride,
                             .results = results,
                             .terms = per_sample ? rows.blocks_per_sample : int(blocks),
                             .gradient = gradient.data,
                             .row_stride = gradient.strides[per_sample ? 0 : 1],
                             .channel_stride = gradient.strides[3],
                             .is_float32 = gradient.dtype == DType::float32,
                             .is_bfloat16 = gradient.dtype == DType::bfloat16};
    partials.most_results = std::max(partials.most_results, results);
    return {memory, block_stride, width, 0, 1};
  }

  RowParams rows;
  AddPartialsParams partials;
  int64_t sums = 0;
};

bool has_no_channels(const Problem& problem) { return problem.heads == 0 || problem.channels == 0; }

}  // namespace

size_t run_rows(const Problem& problem, const Context& context) {
  const Card card = card_for(problem, 0);
  if (has_no_channels(problem)) {
    if (problem.channels != 0 && problem[kWeight].gradient.present()) fail<Unsupported>("x has no heads");
    return 0;
  }
  const RowPlan plan = plan_rows(problem, card);
  Workspace measured;
  const Call layout(problem, plan, measured);
  if (auto workspace = context.workspace(measured.bytes())) {
    const Call call(problem, plan, *workspace);
    Launcher launcher(problem.device.index, card.architecture, context.stream);
    if (plan.geometry.blocks > 0) launcher.launch(plan.kernel, plan.geometry, call.rows);
    if (const int64_t blocks = call.sums * call.partials.most_results * call.partials.column_blocks; blocks > 0) {
      launcher.launch(Kernel(kAddPartials), {blocks, AddPartialsParams::kThreads}, call.partials);
    }
  }
  return measured.bytes();
}

std::string compile_rows(const Problem& problem, int architecture) {
  const Card card = card_for(problem, architecture);
  if (has_no_channels(problem)) return "";
  const Target target{card.architecture, architecture != 0 ? architecture : real_architecture(problem.device.index)};
  const RowPlan plan = plan_rows(problem, card);
  Workspace measured;
  const bool has_sums = Call(problem, plan, measured).sums > 0;
  return plan.kernel.compile(target) + (has_sums ? Kernel(kAddPartials).compile(target) : "");
}

}  // namespace anyattn::cuda
