#include "cpu/backend.hpp"

#include "core/error.hpp"
#include "cpu/low_entries.hpp"
#include "cpu/passes.hpp"
#include "cpu/targets.hpp"

namespace anyattn::cpu {
namespace {

constexpr int64_t kMaxHeadSize = 512;

template <class Tensors>
size_t measure_or_run(const Problem& problem, const Tensors& tensors, const Context& context, bool measure_only) {
  Tiling tiling{problem, instruction_set().kernels(problem.dtype()), context.executor.threads()};
  Workspace workspace = measure_only ? Workspace() : Workspace(context.workspace);
  if (problem.packing) return run_packed(tiling, tensors, context.executor, workspace, measure_only);
  tiling.low_entries_hide = find_where_low_entries_hide(tiling, context.executor, workspace, measure_only);
  return run_pass(tiling, tensors, context.executor, workspace, measure_only);
}

class CpuBackend final : public Backend {
 public:
  std::optional<std::string> refusal(const Problem& problem, int /*architecture*/) const override {
    if (problem.dtype() == DType::float64) return "it has no float64 kernel";
    if (problem.precision != Precision::exact) return "it has no 8-bit kernels";
    if (problem.centre_keys) return "it does not centre keys";
    const int64_t largest = std::max(problem.head_size, problem.value_size);
    if (largest > kMaxHeadSize) {
      return concat("its largest head size is ", kMaxHeadSize, ", and this call has ", largest);
    }
    return std::nullopt;
  }

  std::optional<std::string> drawback(const Problem& /*problem*/, int /*architecture*/) const override {
    return std::nullopt;
  }

  std::string describe(const Problem& problem, int /*architecture*/) const override {
    const InstructionSet& set = instruction_set();
    const Kernels& kernels = set.kernels(problem.dtype());
    return concat("cpu: instruction set ", set.name, ", ", kernels.arithmetic, "\ntiles of up to ", kernels.query_tile,
                  " queries by ", kernels.key_tile, " keys");
  }

  size_t workspace(const Problem& problem, const ForwardTensors& tensors, const Context& context) const override {
    return measure_or_run(problem, tensors, context, true);
  }
  size_t workspace(const Problem& problem, const BackwardTensors& tensors, const Context& context) const override {
    return measure_or_run(problem, tensors, context, true);
  }
  void run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const override {
    measure_or_run(problem, tensors, context, false);
  }
  void run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const override {
    measure_or_run(problem, tensors, context, false);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace anyattn::cpu
