// The loops over tiles. Each lays its buffers out in `workspace`, and computes unless `measure_only` is set.
#pragma once

#include "core/executor.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

/// Both return the bytes of workspace that the call needs.
size_t run_pass(const Tiling& tiling, const ForwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);
size_t run_pass(const Tiling& tiling, const BackwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only);

}  // namespace anyattn::cpu
