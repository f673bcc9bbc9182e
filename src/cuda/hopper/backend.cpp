#include "cuda/hopper/backend.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/hopper/plan.hpp"
#include "cuda/operands.hpp"

namespace anyattn::hopper {
namespace {

using cuda::AlignedInput;
using cuda::Kernel;
using cuda::ScannedMask;
using cuda::view_of;
using kernels::kBackwardQueries;

constexpr int kArchitecture = 90;
constexpr int kOutputAlignment = 8;

constexpr cuda::KernelFile kForward{"hopper/forward.cuh", "anyattn_hopper_forward"};
constexpr cuda::KernelFile kBackward{"hopper/backward.cuh", "anyattn_hopper_backward"};
constexpr cuda::KernelFile kPrepareBackward{"prepare_backward.cuh", "anyattn_prepare_backward"};
constexpr cuda::KernelFile kFinishBackward{"finish_backward.cuh", "anyattn_finish_backward"};

cuda::Card card_of(const Problem& problem, int architecture = 0) {
  return cuda::find_card(problem.device().index, architecture);
}

/// The kernels around the main one ignore masks and most tuning, so many configs share them.
Kernel companion(const cuda::KernelFile& file, const BackwardConfig& config) {
  Kernel kernel(file);
  kernel.define("element", config.element);
  kernel.define("head_size", config.head_size);
  kernel.define("value_size", config.value_size);
  kernel.define("tile_keys", config.tile_keys);
  kernel.define("aligned_gradients", config.aligned_gradients);
  return kernel;
}

/// A call with its plan made and its workspace laid out.
class ForwardCall {
 public:
  ForwardCall(const Problem& problem, const ForwardTensors& tensors, Workspace& workspace)
      : problem_(problem),
        tensors_(tensors),
        plan_(plan_forward(problem, card_of(problem), cuda::has_aligned_rows(tensors.output, kOutputAlignment))),
        query_(problem.query, workspace),
        key_(problem.key, workspace),
        value_(problem.value, workspace),
        mask_(problem, plan_.config.tile_keys, workspace) {}

  void enqueue(cuda::Launcher& launcher) const {
    const ForwardConfig& config = plan_.config;
    for (const AlignedInput* input : {&query_, &key_, &value_}) input->fill(launcher);
    mask_.fill(launcher);
    launcher.launch(Kernel(kForward, config), plan_.geometry,
                    kernels::ForwardParams{.query = query_.tensor_map(64 * config.warpgroups, config.swizzle),
                                           .key = key_.tensor_map(config.tile_keys, config.swizzle),
                                           .value = value_.tensor_map(config.tile_keys, config.swizzle),
                                           .output = view_of(tensors_.output),
                                           .lse = tensors_.lse,
                                           .lse_residual = tensors_.lse_residual,
                                           .mask = mask_.view(),
                                           .sizes = cuda::sizes_of(problem_),
                                           .scale = problem_.scale,
                                           .jobs = unsigned(problem_.batch * problem_.heads * plan_.query_tiles),
                                           .query_tiles = kernels::Divisor(plan_.query_tiles),
                                           .heads = kernels::Divisor(problem_.heads)});
  }

 private:
  const Problem& problem_;
  const ForwardTensors& tensors_;
  ForwardPlan plan_;
  AlignedInput query_, key_, value_;
  ScannedMask mask_;
};

class BackwardCall {
 public:
  BackwardCall(const Problem& problem, const BackwardTensors& tensors, Workspace& workspace)
      : problem_(problem),
        tensors_(tensors),
        plan_(plan_backward(problem, card_of(problem), aligned_gradients(tensors))),
        query_(problem.query, workspace),
        key_(problem.key, workspace),
        value_(problem.value, workspace),
        output_(tensors.output, workspace),
        grad_output_(tensors.grad_output, workspace),
        mask_(problem, plan_.config.tile_keys, workspace),
        buffers_(take_buffers(workspace)) {}

