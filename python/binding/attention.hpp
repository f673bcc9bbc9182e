// The attention operator's part of the module. _native.pyi describes the functions.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

struct Forward {
  nb::object output, state;
  anyattn_plan plan;
};

/// The pair (back end, precision).
nb::handle names_of(const anyattn_plan& plan);

Forward forward(nb::handle call, nb::handle empty_in_order);
nb::object backward(nb::handle call, nb::handle output, nb::handle state, nb::handle grad_output, nb::handle grad_lse,
                    nb::handle grad_mask, nb::handle empty_in_order);

void define_attention(nb::module_& module);
void define_shortcut(nb::module_& module);

}  // namespace anyattn::python
