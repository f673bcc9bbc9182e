// The `cpu` back end.
#pragma once

#include <string>

#include "attention/backend.hpp"

namespace anyattn::cpu {

const Backend& backend();

/// The instruction sets that this machine can run, best first, separated by spaces.
std::string target_names();

}  // namespace anyattn::cpu
