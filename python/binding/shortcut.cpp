// The usual eager call, without Python. A step that waits for the host leaves its caches cold, so that a line of Python
// costs several times what it does in a loop. Python decides once for each kind of call, and that is remembered here.
#include <memory>
#include <string>
#include <unordered_map>

#include "attention.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

constexpr size_t kMostKinds = 4096;

bool is_true(const nb::object& answer) { return answer.is(Py_True); }

bool may_be_transformed() { return is_true(torch.are_transforms_active()) || nb::cast<int>(torch.dual_level()) >= 0; }

/// A named tuple, less its constructor's Python.
nb::object make_record(nb::handle type, nb::handle fields) {
  static const auto create = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  PyObject* record = create(reinterpret_cast<PyTypeObject*>(type.ptr()), nb::make_tuple(fields).ptr(), nullptr);
  if (record == nullptr) throw nb::python_error();
  return nb::steal(record);
}

/// All that Python's decision may depend on, as bytes.
class Kind {
 public:
  Kind() { bytes.reserve(512); }

  template <class Value>
  void add(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  bool add_tensor(nb::handle tensor, bool records) {
    anyattn_tensor view{};
    if (!read_through_dlpack(tensor, 4, view)) return false;
    add(view.shape);
    add(view.strides);
    const int32_t alignment = int32_t(reinterpret_cast<uintptr_t>(view.data) % 16);
    const bool is_trained = records && is_true(field<"requires_grad">(tensor));
    const int32_t rest[] = {view.dtype, view.device_type, view.device_index, alignment, int32_t{is_trained}};
    add(rest);
    return true;
  }

  /// False unless it is made of None, flags, numbers and strings, in tuples, lists and dicts.
  bool add_constant(nb::handle value) {  // NOLINT(misc-no-recursion)
    PyObject* object = value.ptr();
    if (value.is_none() || PyBool_Check(object)) {
      add(value.is_none() ? 'n' : object == Py_True ? 't' : 'f');
    } else if (PyFloat_CheckExact(object)) {
      add('r');
      add(PyFloat_AsDouble(object));
    } else if (int64_t integer = 0; PyLong_CheckExact(object) && nb::try_cast(value, integer)) {
      add('i');
      add(integer);
    } else if (const char* text = nullptr; PyUnicode_CheckExact(object) && nb::try_cast(value, text)) {
      add('s');
      add(PyUnicode_GetLength(object));
      bytes.append(text).push_back('\0');
    } else if (PyTuple_Check(object)) {
      return add_items('(', nb::borrow<nb::tuple>(value));
    } else if (PyList_CheckExact(object)) {
      return add_items('[', nb::borrow<nb::list>(value));
    } else if (PyDict_CheckExact(object)) {
      add('{');
      for (const auto [name, entry] : nb::borrow<nb::dict>(value)) {
        if (++items_ > kMostItems || !add_constant(name) || !add_constant(entry)) return false;
      }
      add(')');
    } else {
      return false;
    }
    return true;
  }

  std::string bytes;

 private:
  static constexpr int kMostItems = 64;

  bool add_items(char opening, const auto& values) {  // NOLINT(misc-no-recursion)
    add(opening);
    for (const nb::handle value : values) {
      if (++items_ > kMostItems || !add_constant(value)) return false;
    }
    add(')');
    return true;
  }

  int items_ = 0;
};

/// These references are never released.
struct Shortcut {
  nb::handle decide, switches, apply, count, stats, empty_in_order, call_type;
  std::unordered_map<std::string, nb::object>* decisions;

  nb::object operator()(const nb::args& arguments) const {
    const nb::object none = nb::none(), query = arguments[0], key = arguments[1], value = arguments[2];
    const nb::tuple tensors = nb::make_tuple(query, key, value);
    if (!are_plain(tensors) || may_be_transformed() || is_true(torch.is_jit_tracing()) ||
        is_true(torch.is_any_autocast_enabled()) || is_true(torch.has_torch_function(tensors))) {
      return nb::none();
    }
    Kind kind;
    kind.add(is_true(torch.is_deterministic()));
    const bool records = is_true(torch.is_grad_enabled());
    for (size_t index = 0; index < arguments.size(); ++index) {
      if (!(index < 3 ? kind.add_tensor(arguments[index], records) : kind.add_constant(arguments[index])))
        return nb::none();
    }
    for (const nb::handle read : nb::borrow<nb::tuple>(switches)) {
      if (!kind.add_constant(read())) return nb::none();
    }
    const nb::object options = decision(kind, arguments);
    if (options.is_none()) return nb::none();

    const nb::object call =
        make_record(call_type, nb::make_tuple(query, key, value, none, none, none, none, none, none, none, options));
    const auto [output, state, plan] = forward(call, empty_in_order);
    if (plan.backend == ANYATTN_BACKEND_SLICED) {
      (*decisions)[kind.bytes] = none;
      return nb::none();
    }
    add_to_stats(call, names_of(plan));
    return state.is_none() ? output : apply(query, key, value, nb::make_tuple(state, output, options));
  }

