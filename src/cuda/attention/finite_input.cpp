#include "cuda/attention/finite_input.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kCopyFinite{"attention/visibility/copy_finite.cuh", "anyattn_copy_finite"};

}  // namespace

FiniteInput::FiniteInput(const Problem& problem, const AlignedInput& source, Workspace& workspace)
    : problem_(problem),
      source_(source.tensor()),
      finite_(problem.visibility.packing ? take_tensor(source_.dtype, source_.shape, workspace) : source_) {}

Kernel FiniteInput::kernel(const Problem& problem) { return Kernel(kCopyFinite, head_config(problem)); }

void FiniteInput::fill(Launcher& launcher, const PreparedMask& mask, Pass pass) const {
  if (!problem_.visibility.packing) return;
  const Extents& shape = source_.shape;
  const int64_t runs = shape[3] * size_of(source_.dtype) / 16;
  launcher.launch(kernel(problem_), {ceil_div(shape[1] * shape[2] * runs, 256), 256},
                  kernels::CopyFiniteParams{view_of(source_), view_of(finite_), mask.scoring(), int(shape[1]),
                                            int(shape[2]), int(runs), pass == Pass::forward});
}

}  // namespace anyattn::cuda
