// The `cpu` back end.
#pragma once

#include "attention/backend.hpp"

namespace anyattn::cpu {

const Backend& backend();

}  // namespace anyattn::cpu