  void enqueue(cuda::Launcher& launcher) const {
    const BackwardConfig& config = plan_.config;
    const kernels::Sizes sizes = cuda::sizes_of(problem_);
    const kernels::Gradients gradients{view_of(tensors_.grad_query), view_of(tensors_.grad_key),
                                       view_of(tensors_.grad_value)};
    for (const AlignedInput* input : {&query_, &key_, &value_, &output_, &grad_output_}) input->fill(launcher);
    mask_.fill(launcher);

    launcher.launch(companion(kPrepareBackward, config), {query_tiles(), 4 * kBackwardQueries},
                    kernels::PrepareBackwardParams{.output = output_.view(),
                                                   .grad_output = grad_output_.view(),
                                                   .lse = tensors_.lse,
                                                   .lse_residual = tensors_.lse_residual,
                                                   .grad_lse = tensors_.grad_lse,
                                                   .buffers = buffers_,
                                                   .schedule = plan_.schedule,
                                                   .sizes = sizes});
    launcher.launch(Kernel(kBackward, config), plan_.geometry,
                    kernels::BackwardParams{.query = query_.tensor_map(kBackwardQueries, config.swizzle),
                                            .key = key_.tensor_map(config.tile_keys, config.swizzle),
                                            .value = value_.tensor_map(config.tile_keys, config.swizzle),
                                            .grad_output = grad_output_.tensor_map(kBackwardQueries, config.swizzle),
                                            .gradients = gradients,
                                            .buffers = buffers_,
                                            .schedule = plan_.schedule,
                                            .mask = mask_.view(),
                                            .sizes = sizes,
                                            .scale = problem_.scale});
    if (const int64_t rows = buffers_.summed_keys + buffers_.summed_queries; rows > 0) {
      launcher.launch(companion(kFinishBackward, config), {rows / 64, 128},
                      kernels::FinishBackwardParams{gradients, buffers_, plan_.schedule, sizes, problem_.scale});
    }
  }

 private:
  static bool aligned_gradients(const BackwardTensors& tensors) {
    return cuda::has_aligned_rows(tensors.grad_query, kOutputAlignment) &&
           cuda::has_aligned_rows(tensors.grad_key, kOutputAlignment) &&
           cuda::has_aligned_rows(tensors.grad_value, kOutputAlignment);
  }

  int64_t query_tiles() const { return problem_.batch * problem_.heads * plan_.schedule.query_tiles; }

  kernels::BackwardBuffers take_buffers(Workspace& workspace) const {
    const BackwardConfig& config = plan_.config;
    const int64_t queries = config.one_key_tile ? 0 : query_tiles() * kBackwardQueries;
    const int64_t keys = (plan_.schedule.units - plan_.schedule.whole_units) / problem_.group() * config.tile_keys;
    return {.statistics = workspace.take<kernels::RowStatistics>(query_tiles()),
            .query_sums = workspace.take<float>(queries * round_up(config.head_size, 8)),
            .key_sums = workspace.take<float>(keys * round_up(config.head_size, 8)),
            .value_sums = workspace.take<float>(keys * round_up(config.value_size, 8)),
            .summed_queries = queries,
            .summed_keys = keys,
            .next_job = workspace.take<int>(1)};
  }

