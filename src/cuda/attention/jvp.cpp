#include "cuda/attention/jvp.hpp"

#include <algorithm>

#include "cuda/attention/enqueue.hpp"
#include "cuda/attention/prepared_mask.hpp"
#include "cuda/kernels/attention/jvp_params.hpp"
#include "cuda/kernels/attention/mma/jvp_params.hpp"
#include "cuda/runtime/tuning.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kHopperJvp{"attention/hopper/jvp.cuh", "anyattn_hopper_jvp"};
constexpr KernelFile kMmaJvp{"attention/mma/jvp.cuh", "anyattn_mma_jvp"};
constexpr const char* kOverrides = "ANYATTN_TUNE_JVP";

ANYATTN_CONFIG(JvpConfig, ANYATTN_JVP_FIELDS);
ANYATTN_CONFIG(HopperTuning, ANYATTN_HOPPER_JVP_FIELDS);
ANYATTN_CONFIG(MmaTuning, ANYATTN_MMA_JVP_FIELDS);

/// A thread holds whole rows of the tangent.
constexpr int64_t kMaxWidth = 256;

// clang-format off
constexpr Rule<HopperTuning> kHopperRules[] = {
    // width  warpgroups  keys  swizzle
    {64,     {2,          96,   128}},
    {128,    {2,          64,   128}},
    {160,    {2,          48,   64}},
    {192,    {2,          32,   128}},
    {256,    {1,          32,   128}},
};

// The first that fits the card.
constexpr Rule<MmaTuning> kMmaRules[] = {
    // width  warps  keys  stages
    {128,    {8,     64,   2}},
    {256,    {8,     32,   2}},
    {256,    {8,     32,   1}},
    {256,    {8,     16,   1}},
    {256,    {4,     32,   1}},
    {256,    {4,     16,   1}},
    {256,    {2,     16,   1}},
};
// clang-format on

Tiling hopper_tiling(const Problem& problem) {
  HopperTuning tuning =
      std::ranges::find_if(kHopperRules, [&](const auto& rule) { return rule.max_width >= width_of(problem); })->tuning;
  apply_overrides(kOverrides, tuning);
  return {.kernel = Kernel(kHopperJvp, tuning),
          .tile_queries = 64 * tuning.warpgroups,
          .tile_keys = tuning.keys,
          .threads = 128 * (tuning.warpgroups + 1),
          .shared_bytes = kernels::kHopperSharedBytes,
          .tma_swizzle = tuning.swizzle};
}

std::optional<Tiling> mma_tiling(const Problem& problem, const Card& card) {
  const bool floats =
      problem.dtype() == DType::float32 || (problem.dtype() == DType::bfloat16 && card.architecture < 80);
  for (const Rule<MmaTuning>& rule : kMmaRules) {
    MmaTuning tuning = rule.tuning;
    apply_overrides(kOverrides, tuning);
    const int bytes = kernels::mma::jvp_shared_bytes(16 * tuning.warps, tuning.keys, tuning.stages,
                                                     int(problem.head_size), int(problem.value_size), floats ? 4 : 2);
    if (rule.max_width < width_of(problem) || bytes > card.shared_bytes) continue;
    return Tiling{.kernel = Kernel(kMmaJvp, tuning),
                  .tile_queries = 16 * tuning.warps,
                  .tile_keys = tuning.keys,
                  .threads = 32 * tuning.warps,
                  .shared_bytes = bytes};
  }
  return std::nullopt;
}

/// The work tiles and the masks are those of a forward with the same tiles.
ForwardPlan plan_jvp(const Problem& problem, anyattn_backend backend, const Card& card, const Tangents& given,
                     bool aligned) {
  Tiling tiling = backend == ANYATTN_BACKEND_HOPPER ? hopper_tiling(problem) : mma_tiling(problem, card).value();
  tiling.kernel.add(JvpConfig{given.query.present(), given.key.present(), given.value.present(), 0});
  return plan_forward(problem, card, tiling, {.aligned = aligned, .residual = true});
}

/// An input and its tangent. Where that is missing, the input stands in for it, and is not read.
struct Dual {
  Dual(const Tensor& input, const Tensor& given, Workspace& workspace)
      : primal(input, workspace), tangent(given.present() ? given : primal.tensor(), workspace) {}

  AlignedInput primal, tangent;
};

