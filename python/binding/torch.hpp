// What the binding needs from torch, reached through Python so that one build serves every version.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>

#include "anyattn/anyattn.h"

namespace anyattn::python {

namespace nb = nanobind;

/// DLPack's DLManagedTensorVersioned.
struct ManagedTensor {
  uint32_t major, minor;
  void* owner;
  void (*release)(ManagedTensor*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

/// The table of DLPack 1.x's C exchange protocol.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;
  int (*allocate)(nb::dlpack::dltensor* prototype, ManagedTensor** result, void* error_context,
                  void (*set_error)(void* context, const char* kind, const char* message));
  int (*export_tensor)(void* object, ManagedTensor** result);
  int (*import_tensor)(ManagedTensor* tensor, void** object);
  int (*view)(void* object, nb::dlpack::dltensor* result);  // may be null
};

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* argument);

/// These references are never released, as static destructors run after the interpreter has gone.
struct Torch {
  nb::handle module, tensor_type, parameter_type, is_neg, untyped_storage, storage_offset, nbytes, int32;
  nb::handle get_num_threads, is_deterministic, locate_nvrtc, current_stream, has_dispatch_modes, empty_like,
      new_empty_strided, dtype_keyword;
  nb::handle are_transforms_active, dual_level, is_grad_enabled, is_jit_tracing, is_any_autocast_enabled,
      has_torch_function, to_save;
  bool serves_cpu = true, serves_cuda = true;
  const ExchangeApi* exchange_api = nullptr;
  ParallelFor parallel_for = nullptr;
};
inline Torch torch;

/// An attribute's name, made once.
template <size_t kSize>
struct Name {
  constexpr Name(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
  char text[kSize]{};
};

/// An attribute.
template <Name kName>
nb::object field(nb::handle record) {
  static const nb::handle name = PyUnicode_InternFromString(kName.text);
  return nb::getattr(record, name);
}

/// A field of a Call or of its Options. Its place in the named tuple is looked up once.
template <Name kName>
nb::handle item(nb::handle record) {
  static Py_ssize_t index = -1;
  if (index < 0) index = nb::cast<Py_ssize_t>(record.attr("_fields").attr("index")(kName.text));
  PyObject* value = PyTuple_GetItem(record.ptr(), index);
  if (value == nullptr) throw nb::python_error();
  return value;
}

/// Raises the Python exception that goes with a status.
inline void check(anyattn_status status) {
  if (status == ANYATTN_OK) return;
  PyObject* type = PyExc_RuntimeError;
  if (status == ANYATTN_INVALID_ARGUMENT) type = PyExc_ValueError;
  if (status == ANYATTN_UNSUPPORTED) type = PyExc_NotImplementedError;
  PyErr_SetString(type, anyattn_last_error());
  throw nb::python_error();
}

template <class Function, class... Arguments>
anyattn_status without_gil(Function function, Arguments... arguments) {
  const nb::gil_scoped_release release;
  return function(arguments...);
}

}  // namespace anyattn::python
