#include "tensors.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyattn::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Extents = std::span<const int64_t>;

struct DTypeName {
  int32_t id;
  const char* name;
  Code code;
  int bits;
};

constexpr DTypeName kDTypes[] = {
    {ANYATTN_BFLOAT16, "bfloat16", Code::Bfloat, 16},
    {ANYATTN_FLOAT16, "float16", Code::Float, 16},
    {ANYATTN_FLOAT32, "float32", Code::Float, 32},
    {ANYATTN_FLOAT64, "float64", Code::Float, 64},
    {ANYATTN_BOOL, "bool", Code::Bool, 8},
    {kInt32, "int32", Code::Int, 32},
    {kInt64, "int64", Code::Int, 64},
};

const DTypeName& dtype_of(int32_t id) { return *std::ranges::find(kDTypes, id, &DTypeName::id); }

[[noreturn]] void refuse_dtype(const char* name, nb::handle tensor) {
  const char* remedy = std::string_view(name) == "attn_mask"
                           ? "; cast it to bool if 1 marks a key to keep. A floating-point mask is added to the scores"
                           : "; cast it to float16, bfloat16, float32 or float64";
  throw std::invalid_argument(std::string(name) + " is " + nb::str(nb::handle(nb::getattr(tensor, "dtype"))).c_str() +
                              remedy);
}

/// Missing axes are the first, and have size 1.
void set_axes(anyattn_tensor& view, Extents shape, Extents strides) {
  std::fill_n(view.shape, 4, 1);
  std::copy_backward(shape.begin(), shape.end(), view.shape + 4);
  std::copy_backward(strides.begin(), strides.end(), view.strides + 4);
}

void read_through_methods(const char* name, nb::handle tensor, int fewest_axes, bool needs_data,
                          anyattn_tensor& result) {
  if (!nb::getattr(tensor, "layout").is(nb::getattr(torch.module, "strided"))) {
    throw std::invalid_argument(std::string(name) + " is not a dense tensor; convert it with to_dense()");
  }
  const nb::object given = tensor.attr("dtype");
  const auto* dtype = std::ranges::find_if(
      kDTypes, [&](const DTypeName& known) { return given.is(nb::getattr(torch.module, known.name)); });
  if (dtype == std::end(kDTypes)) refuse_dtype(name, tensor);
  result.dtype = dtype->id;
  const nb::object device = tensor.attr("device");
  const auto type = nb::cast<std::string>(device.attr("type"));
  result.device_type = ANYATTN_DEVICE_OTHER;
  if (type == "cpu" && torch.serves_cpu) result.device_type = ANYATTN_DEVICE_CPU;
  if (type == "cuda" && torch.serves_cuda) result.device_type = ANYATTN_DEVICE_CUDA;
  const nb::object index = device.attr("index");
  result.device_index = index.is_none() || type == "cpu" ? 0 : nb::cast<int32_t>(index);
  const auto shape = nb::cast<std::vector<int64_t>>(tensor.attr("shape"));
  if (std::ssize(shape) < fewest_axes || shape.size() > 4) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(shape.size()) + " axes; it needs four");
  }
  set_axes(result, shape, nb::cast<std::vector<int64_t>>(tensor.attr("stride")()));
  if (needs_data && result.device_type != ANYATTN_DEVICE_OTHER) {
    result.data = std::bit_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
  }
}

/// None for torch.func's wrappers and sparse tensors.
std::optional<int64_t> storage_bytes(nb::handle tensor) {
  PyObject* const argument = tensor.ptr();
  const auto storage = nb::steal(PyObject_Vectorcall(torch.untyped_storage.ptr(), &argument, 1, nullptr));
  if (storage.is_valid()) return nb::cast<int64_t>(torch.nbytes(storage));
  PyErr_Clear();
  return std::nullopt;
}

/// Offloading and FSDP free a tensor's storage and leave its sizes. A kernel would read past the end.
void check_extent(const char* name, nb::handle tensor, int64_t bytes, Extents shape, Extents strides, int64_t size) {
  if (std::ranges::count(shape, 0) != 0) return;
  int64_t elements = nb::cast<int64_t>(torch.storage_offset(tensor)) + 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) elements += (shape[axis] - 1) * strides[axis];
  if (elements * size <= bytes) return;
  throw std::runtime_error(std::string(name) + " needs " + std::to_string(elements * size) +
                           " bytes of storage but has " + std::to_string(bytes) + "; it has been freed or resized");
}

}  // namespace

