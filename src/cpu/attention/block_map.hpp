// Block lists as a table, which the loops over tiles can ask about any pair.
#pragma once

#include "core/executor.hpp"
#include "cpu/attention/visibility.hpp"

namespace anyattn::cpu {

/// An int32 for each block of each distinct sample and head. Null if the problem has no block lists.
const int32_t* map_blocks(const Problem& problem, const Executor& executor, Workspace& workspace, bool measure_only);

/// What the lists leave of the `keys` from `first_key` on.
TileVisibility find_listed(const CpuTiling& tiling, const Tile& queries, int64_t first_key, int keys);

/// Hides the scores that lie in no listed block, or whose bit is clear.
void apply_blocks(const CpuTiling& tiling, Scores& scores, const Tile& queries, int64_t first_key);

/// Whether one of the queries from `first` to `last` sees the key. In a partial block, only a few are asked.
bool is_listed(const CpuTiling& tiling, const Tile& key, int64_t first, int64_t last);

}  // namespace anyattn::cpu
