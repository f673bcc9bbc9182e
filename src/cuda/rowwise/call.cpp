#include "cuda/rowwise/call.hpp"

#include "cuda/rowwise/group_norm.hpp"
#include "cuda/rowwise/operands.hpp"
#include "cuda/rowwise/plan.hpp"

namespace anyattn::cuda {
namespace {

using namespace rowwise;
using kernels::RowParams;

constexpr kernels::RowOperand RowParams::*kOperands[kRoles] = {
    &RowParams::x,     &RowParams::y,   &RowParams::gate, &RowParams::weight, &RowParams::bias,  &RowParams::scale,
    &RowParams::shift, &RowParams::cos, &RowParams::sin,  &RowParams::sum,    &RowParams::output};

/// The kernels of every pass but a group norm's.
class RowCall {
 public:
  RowCall(const Problem& problem, const Card& card, Workspace& workspace)
      : plan_(plan_rows(problem, card)),
        params_{.tokens = int(problem.tokens),
                .tokens_per_block = int(plan_.tokens_per_block),
                .blocks_per_sample = int(plan_.blocks_per_sample),
                .eps = problem.eps,
                .weight_offset = problem.weight_offset},
        summed_(problem.channels) {
    for (size_t role = 0; role < kRoles; ++role) {
      kernels::RowOperand& operand = params_.*kOperands[role] = views_of(problem[role]);
      if (is_summed(problem, role)) operand.gradient = take_partial_sums(problem, problem[role].gradient, workspace);
    }
  }

  void enqueue(Launcher& launcher) const {
    if (plan_.geometry.blocks > 0) launcher.launch(plan_.kernel, plan_.geometry, params_);
    summed_.enqueue(launcher);
  }

  std::string compile(const Target& target) const { return plan_.kernel.compile(target) + summed_.compile(target); }

 private:
  /// They are (blocks, heads, channels). The gradient has a row for each sample, or for each head, or just one.
  kernels::View take_partial_sums(const Problem& problem, const Tensor& gradient, Workspace& workspace) {
    const int64_t width = round_up(problem.channels, kernels::kChunk), block_stride = gradient.shape[1] * width;
    const int64_t blocks = problem.batch * plan_.blocks_per_sample;
    const bool per_sample = gradient.shape[0] != 1;
    auto* memory = workspace.take<float>(blocks * block_stride);
    summed_.add({.partials = memory,
                 .result_stride = per_sample ? plan_.blocks_per_sample * block_stride : width,
                 .term_stride = block_stride,
                 .terms = int(per_sample ? plan_.blocks_per_sample : blocks)},
                gradient, per_sample ? 0 : 1, gradient.strides[3]);
    return {memory, block_stride, width, 0, 1};
  }

  RowPlan plan_;
  RowParams params_;
  SummedGradients summed_;
};

Card card_for(const Problem& problem, int architecture) {
  if (architecture != 0) return find_card(0, architecture);
  if (problem.device.type != DeviceType::cuda)
    fail<Unsupported>("the row-wise kernels need a CUDA device, not ", problem.device);
  const Card card = find_card(problem.device.index, 0);
  if (card.architecture < 75) fail<Unsupported>("the row-wise kernels need an sm_75 card or a newer one");
  if (const auto why = compiler_objection(problem.device.index)) fail<Unsupported>(*why);
  return card;
}

/// Whether there is nothing to write.
bool is_idle(const Problem& problem) {
  if (problem.operation == ANYATTN_GROUP_NORM) return false;
  if (problem.heads == 0 && problem[kWeight].gradient.present()) fail<Unsupported>("x has no heads");
  return problem.heads == 0 || problem.channels == 0;
}

template <class Call>
size_t measure_and_enqueue(const Problem& problem, const Card& card, const Context& context) {
  Workspace measured;
  const Call layout(problem, card, measured);
  if (auto workspace = context.workspace(measured.bytes())) {
    Launcher launcher(problem.device.index, card.architecture, context.stream);
    if (measured.bytes() == 0) {
      layout.enqueue(launcher);
    } else {
      Call(problem, card, *workspace).enqueue(launcher);
    }
  }
  return measured.bytes();
}

}  // namespace

size_t run_rows(const Problem& problem, const Context& context) {
  const Card card = card_for(problem, 0);
  if (is_idle(problem)) return 0;
  return problem.operation == ANYATTN_GROUP_NORM ? measure_and_enqueue<GroupNormCall>(problem, card, context)
                                                 : measure_and_enqueue<RowCall>(problem, card, context);
}

std::string compile_rows(const Problem& problem, int architecture) {
  const Card card = card_for(problem, architecture);
  if (is_idle(problem)) return "";
  const Target target{card.architecture, architecture != 0 ? architecture : real_architecture(problem.device.index)};
  Workspace measured;
  return problem.operation == ANYATTN_GROUP_NORM ? GroupNormCall(problem, card, measured).compile(target)
                                                 : RowCall(problem, card, measured).compile(target);
}

}  // namespace anyattn::cuda
