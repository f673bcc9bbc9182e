// Runs a mask program into bit tiles.
#pragma once

#include "attention/mask_program.hpp"
#include "core/executor.hpp"

namespace anyattn::cpu {

void make_tiles(const MaskProgram& program, const TilesToMake& wanted, const Executor& executor);

}  // namespace anyattn::cpu
