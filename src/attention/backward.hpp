// A backward that gets what it needs, whatever its caller kept of the forward.
#pragma once

#include "attention/backend.hpp"

namespace anyattn {

/// Like Backend::run. If a residual is missing, or the caller's forward ran in another precision, it first runs the
/// forward again into the workspace.
size_t run_backward(const Backend& backend, const Problem& problem, const BackwardTensors& tensors,
                    const Context& context, bool other_precision);

}  // namespace anyattn
