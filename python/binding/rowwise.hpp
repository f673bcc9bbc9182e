// The row-wise operators, on the options and tensors of _rowwise/call.py.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

void define_rowwise(nb::module_& module);

}  // namespace anyattn::python