class JvpCall {
 public:
  JvpCall(const Problem& problem, const JvpTensors& tensors, const ForwardPlan& plan, Workspace& workspace)
      : problem_(problem),
        tensors_(tensors),
        plan_(plan),
        query_(problem.query, tensors.tangents.query, workspace),
        key_(problem.key, tensors.tangents.key, workspace),
        value_(problem.value, tensors.tangents.value, workspace),
        output_(tensors.forward.output, workspace),
        mask_(problem, plan.tiling, Pass::forward, workspace) {
    const bool scores_move = tensors.tangents.query.present() || tensors.tangents.key.present();
    if (scores_move && problem.dtype() != DType::float32)
      trials_ = workspace.take<kernels::JvpTrial>(problem.batch * problem.heads * problem.queries);
  }

  void enqueue(Launcher& launcher) const {
    for (const Dual* dual : {&query_, &key_, &value_}) {
      dual->primal.fill(launcher);
      dual->tangent.fill(launcher);
    }
    output_.fill(launcher);
    mask_.fill(launcher, query_.primal, key_.primal);

    const kernels::ForwardParams forward{.query = query_.primal.view(),
                                         .key = key_.primal.view(),
                                         .value = value_.primal.view(),
                                         .output = output_.view(),
                                         .lse = tensors_.forward.lse,
                                         .output_residual = tensors_.forward.output_residual,
                                         .scoring = mask_.scoring(),
                                         .query_tiles = kernels::Divisor(plan_.query_tiles),
                                         .heads = kernels::Divisor(problem_.heads),
                                         .causal_order = plan_.causal_order};
    kernels::TmaJvpParams params{{forward, query_.tangent.view(), key_.tangent.view(), value_.tangent.view(),
                                  view_of(tensors_.tangent_output), tensors_.tangent_lse, trials_}};
    const Tiling& tiling = plan_.tiling;
    const auto map = [&](const Dual& dual, int rows, kernels::TensorMap& primal, kernels::TensorMap& tangent) {
      primal = tensor_map(dual.primal.tensor(), rows, tiling.tma_swizzle);
      tangent = tensor_map(dual.tangent.tensor(), rows, tiling.tma_swizzle);
    };
    if (tiling.tma_swizzle != 0) {
      map(query_, tiling.tile_queries, params.query_map, params.tangent_query_map);
      map(key_, tiling.tile_keys, params.key_map, params.tangent_key_map);
      map(value_, tiling.tile_keys, params.value_map, params.tangent_value_map);
    }
    launcher.launch(tiling.kernel, plan_.geometry, params);
    params.repeats = true;
    if (trials_ != nullptr) launcher.launch(tiling.kernel, plan_.geometry, params);
  }

 private:
  const Problem& problem_;
  const JvpTensors& tensors_;
  const ForwardPlan& plan_;
  Dual query_, key_, value_;
  AlignedInput output_;
  PreparedMask mask_;
  kernels::JvpTrial* trials_ = nullptr;
};

}  // namespace

std::optional<std::string> Jvp::refusal() const {
  const char* lacks = "it has no kernel for forward-mode AD";
  if (backend_ == ANYATTN_BACKEND_CPU) return lacks;
  if (problem_.visibility.packing) return concat(lacks, " of packed sequences");
  if (problem_.visibility.blocks) return concat(lacks, " under a block mask");
  const int64_t width = width_of(problem_);
  if (width > kMaxWidth) return concat(lacks, " at head sizes over ", kMaxWidth, ", such as ", width);
  if (backend_ == ANYATTN_BACKEND_MMA && !mma_tiling(problem_, find_card(problem_.device().index, architecture_)))
    return concat(lacks, " whose tiles fit this card in ", problem_.dtype(), " at head size ", width);
  return std::nullopt;
}

std::string Jvp::compile(const Tangents& given) const {
  const int index = problem_.device().index;
  const Card card = find_card(index, architecture_);
  const Target target{card.architecture, architecture_ != 0 ? architecture_ : real_architecture(index)};
  const Tiling tiling = plan_jvp(problem_, backend_, card, given, problem_.value_size % 8 == 0).tiling;
  std::string report;
  for (const Kernel& kernel : PreparedMask::kernels_for(problem_, tiling, Pass::forward))
    report += kernel.compile(target);
  return report + tiling.kernel.compile(target);
}

size_t Jvp::run(const JvpTensors& tensors, const Context& context) const {
  const Card card = find_card(problem_.device().index, 0);
  const ForwardPlan plan =
      plan_jvp(problem_, backend_, card, tensors.tangents, has_aligned_rows(tensors.tangent_output, 8));
  return measure_and_enqueue<JvpCall>(problem_, tensors, plan, card, context);
}

}  // namespace anyattn::cuda
