// The `mma` back end: mma.sync kernels for sm_75 and every newer card.
#pragma once

#include "attention/backend.hpp"

namespace anyattn::mma {

const Backend& backend();

}  // namespace anyattn::mma
