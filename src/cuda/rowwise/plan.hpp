// Chooses a row-wise pass's kernel, and deals its tokens to blocks.
#pragma once

#include "cuda/runtime/kernel.hpp"
#include "rowwise/problem.hpp"

namespace anyattn::cuda {

struct RowPlan {
  Kernel kernel;
  Geometry geometry;
  int64_t tokens_per_block, blocks_per_sample;
};

/// Throws Unsupported for rows that are too wide for a block.
RowPlan plan_rows(const rowwise::Problem& problem, const Card& card);

}  // namespace anyattn::cuda
