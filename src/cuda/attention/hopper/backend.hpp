// The `hopper` back end: wgmma and TMA kernels for sm_90.
#pragma once

#include "attention/backend.hpp"

namespace anyattn::hopper {

const Backend& backend();

}  // namespace anyattn::hopper
