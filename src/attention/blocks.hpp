// Reads and checks a problem's block lists.
#pragma once

#include <optional>

#include "anyattn/anyattn.h"
#include "attention/problem.hpp"

namespace anyattn {

/// These read no list's data.
std::optional<Blocks> read_blocks(const anyattn_problem& raw, const Problem& problem);
Blocks read_blocks(const anyattn_mask_program& raw);

/// Refuses null arrays.
void check_arrays(const Blocks& blocks);

/// Refuses counts, columns and tiles that lie out of range. The lists must be in the CPU's memory.
void check_entries(const Blocks& blocks);

}  // namespace anyattn
