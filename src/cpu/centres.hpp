// The centres of the keys, for 8-bit scores and for Problem::centre_keys.
//
// Softmax does not see a vector that is subtracted from every key. So any centre gives the same result in exact
// arithmetic, and one near the mean keeps rounding errors small: the mean of some evenly spread visible keys serves.
#pragma once

#include "core/executor.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

/// Gives Tiling::centres, which live in the workspace. They depend on neither the tiles nor the threads, so a forward
/// and its backward find the same.
Matrix find_centres(const Tiling& tiling, const Executor& executor, Workspace& workspace, bool measure_only);

}  // namespace anyattn::cpu
