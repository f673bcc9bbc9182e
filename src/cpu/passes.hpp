// The forward and the backward pass.
#pragma once

#include "core/executor.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

/// Each lays its buffers out in `workspace`, computes unless `measure_only` is set, and returns the bytes it needs.
size_t run_pass(const Tiling& tiling, const ForwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);
size_t run_pass(const Tiling& tiling, const BackwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);

}  // namespace anyattn::cpu
