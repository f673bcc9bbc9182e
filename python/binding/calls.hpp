// Runs the C ABI on torch tensors with four axes. _native.pyi describes the arguments.
#pragma once

#include "torch.hpp"

namespace anyattn::python {

/// Raises the Python exception that goes with a status.
void check(anyattn_status status);

template <class Function, class... Arguments>
void call_without_gil(Function function, Arguments... arguments) {
  anyattn_status status = ANYATTN_OK;
  {
    const nb::gil_scoped_release release;
    status = function(arguments...);
  }
  check(status);
}

/// `call` is an anyattn._call.Call.
anyattn_problem read_problem(TensorReader& read, const nb::tuple& call);

nb::object forward(const nb::tuple& call, nb::handle seed, nb::handle lse);
nb::tuple backward(const nb::tuple& call, nb::handle seed, nb::handle output, nb::handle lse, nb::handle grad_output,
                   nb::handle grad_lse, nb::handle grad_mask);

/// The two halves of anyattn._shortcut.
nb::object attend(const nb::tuple& call, bool enable_gqa);
nb::object differentiate(nb::handle node, nb::handle grad_output);

}  // namespace anyattn::python
