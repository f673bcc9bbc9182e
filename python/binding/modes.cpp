#include "modes.hpp"

namespace anyattn::python {
namespace {

/// These references are never released, as static destructors run after the interpreter has gone.
struct Modes {
  nb::handle dispatch_modes, is_tracing, is_transforming, forward_ad, level_name;
  nb::handle is_grad_enabled, tensor_type, has_storage, is_zero;
};
Modes modes;

bool is_true(const nb::object& answer) { return PyObject_IsTrue(answer.ptr()) != 0; }

bool is_plain(nb::handle gradient) {
  if (gradient.is_none()) return true;
  return gradient.type().is(modes.tensor_type) && is_true(modes.has_storage(gradient)) &&
         !is_true(modes.is_zero(gradient));
}

}  // namespace

void bind_modes() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object internals = torch.attr("_C");
  modes.dispatch_modes = nb::getattr(internals, "_len_torch_dispatch_stack").release();
  modes.is_tracing = nb::getattr(internals, "_is_tracing", nb::none()).release();  // torch.jit is being removed
  modes.is_transforming = nb::getattr(internals, "_are_functorch_transforms_active").release();
  modes.forward_ad = nb::module_::import_("torch.autograd.forward_ad").release();
  modes.level_name = PyUnicode_InternFromString("_current_level");
  modes.is_grad_enabled = nb::getattr(torch, "is_grad_enabled").release();
  modes.tensor_type = nb::getattr(torch, "Tensor").release();
  modes.has_storage = nb::getattr(internals, "_has_storage").release();
  modes.is_zero = nb::getattr(modes.tensor_type, "_is_zerotensor").release();
}

bool is_watched() {
  return is_true(modes.dispatch_modes()) || (!modes.is_tracing.is_none() && is_true(modes.is_tracing())) ||
         nb::cast<int>(nb::getattr(modes.forward_ad, modes.level_name)) >= 0 || is_true(modes.is_transforming());
}

bool is_plain_backward(nb::handle grad_output, nb::handle grad_lse) {
  return !is_true(modes.is_grad_enabled()) && !is_watched() && is_plain(grad_output) && is_plain(grad_lse);
}

}  // namespace anyattn::python
