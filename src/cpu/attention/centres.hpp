// The centres of the keys and the values, for 8-bit products and for Problem::centre_keys.
//
// Softmax does not see a vector that is subtracted from every key. So any centre gives the same result in exact
// arithmetic, and one near the mean keeps rounding errors small.
#pragma once

#include "core/executor.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

/// Which visible tokens a centre is the mean of. A sample serves for quantising. It does not for dQ, which under even
/// weights shrinks as the keys grow in number, while a sample's distance from their mean does not.
enum class Averaged { sample, all };

/// Of the keys or the values. They live in the workspace, and depend on neither the tiles nor the threads, so a forward
/// and its backward find the same.
Matrix find_centres(const CpuTiling& tiling, const Tensor& tensor, Averaged averaged, const Executor& executor,
                    Workspace& workspace, bool measure_only);

}  // namespace anyattn::cpu
