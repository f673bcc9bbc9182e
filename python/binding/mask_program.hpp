// Runs a traced mask_mod into bit tiles.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

void define_mask_program(nb::module_& module);

}  // namespace anyattn::python
