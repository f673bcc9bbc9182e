// Compares a model's attributes with a copy of them before each replay of a CUDA graph. SDXL with LoRA has 200,000.
#include "snapshot.hpp"

namespace anyattn::python {
namespace {

bool is_unchanged(PyObject* live, PyObject* copy);

bool is_dict_unchanged(PyObject* live, PyObject* copy) {
  Py_ssize_t left = PyDict_Size(copy);
  if (!PyDict_Check(live) || PyDict_Size(live) != left) return false;
  Py_ssize_t live_place = 0, place = 0;
  PyObject *live_key = nullptr, *live_value = nullptr, *key = nullptr, *value = nullptr;
  for (; left > 0; --left) {
    PyDict_Next(copy, &place, &key, &value);
    PyDict_Next(live, &live_place, &live_key, &live_value);
    if (!is_unchanged(live_key, key) || !is_unchanged(live_value, value)) return false;
  }
  return true;
}

bool is_sequence_unchanged(PyObject* live, PyObject* copy) {
  const bool is_list = PyList_CheckExact(copy);
  if (is_list ? !PyList_Check(live) : !PyTuple_Check(live)) return false;
  if (Py_SIZE(live) != Py_SIZE(copy)) return false;
  const auto item = is_list ? PyList_GetItem : PyTuple_GetItem;
  for (Py_ssize_t index = 0; index < Py_SIZE(copy); ++index) {
    if (!is_unchanged(item(live, index), item(copy, index))) return false;
  }
  return true;
}

/// The copy is a tree of built-in containers. No Python code runs here, so nothing changes meanwhile.
bool is_unchanged(PyObject* live, PyObject* copy) {
  if (live == copy || copy == Py_NotImplemented) return true;
  if (PyDict_CheckExact(copy)) return is_dict_unchanged(live, copy);
  if (PyList_CheckExact(copy) || PyTuple_CheckExact(copy)) return is_sequence_unchanged(live, copy);
  if (Py_TYPE(live) != Py_TYPE(copy)) return false;
  const bool is_value = PyFloat_CheckExact(copy) || PyLong_CheckExact(copy) || PyUnicode_CheckExact(copy) ||
                        PyBytes_CheckExact(copy) || PyAnySet_CheckExact(copy);
  if (!is_value) return false;
  const int equal = PyObject_RichCompareBool(live, copy, Py_EQ);
  if (equal < 0) throw nb::python_error();
  return equal != 0;
}

}  // namespace

void define_snapshot(nb::module_& module) {
  const auto compare = [](nb::handle live, nb::handle copy) { return is_unchanged(live.ptr(), copy.ptr()); };
  module.def("is_unchanged", compare, nb::arg().none(), nb::arg().none());
}

}  // namespace anyattn::python
