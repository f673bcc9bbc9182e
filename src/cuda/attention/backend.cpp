#include "cuda/attention/backend.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/attention/call.hpp"
#include "cuda/attention/decoding.hpp"
#include "cuda/attention/enqueue.hpp"
#include "cuda/attention/split_keys.hpp"
#include "cuda/attention/tuned.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace anyattn::cuda {
namespace {

constexpr int kResultAlignment = 8;

/// The kernels count tokens and tiles in 32 bits, and add two such counts.
bool too_large(const Problem& problem) {
  constexpr int64_t kMaxCount = int64_t{1} << 28;
  const int64_t longest = std::max(problem.queries, problem.keys);
  return longest > kMaxCount || problem.batch * problem.heads > kMaxCount / ceil_div(longest, 16);
}

/// Whether several scores share an element of the mask or of its gradient.
bool broadcasts(const Tensor& mask, const Problem& problem) {
  const Extents scores{problem.batch, problem.heads, problem.queries, problem.keys};
  for (size_t axis = 0; axis < 4; ++axis) {
    if (mask.strides[axis] == 0 && scores[axis] > 1) return true;
  }
  return false;
}

constexpr const char* kUnorderedSum = "its sum of the mask's gradient over a broadcast axis is not deterministic";

std::optional<std::string> refusal_in_8_bits(const Problem& problem) {
  constexpr int64_t kMaxHeadSize = 256;
  if (problem.dtype() == DType::float32) return "its 8-bit kernels take bfloat16 and float16, not float32";
  if (const int64_t width = width_of(problem); width > kMaxHeadSize) {
    return concat("its 8-bit kernels take head sizes up to ", kMaxHeadSize, ", not ", width);
  }
  if (problem.softcap != 0 || problem.dropout != 0) return "its 8-bit kernels have no softcap and no dropout";
  if (problem.precision == Precision::int8_fp8 && (problem.has_mask(MaskKind::dense) || problem.visibility.blocks)) {
    return "FP8 scales cannot leave out the keys that a mask hides, unless it is the same for every query";
  }
  return std::nullopt;
}

std::string describe_tiles(const Tiling& tiling, const Geometry& geometry) {
  return concat("tiles of ", tiling.tile_queries, " queries x ", tiling.tile_keys, " keys",
                tiling.head_splits > 1 ? concat(" in ", tiling.head_splits, " head splits") : "", " on ",
                geometry.blocks, " blocks with ", geometry.shared_bytes, " bytes of shared memory");
}

std::string describe_tiles(const Problem& problem, const ForwardPlan& plan) {
  std::string text = describe_tiles(plan.tiling, plan.geometry);
  if ((plan.key_splits > 0 || plan.writes_packed_heads) && can_pack_heads(problem))
    text += "; a group's query heads share their tiles";
  if (plan.key_splits > 1) text += concat("; the keys are split into ", plan.key_splits, " parts");
  return text;
}

/// Any other tuning than the usual one is of the back end's own tiles.
bool decodes(const Problem& problem, const Card& card, const Choice& choice) {
  return choice.is_usual() && suits_decoding(problem, card);
}

}  // namespace

std::optional<std::string> CudaBackend::refusal(const Problem& problem, int architecture) const {
  if (problem.dtype() == DType::float64 || (problem.dtype() == DType::float32 && !limits_.takes_float32)) {
    return concat("it takes bfloat16 and float16", limits_.takes_float32 ? " and float32" : "", ", not ",
                  problem.dtype());
  }
  if (const int64_t width = width_of(problem); width > limits_.max_head_size) {
    return concat("it takes head sizes up to ", limits_.max_head_size, ", not ", width);
  }

  if (problem.query.empty() || problem.value.empty()) return "an axis is empty";
  if (auto why = uses_int8(problem) ? refusal_in_8_bits(problem) : std::nullopt) return why;
  if (too_large(problem)) return "the call has too many tiles to count in 32 bits";
  if (problem.mask_gradient && problem.softcap != 0) return "it has no gradient for the mask under a softcap";
  if (problem.mask_gradient && problem.deterministic && broadcasts(problem.visibility.mask, problem))
    return kUnorderedSum;
  const int found = find_card(problem.device().index, architecture).architecture;
  if (found < limits_.first_architecture || found > limits_.last_architecture) {
    return concat("it needs an sm_", limits_.first_architecture, " card",
                  limits_.last_architecture > limits_.first_architecture ? " or a newer one" : "",
                  ", and this one is sm_", found);
  }
  return architecture == 0 ? compiler_objection(problem.device().index) : std::nullopt;
}

