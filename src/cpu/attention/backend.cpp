#include "cpu/attention/backend.hpp"

#include "core/error.hpp"
#include "cpu/attention/block_map.hpp"
#include "cpu/attention/passes.hpp"
#include "cpu/attention/targets.hpp"
#include "cpu/attention/underflow.hpp"

namespace anyattn::cpu {
namespace {

/// From where 8-bit scores are faster than exact ones. Measured on AMD Zen 5.
struct BreakEven {
  int64_t head_size, uses;
};
constexpr BreakEven kAgainstFloats{16, 256};
constexpr BreakEven kAgainstPairs{40, 768};

std::optional<std::string> refusal_in_8_bits(const Problem& problem) {
  const InstructionSet& set = instruction_set();
  if (!set.has_byte_products)
    return concat("its 8-bit kernels need VNNI or Arm's DotProd, which instruction set ", set.name, " lacks here");
  if (problem.head_size < 1 || problem.head_size > kMaxByteChannels) {
    return concat("its 8-bit kernels take head sizes from 1 to ", kMaxByteChannels, ", not ", problem.head_size);
  }
  if (problem.softcap != 0) return "its 8-bit kernels have no softcap";
  return std::nullopt;
}

template <class Tensors>
size_t measure_or_run(const Problem& problem, const Tensors& tensors, const Context& context, Workspace workspace,
                      bool measure_only) {
  CpuTiling tiling{problem, kernels_of(instruction_set()), context.executor.threads()};
  if (problem.visibility.packing) return run_packed(tiling, tensors, context.executor, workspace, measure_only);
  tiling.block_map = map_blocks(problem, context.executor, workspace, measure_only);
  tiling.hiding_entries = find_hiding_entries(tiling, context.executor, workspace, measure_only);
  return run_pass(tiling, tensors, context.executor, workspace, measure_only);
}

template <class Tensors>
size_t measure_and_run(const Problem& problem, const Tensors& tensors, const Context& context) {
  const size_t bytes = measure_or_run(problem, tensors, context, Workspace(), /*measure_only=*/true);
  if (auto workspace = context.workspace(bytes))
    measure_or_run(problem, tensors, context, *workspace, /*measure_only=*/false);
  return bytes;
}

class CpuBackend final : public Backend {
 public:
  std::optional<std::string> refusal(const Problem& problem, int /*architecture*/) const override {
    if (problem.dtype() == DType::float64) return "it has no float64 kernel";
    const int64_t largest = std::max(problem.head_size, problem.value_size);
    if (largest > kMaxHeadSize) {
      return concat("its largest head size is ", kMaxHeadSize, ", and this call has ", largest);
    }
    return problem.precision == Precision::exact ? std::nullopt : refusal_in_8_bits(problem);
  }

  std::optional<std::string> drawback(const Problem& problem, int /*architecture*/) const override {
    if (problem.visibility.blocks) return "under a block mask, too few queries may share each quantised key";
    const InstructionSet& set = instruction_set();
    if (problem.dtype() == DType::bfloat16 && set.isa == Isa::amx)
      return "its 8-bit products do not use the tiles that its bf16 ones do";
    const BreakEven least =
        kernels_of(set).kernels(problem.dtype()).values_per_word > 1 ? kAgainstPairs : kAgainstFloats;
    if (problem.head_size < least.head_size) {
      return concat("8-bit scores are faster only from head size ", least.head_size, ", and this one is ",
                    problem.head_size);
    }
    if (const int64_t uses = problem.tokens_met(); uses < least.uses) {
      return concat("8-bit scores are faster only if each token meets ", least.uses,
                    " others or more, and here it meets ", uses);
    }
    return std::nullopt;
  }

  std::string describe(const Problem& problem, int /*architecture*/) const override {
    const InstructionSet& set = instruction_set();
    const Kernels& kernels = kernels_of(set).kernels(problem.dtype());
    const std::string scores = problem.precision == Precision::exact
                                   ? ""
                                   : concat("8-bit products by ", kernels_of(set).bytes->name, ", and otherwise ");
    const CpuTiling tiling{problem, kernels_of(set), 1};
    return concat("cpu: instruction set ", set.name, ", ", scores, kernels.arithmetic, "\ntiles of up to ",
                  tiling.within_blocks(kernels.query_tile, &Blocks::queries), " queries by ",
                  tiling.within_blocks(kernels.key_tile, &Blocks::keys), " keys",
                  problem.visibility.blocks ? ", in the listed blocks only" : "");
  }

  size_t run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const override {
    return measure_and_run(problem, tensors, context);
  }
  size_t run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const override {
    return measure_and_run(problem, tensors, context);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace anyattn::cpu
