// The attention operator's part of the module. _native.pyi describes the functions.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

void define_attention(nb::module_& module);

}  // namespace anyattn::python