bool CudaBackend::has_fp8(const Problem& problem, int architecture) const {
  return find_card(problem.device().index, architecture).architecture >= 89 &&
         !nvrtc_is_older(limits_.first_fp8_nvrtc, architecture == 0);
}

std::optional<std::string> CudaBackend::drawback(const Problem& problem, int architecture) const {
  Problem sampling = problem;
  sampling.needs_backward = false;
  const TunedCall* tuned = find_tuned(limits_.name, sampling, architecture);
  if (tuned == nullptr) return usual_drawback(problem, architecture);
  if (tuned->pays) return std::nullopt;
  return "anyattn tune found it no faster than more bits";
}

std::string CudaBackend::describe(const Problem& problem, int architecture) const {
  const Card card = find_card(problem.device().index, architecture);
  const TunedCall* tuned = find_tuned(limits_.name, problem, architecture);
  Choice forward_tiling = forward_choice(tuned), backward_tiling = backward_choice(tuned);
  const ForwardPlan forward = usual_forward(problem, card, forward_tiling);  // it also counts the offers
  std::string text = concat(limits_.name, " forward for sm_", card.architecture, ": ",
                            decodes(problem, card, forward_tiling)
                                ? cuda::describe(problem, plan_decoding(problem, card, problem.needs_backward))
                                : describe_tiles(problem, forward));
  if (forward.tiling.half_sums) text += "; each tile of P V is summed in float16";
  const auto tuning = [&] {
    return describe_tuning(limits_.name, problem, architecture, forward_tiling, backward_tiling);
  };
  if (!problem.needs_backward) return text + tuning();
  const BackwardPlan backward = usual_backward(problem, card, backward_tiling);
  text += concat("\n", limits_.name, " backward: ", describe_tiles(backward.tiling, backward.geometry));
  if (const auto& schedule = backward.schedule; schedule.splits > 1) {
    text += concat("; ", schedule.work_tiles - schedule.unsplit, " of ", schedule.work_tiles,
                   " work tiles are split into ", schedule.splits, " parts to fill the card");
  }
  return text + tuning();
}

std::string CudaBackend::compile(const Problem& problem, int architecture) const {
  const Card card = find_card(problem.device().index, architecture);
  const Target target{card.architecture, architecture != 0 ? architecture : real_architecture(problem.device().index)};
  std::vector<Kernel> list{AlignedInput::kernel(problem.dtype())};
  if (problem.visibility.packing) list.push_back(FiniteInput::kernel(problem));
  const auto add = [&](const Tiling& tiling, Pass pass) {
    for (const Kernel& kernel : PreparedMask::kernels_for(problem, tiling, pass)) list.push_back(kernel);
    for (const Kernel& kernel : PreparedCentres::kernels_for(problem, tiling, pass)) list.push_back(kernel);
    for (const Kernel& kernel : QuantisedInputs::kernels_for(problem, tiling, pass)) list.push_back(kernel);
    for (const Kernel& kernel : QuantisedGradWeights::kernels_for(problem, tiling)) list.push_back(kernel);
    list.push_back(tiling.kernel);
  };
  const TunedCall* tuned = find_tuned(limits_.name, problem, architecture);
  Choice forward_tiling = forward_choice(tuned), backward_tiling = backward_choice(tuned);
  if (decodes(problem, card, forward_tiling)) {
    const DecodingPlan plan = plan_decoding(problem, card, problem.needs_backward);
    list.push_back(plan.kernel);
    if (plan.key_splits > 1) list.push_back(plan.combine);
  } else {
    const ForwardPlan forward = usual_forward(problem, card, forward_tiling);
    add(forward.tiling, Pass::forward);
    if (forward.key_splits > 0) list.push_back(forward.combine);
  }
  if (problem.needs_backward) {
    const BackwardPlan backward = usual_backward(problem, card, backward_tiling);
    add(backward.tiling, Pass::backward);
    list.insert(list.end(), {backward.prepare, backward.finish});
  }
  std::string report;
  for (const Kernel& kernel : list) report += kernel.compile(target);
  return report;
}