  /// `count` would do no more, unless something listens.
  void add_to_stats(nb::handle call, nb::handle names) const {
    if (field<"reporter">(stats).is_none() && nb::len(field<"tapes">(stats)) == 0) {
      const nb::object calls = field<"calls">(stats);
      calls[names] = nb::cast<int64_t>(calls[names]) + 1;
    } else {
      count(call, *names);
    }
  }

  nb::object decision(const Kind& kind, const nb::args& arguments) const {
    if (const auto found = decisions->find(kind.bytes); found != decisions->end()) return found->second;
    nb::object options = decide(*arguments);
    if (decisions->size() >= kMostKinds) decisions->clear();
    return (*decisions)[kind.bytes] = std::move(options);
  }
};

/// SDPA's kernel in the dispatcher. It leaves to `otherwise` all but the calls that only `enable` has a say in.
struct HookKernel {
  nb::handle shortcut, detours, process, serve, otherwise;

  nb::object operator()(const nb::args& arguments, const nb::kwargs& options) const {
    for (const nb::handle detour : nb::borrow<nb::tuple>(detours)) {
      if (!nb::getattr(PyTuple_GetItem(detour.ptr(), 0), PyTuple_GetItem(detour.ptr(), 1)).is_none())
        return otherwise(*arguments, **options);
    }
    const nb::object settings = field<"for_every_call">(field<"stack">(process));
    if (settings.is_none()) return otherwise(*arguments, **options);
    const nb::object all = arguments + nb::make_tuple(options, settings);
    nb::object output = nb::steal(PyObject_CallObject(shortcut.ptr(), all.ptr()));
    if (!output.is_valid()) throw nb::python_error();
    return output.is_none() ? serve(arguments, options, settings) : output;
  }
};

/// An autograd function's forward for results that are already there. It saves what `Attention.setup_context` does.
nb::object record_results(nb::handle node, nb::handle query, nb::handle key, nb::handle value, const nb::tuple& given) {
  static const nb::handle options = PyUnicode_InternFromString("options");
  const nb::object none = nb::none();
  const nb::tuple saved =
      nb::make_tuple(given[0], given[1], query, key, value, none, none, none, none, none, none, none);
  if (torch.to_save.is_none()) {
    field<"save_for_backward">(node)(*saved);
  } else {
    nb::setattr(node, torch.to_save, saved);
  }
  nb::setattr(node, options, given[2]);
  return given[1];
}

struct UsualBackward {
  nb::handle otherwise, empty_in_order, call_type;

  nb::object operator()(nb::handle node, nb::handle grad_output, nb::handle grad_lse, nb::handle unused) const {
    if (!grad_lse.is_none() || !has_memory(grad_output) || is_true(torch.is_grad_enabled()) || may_be_transformed()) {
      return otherwise(node, grad_output, grad_lse, unused);
    }
    const auto saved = nb::cast<nb::tuple>(field<"saved_tensors">(node));  // a checkpoint gives them only once
    const nb::object options = field<"options">(node), none = nb::none();
    const nb::object tensors = nb::steal(PyTuple_GetSlice(saved.ptr(), 2, PY_SSIZE_T_MAX));
    const bool lacks_tiles = !saved[saved.size() - 2].is_none() && nb::hasattr(node, "recipe");  // of partial blocks
    if (!saved[0].is_none() && !lacks_tiles && are_plain(saved) && !item<"mask_gradient">(options).is(Py_True)) {
      const nb::object call = make_record(call_type, tensors + nb::make_tuple(options));
      const nb::object gradients = backward(call, saved[1], saved[0], grad_output, none, none, empty_in_order);
      if (!gradients.is_none()) return gradients + nb::make_tuple(none);
    }
    return otherwise(node, grad_output, grad_lse, unused, saved);
  }
};

}  // namespace

void define_shortcut(nb::module_& module) {
  module.def("record_results", record_results);
  module.def("shortcut", [](nb::handle decide, const nb::tuple& switches, nb::handle apply, nb::handle count,
                            nb::handle stats, nb::handle empty_in_order, nb::handle call_type) {
    return nb::cpp_function(Shortcut{decide.inc_ref(), switches.inc_ref(), apply.inc_ref(), count.inc_ref(),
                                     stats.inc_ref(), empty_in_order.inc_ref(), call_type.inc_ref(),
                                     new std::unordered_map<std::string, nb::object>});
  });
  module.def("hook_kernel", [](nb::handle shortcut, const nb::tuple& detours, nb::handle process, nb::handle serve,
                               nb::handle otherwise) {
    return nb::cpp_function(
        HookKernel{shortcut.inc_ref(), detours.inc_ref(), process.inc_ref(), serve.inc_ref(), otherwise.inc_ref()});
  });
  module.def("usual_backward", [](nb::handle otherwise, nb::handle empty_in_order, nb::handle call_type) {
    const UsualBackward method{otherwise.inc_ref(), empty_in_order.inc_ref(), call_type.inc_ref()};
    const auto optional = nb::arg().none();
    return nb::cpp_function(method, nb::is_method(), optional, nb::arg("grad_lse") = nb::none(),
                            nb::arg("unused") = nb::none());
  });
}

}  // namespace anyattn::python
