// Torch's global state, as far as it decides the route of a call.
#pragma once

#include <nanobind/nanobind.h>

namespace anyattn::python {

namespace nb = nanobind;

/// Looks up the functions that tell the state.
void bind_modes();

/// The eager routes write through raw pointers, which anything that watches torch's operators would miss.
bool is_watched();

/// Whether the backward can stay on an eager route. A watcher may have come since the forward. Either may be None.
bool is_plain_backward(nb::handle grad_output, nb::handle grad_lse);

}  // namespace anyattn::python
