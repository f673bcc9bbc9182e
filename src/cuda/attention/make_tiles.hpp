// Runs a mask program into bit tiles.
#pragma once

#include <string>

#include "attention/mask_program.hpp"

namespace anyattn::cuda {

void make_tiles(const MaskProgram& program, const TilesToMake& wanted, void* stream);

/// Returns the compiler's report.
std::string compile_tiles(const MaskProgram& program, int64_t block_keys, int device_index, int architecture);

}  // namespace anyattn::cuda
