// Reads and checks a mask program.
#pragma once

#include <span>
#include <vector>

#include "anyattn/anyattn.h"
#include "attention/mask_steps.hpp"
#include "attention/visibility.hpp"

namespace anyattn {

struct MaskProgram {
  /// Reads only the steps.
  explicit MaskProgram(const anyattn_mask_program& raw);

  std::span<const anyattn_mask_step> given;
  std::vector<program::Step> steps;
};

/// Where a mask program runs, and the tiles that it writes.
struct TilesToMake {
  explicit TilesToMake(const anyattn_mask_program& raw);

  Device device;
  int64_t queries, keys;
  Blocks blocks;
  uint32_t* tiles;
};

}  // namespace anyattn
