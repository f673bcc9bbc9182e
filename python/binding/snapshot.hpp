// The part of the module that _graphs/snapshot.py uses. _native.pyi describes it.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

void define_snapshot(nb::module_& module);

}  // namespace anyattn::python