size_t CudaBackend::run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const {
  const Card card = find_card(problem.device().index, 0);
  Choice choice = forward_choice(find_tuned(limits_.name, problem, 0));
  if (decodes(problem, card, choice)) {
    const DecodingPlan plan = plan_decoding(problem, card, tensors.output_residual != nullptr);
    return measure_and_enqueue<DecodingCall>(problem, tensors, plan, card, context);
  }
  const ForwardPlan plan = choose_forward(
      problem, card, {has_aligned_rows(tensors.output, kResultAlignment), tensors.output_residual != nullptr}, choice);
  return measure_and_enqueue<ForwardCall>(problem, tensors, plan, card, context);
}

size_t CudaBackend::run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const {
  if (problem.mask_gradient && problem.deterministic && broadcasts(tensors.grad_mask, problem)) {
    fail<Unsupported>("backend \"", limits_.name, "\" cannot run this call: ", kUnorderedSum);
  }
  Card card = find_card(problem.device().index, 0);
  Choice choice = backward_choice(find_tuned(limits_.name, problem, 0));
  Tiling tiling = tile_backward(problem, card, choice);
  if (tiling.group_blocks > 1) {  // its blocks wait for each other, so all of them must fit where the stream runs
    card.multiprocessors = usable_multiprocessors(problem.device().index, context.stream);
    tiling = tile_backward(problem, card, choice);
  }
  const bool aligned = has_aligned_rows(tensors.grad_query, kResultAlignment) &&
                       has_aligned_rows(tensors.grad_key, kResultAlignment) &&
                       has_aligned_rows(tensors.grad_value, kResultAlignment);
  const BackwardPlan plan =
      plan_backward(problem, card, tiling, {aligned, tensors.output_residual != nullptr, tensors.grad_lse != nullptr});
  return measure_and_enqueue<BackwardCall>(problem, tensors, plan, card, context);
}

ForwardPlan CudaBackend::choose_forward(const Problem& problem, const Card& card, const Given& given,
                                        Choice& choice) const {
  const Tiling usual = tile_forward(problem, card, choice);
  if (may_split_keys(problem)) {
    // The splits fill the card, so the best tiles are those that take the least time in all.
    const Problem packed = with_packed_heads(problem);
    Card lone = card;
    lone.multiprocessors = 1;
    const Tiling tiling = tile_forward(packed, lone, choice);
    const KeySplits splits = key_splits(problem, tiling, card);
    if (splits.count == 1 && problem.queries == 1 && !(given.residual && takes_residual(problem))) {
      ForwardPlan plan = plan_forward(packed, card, tiling, given);
      plan.writes_packed_heads = true;
      return plan;
    }
    if (splits.count == 1 ? can_pack_heads(problem) : splits.count > 1 && beats_usual(problem, tiling, splits, usual))
      return plan_forward(packed, card, tiling, given, splits.count);
  }
  return plan_forward(problem, card, usual, given);
}

ForwardPlan CudaBackend::usual_forward(const Problem& problem, const Card& card, Choice& choice) const {
  return choose_forward(problem, card, {problem.value_size % 8 == 0, problem.needs_backward}, choice);
}

BackwardPlan CudaBackend::usual_backward(const Problem& problem, const Card& card, Choice& choice) const {
  return plan_backward(problem, card, tile_backward(problem, card, choice),
                       {problem.head_size % 8 == 0 && problem.value_size % 8 == 0, true});
}

}  // namespace anyattn::cuda