  const Problem& problem_;
  const BackwardTensors& tensors_;
  BackwardPlan plan_;
  AlignedInput query_, key_, value_, output_, grad_output_;
  ScannedMask mask_;
  kernels::BackwardBuffers buffers_;
};

template <class Call, class Tensors>
size_t measure(const Problem& problem, const Tensors& tensors) {
  Workspace workspace;
  const Call call(problem, tensors, workspace);
  return workspace.bytes();
}

template <class Call, class Tensors>
void enqueue(const Problem& problem, const Tensors& tensors, const Context& context) {
  Workspace workspace(context.workspace);
  cuda::Launcher launcher(problem.device().index, context.stream);
  Call(problem, tensors, workspace).enqueue(launcher);
}

/// The plans for outputs as a framework allocates them.
ForwardPlan usual_forward(const Problem& problem, int architecture) {
  return plan_forward(problem, card_of(problem, architecture), problem.value_size % 8 == 0);
}
BackwardPlan usual_backward(const Problem& problem, int architecture) {
  return plan_backward(problem, card_of(problem, architecture),
                       problem.head_size % 8 == 0 && problem.value_size % 8 == 0);
}

class Hopper final : public Backend {
 public:
  std::optional<std::string> refusal(const Problem& problem, int architecture) const override {
    if (problem.dtype() != DType::bfloat16 && problem.dtype() != DType::float16) {
      return concat("it takes bfloat16 and float16, not ", problem.dtype());
    }
    if (const int64_t width = std::max(problem.head_size, problem.value_size); width > kMaxHeadSize) {
      return concat("it takes head sizes up to ", kMaxHeadSize, ", not ", width);
    }
    if (problem.query.empty() || problem.value.empty()) return "an axis is empty";
    if (problem.mask.present() && !problem.has_key_mask())
      return "it takes only masks that are the same for every query";
    if (problem.mask_gradient) return "it has no gradient for the mask";
    if (problem.band.left != Band::kOpen || (problem.band.right != Band::kOpen && problem.band.right != 0)) {
      return "it has no window";
    }
    if (problem.softcap != 0) return "it has no softcap";
    if (problem.packing) return "it has no packed sequences";
    if (problem.dropout != 0) return "it has no dropout";
    if (problem.deterministic && problem.needs_backward) return "its backward is not deterministic";
    const int64_t longest = std::max(problem.queries, problem.keys);
    if (longest > kMaxCount || problem.batch * problem.heads > kMaxCount / ceil_div(longest, 16)) {
      return "the call has too many tiles to count in 32 bits";
    }
    if (const int found = card_of(problem, architecture).architecture; found != kArchitecture) {
      return concat("it needs an sm_", kArchitecture, " card, and this one is sm_", found);
    }
    return std::nullopt;
  }

  std::string describe(const Problem& problem, int architecture) const override {
    const ForwardPlan forward = usual_forward(problem, architecture);
    std::string text = concat("hopper forward: tiles of ", 64 * forward.config.warpgroups, " queries x ",
                              forward.config.tile_keys, " keys on ", forward.geometry.blocks, " blocks");
    if (!problem.needs_backward) return text;
    const auto [config, geometry, schedule] = usual_backward(problem, architecture);
    text += concat("\nhopper backward: tiles of ", kBackwardQueries, " queries x ", config.tile_keys, " keys on ",
                   geometry.blocks, " blocks");
    if (schedule.parts > 1) {
      text += concat("; ", schedule.units - schedule.whole_units, " of ", schedule.units, " key tiles are cut into ",
                     schedule.parts, " parts to fill the card");
    }
    return text;
  }

  std::string compile(const Problem& problem, int architecture) const override {
    std::string report = Kernel(kForward, usual_forward(problem, architecture).config).compile(kArchitecture);
    report += AlignedInput::kernel().compile(kArchitecture);
    if (problem.mask.present()) report += ScannedMask::kernel(problem.mask.dtype).compile(kArchitecture);
    if (!problem.needs_backward) return report;
    const BackwardConfig config = usual_backward(problem, architecture).config;
    for (const Kernel& kernel :
         {companion(kPrepareBackward, config), Kernel(kBackward, config), companion(kFinishBackward, config)}) {
      report += kernel.compile(kArchitecture);
    }
    return report;
  }

  size_t workspace(const Problem& problem, const ForwardTensors& tensors, const Context& /*context*/) const override {
    return measure<ForwardCall>(problem, tensors);
  }
  size_t workspace(const Problem& problem, const BackwardTensors& tensors, const Context& /*context*/) const override {
    return measure<BackwardCall>(problem, tensors);
  }
  void run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const override {
    enqueue<ForwardCall>(problem, tensors, context);
  }
  void run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const override {
    enqueue<BackwardCall>(problem, tensors, context);
  }

 private:
  static constexpr int64_t kMaxCount = int64_t{1} << 30;
};

}  // namespace

const Backend& backend() {
  static const Hopper instance;
  return instance;
}

}  // namespace anyattn::hopper