bool read_through_dlpack(nb::handle tensor, int fewest_axes, anyattn_tensor& result) {
  if (torch.exchange_api == nullptr) return false;
  if (!tensor.type().is(torch.tensor_type) && !tensor.type().is(torch.parameter_type)) return false;
  nb::dlpack::dltensor view;
  if (torch.exchange_api->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const auto* dtype = std::ranges::find_if(kDTypes, [&](const DTypeName& known) {
    return view.dtype.code == uint8_t(known.code) && view.dtype.bits == known.bits && view.dtype.lanes == 1;
  });
  const bool on_cuda = view.device.device_type == nb::device::cuda::value;
  const bool on_cpu = view.device.device_type == nb::device::cpu::value;
  if (dtype == std::end(kDTypes) || !(on_cuda || on_cpu)) return false;
  if (view.ndim < fewest_axes || view.ndim > 4 || view.strides == nullptr) return false;
  result.data = static_cast<char*>(view.data) + view.byte_offset;
  result.dtype = dtype->id;
  result.device_type = on_cuda ? ANYATTN_DEVICE_CUDA : ANYATTN_DEVICE_CPU;
  result.device_index = on_cuda ? view.device.device_id : 0;
  set_axes(result, Extents(view.shape, view.ndim), Extents(view.strides, view.ndim));
  return true;
}

anyattn_tensor TensorReader::read(const char* name, nb::handle tensor, int fewest_axes) {
  anyattn_tensor view{};
  const std::optional<int64_t> bytes = needs_data_ ? storage_bytes(tensor) : std::nullopt;
  if (!read_through_dlpack(tensor, fewest_axes, view)) {
    read_through_methods(name, tensor, fewest_axes, bytes.has_value(), view);
  }
  if (!needs_data_) return view;
  if (bytes) check_extent(name, tensor, *bytes, view.shape, view.strides, dtype_of(view.dtype).bits / 8);
  if (view.device_type == ANYATTN_DEVICE_OTHER || std::ranges::count(view.shape, 0) != 0) return view;
  // Not in memory as they stand: a lazily negated view, lazy zeros, and a wrapper that has outlived its transform.
  if (bytes && view.data != nullptr && !nb::cast<bool>(torch.is_neg(tensor))) return view;
  return Result(copies_.emplace_back(tensor.attr("clone")())).view;
}

anyattn_tensor TensorReader::operator()(const char* name, nb::handle tensor) {
  if (tensor.is_none()) return {};
  const anyattn_tensor view = read(name, tensor, 4);
  if (view.dtype < 0) refuse_dtype(name, tensor);
  return view;
}

void* TensorReader::buffer(const char* name, nb::handle tensor, int32_t dtype, int64_t count,
                           const anyattn_tensor& like) {
  if (tensor.is_none()) return nullptr;
  const anyattn_tensor view = read(name, tensor, 1);
  int64_t elements = 1;
  bool contiguous = true;
  for (int axis = 3; axis >= 0; elements *= view.shape[axis--]) {
    contiguous = contiguous && (view.shape[axis] == 1 || view.strides[axis] == elements);
  }
  if (view.dtype != dtype || elements != count || view.device_type != like.device_type ||
      view.device_index != like.device_index) {
    throw std::invalid_argument(std::string(name) + " must have " + std::to_string(count) + " elements of " +
                                dtype_of(dtype).name + " on the query's device");
  }
  return contiguous ? view.data : Result(copies_.emplace_back(tensor.attr("contiguous")())).view.data;
}

bool are_plain(const nb::tuple& values) {
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr());
  for (const nb::handle value : values) {
    const bool is_known = value.type().is(torch.tensor_type) || value.type().is(torch.parameter_type);
    if (!is_known && PyObject_TypeCheck(value.ptr(), tensor_type)) return false;
  }
  return PyObject_IsTrue(torch.has_dispatch_modes().ptr()) == 0;
}

bool has_memory(nb::handle tensor) { return tensor.type().is(torch.tensor_type) && storage_bytes(tensor); }

void check_storage(const char* name, nb::handle tensor) {
  const std::optional<int64_t> bytes = storage_bytes(tensor);
  if (!bytes) return;
  check_extent(name, tensor, *bytes, nb::cast<std::vector<int64_t>>(tensor.attr("shape")),
               nb::cast<std::vector<int64_t>>(tensor.attr("stride")()), nb::cast<int64_t>(tensor.attr("itemsize")));
}

Result::Result(nb::object made) : tensor(std::move(made)) {
  if (!read_through_dlpack(tensor, 1, view)) read_through_methods("a result", tensor, 1, true, view);
}

// new_empty_strided shares most of its code with empty_like, which makes it faster than new_empty.
nb::object new_empty(nb::handle like, Extents shape, nb::handle dtype) {
  const auto sizes = nb::steal(PyTuple_New(std::ssize(shape))), strides = nb::steal(PyTuple_New(std::ssize(shape)));
  for (int64_t axis = std::ssize(shape) - 1, stride = 1; axis >= 0; stride *= std::max<int64_t>(shape[axis--], 1)) {
    PyTuple_SetItem(sizes.ptr(), axis, nb::int_(shape[axis]).release().ptr());
    PyTuple_SetItem(strides.ptr(), axis, nb::int_(stride).release().ptr());
  }
  PyObject* const arguments[] = {like.ptr(), sizes.ptr(), strides.ptr(), dtype.ptr()};
  PyObject* tensor = PyObject_Vectorcall(torch.new_empty_strided.ptr(), arguments, 3, torch.dtype_keyword.ptr());
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

}  // namespace anyattn::python
