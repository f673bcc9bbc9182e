#include "attention/backward.hpp"

#include <algorithm>

namespace anyattn {
namespace {

ForwardTensors take_results(const Problem& problem, Tensor output, Workspace& workspace) {
  const int64_t pitch = problem.residual_pitch();
  output.strides = {problem.heads * problem.queries * pitch, problem.queries * pitch, pitch, 1};
  output.data = workspace.take<std::byte>(problem.rows() * pitch * size_of(output.dtype));
  return {output, workspace.take<float>(problem.rows()), workspace.take<float>(problem.rows()),
          size_of(output.dtype) == 2 ? workspace.take<std::byte>(problem.rows() * pitch) : nullptr};
}

}  // namespace

size_t run_backward(const Backend& backend, const Problem& problem, const BackwardTensors& tensors,
                    const Context& context, bool other_precision) {
  const bool lacks_output =
      size_of(problem.dtype()) == 2 && tensors.output_residual == nullptr && !problem.results_as_given;
  const bool replaces = lacks_output || other_precision;
  if (!replaces && tensors.lse_residual != nullptr) return backend.run(problem, tensors, context);

  // Gives the bytes that the two passes need, which they take in turn.
  const auto run_both = [&](Workspace& workspace, size_t scratch_bytes, bool measure_only) {
    const ForwardTensors own = take_results(problem, tensors.output, workspace);
    BackwardTensors completed = tensors;
    completed.lse_residual = own.lse_residual;
    if (replaces) {
      completed.output = own.output;
      completed.lse = own.lse;
      completed.output_residual = own.output_residual;
      if (!other_precision) completed.given = {tensors.output, tensors.lse, tensors.lse_residual};
    }
    Context inner{context.given, measure_only};
    inner.given.workspace = workspace.take<std::byte>(int64_t(scratch_bytes));
    inner.given.workspace_bytes = scratch_bytes;
    const size_t forward_bytes = backend.run(problem, own, inner);
    return std::max(forward_bytes, backend.run(problem, completed, inner));
  };
  Workspace measured;
  const size_t scratch_bytes = run_both(measured, 0, /*measure_only=*/true);
  measured.take<std::byte>(int64_t(scratch_bytes));
  if (auto workspace = context.workspace(measured.bytes())) run_both(*workspace, scratch_bytes, /*measure_only=*/false);
  return measured.bytes();
}

}  // namespace anyattn
