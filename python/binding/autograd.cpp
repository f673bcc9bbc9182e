// The usual cases of the autograd function in _attention/function.py, without Python. An eager step waits for the host,
// whose caches the engine's thread leaves cold, so that a line of Python costs several times what it does in a loop.
#include "attention.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

bool is_true(const nb::object& answer) { return answer.is(Py_True); }

bool may_be_transformed() { return is_true(torch.are_transforms_active()) || nb::cast<int>(torch.dual_level()) >= 0; }

/// Whether nothing stands between this call and the function: no tracer, transform, cast, broadcast, seed or copy.
bool is_ready(const nb::tuple& call) {
  const nb::object options = field<"options">(call);
  if (!field<"mask">(call).is_none() || !field<"query_starts">(call).is_none()) return false;
  if (nb::cast<double>(field<"dropout">(options)) != 0 || !are_plain(call) || may_be_transformed()) return false;
  if (is_true(torch.is_jit_tracing()) || is_true(torch.is_any_autocast_enabled())) return false;
  const nb::tuple tensors = nb::make_tuple(field<"query">(call), field<"key">(call), field<"value">(call));
  anyattn_tensor views[3];
  for (size_t index = 0; index < 3; ++index) {
    if (!read_through_dlpack(tensors[index], 4, views[index])) return false;
    if (!std::equal(views[index].shape, views[index].shape + 2, views[0].shape)) return false;
  }
  return !is_true(torch.has_torch_function(tensors));
}

/// These references are never released.
struct UsualForward {
  nb::handle otherwise, empty_in_order, count;

  nb::object operator()(nb::handle node, nb::handle query, nb::handle key, nb::handle value, nb::handle mask,
                        const nb::tuple& call) const {
    const nb::object options = field<"options">(call);
    if (is_true(field<"return_lse">(options)) || !are_plain(call))
      return otherwise(node, query, key, value, mask, call);
    const nb::tuple results = forward(call, empty_in_order);
    if (std::string_view(nb::cast<const char*>(results[2])) == "sliced") {
      return otherwise(node, query, key, value, mask, call);
    }
    count(call, results[2], results[3]);
    const auto tensors = nb::steal(PyTuple_GetSlice(call.ptr(), 0, Py_ssize_t(call.size()) - 1));
    assign<"to_save">(node, nb::make_tuple(results[1], results[0]) + tensors);
    assign<"saved_for_forward">(node, tensors);
    assign<"options">(node, options);
    return nb::make_tuple(results[0], nb::none(), nb::make_tuple(results[1]));
  }

  template <Name kName>
  static void assign(nb::handle node, nb::handle value) {
    static const nb::handle name = PyUnicode_InternFromString(kName.text);
    nb::setattr(node, name, value);
  }
};

struct UsualBackward {
  nb::handle otherwise, empty_in_order, call_type;

  nb::object operator()(nb::handle node, nb::handle grad_output, nb::handle grad_lse, nb::handle unused) const {
    if (!grad_lse.is_none() || !has_memory(grad_output) || is_true(torch.is_grad_enabled()) || may_be_transformed()) {
      return otherwise(node, grad_output, grad_lse, unused);
    }
    const auto saved = nb::cast<nb::tuple>(field<"saved_tensors">(node));  // a checkpoint gives them only once
    const nb::object options = field<"options">(node), none = nb::none();
    const nb::object fields = nb::steal(PyTuple_GetSlice(saved.ptr(), 2, PY_SSIZE_T_MAX)) + nb::make_tuple(options);
    auto* type = reinterpret_cast<PyTypeObject*>(call_type.ptr());
    const nb::object call = nb::steal(PyTuple_Type.tp_new(type, nb::make_tuple(fields).ptr(), nullptr));
    if (!saved[0].is_none() && are_plain(saved) && !is_true(field<"mask_gradient">(options))) {
      const nb::object gradients = backward(call, saved[1], saved[0], grad_output, none, none, empty_in_order);
      if (!gradients.is_none()) return gradients + nb::make_tuple(none);
    }
    return otherwise(node, grad_output, grad_lse, unused, saved);
  }
};

}  // namespace

void define_autograd(nb::module_& module) {
  module.def("is_ready", is_ready);
  module.def("usual_forward", [](nb::handle otherwise, nb::handle empty_in_order, nb::handle count) {
    const nb::arg given;
    const UsualForward function{otherwise.inc_ref(), empty_in_order.inc_ref(), count.inc_ref()};
    return nb::cpp_function(function, given, given, given, given, nb::arg().none(), given);
  });
  module.def("usual_backward", [](nb::handle otherwise, nb::handle empty_in_order, nb::handle call_type) {
    const auto optional = nb::arg().none();
    const UsualBackward method{otherwise.inc_ref(), empty_in_order.inc_ref(), call_type.inc_ref()};
    return nb::steal(PyInstanceMethod_New(nb::cpp_function(method, nb::arg(), optional, optional, optional).ptr()));
  });
}

}  // namespace anyattn::python
