// The forward and backward passes.
#pragma once

#include "core/executor.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

// Each returns the bytes of workspace that it needs. With `measure_only` it does nothing else.

/// The tiling's region, as one sequence.
size_t run_pass(CpuTiling tiling, const ForwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);
size_t run_pass(CpuTiling tiling, const BackwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);

/// `run_pass` for each packed sequence. Even measuring reads where they start.
template <class Tensors>
size_t run_packed(const CpuTiling& tiling, const Tensors& tensors, const Executor& executor, Workspace workspace,
                  bool measure_only);

size_t run_mask_gradient(const CpuTiling& tiling, const BackwardTensors& tensors, const Executor& executor,
                         Workspace workspace, bool measure_only);

}  // namespace anyattn::cpu
