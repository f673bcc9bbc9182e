#include "torch.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyattn::python {

/// DLPack's DLManagedTensorVersioned.
struct ManagedTensor {
  uint32_t major, minor;
  void* owner;
  void (*release)(ManagedTensor*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

namespace {

/// The table of DLPack 1.x's C exchange protocol.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;
  int (*allocate)(nb::dlpack::dltensor* prototype, ManagedTensor** result, void* error_context,
                  void (*set_error)(void* context, const char* kind, const char* message));
  void (*unused[2])();
  int (*view)(void* object, nb::dlpack::dltensor* result);  // may be null
};

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* argument);

struct DTypeName {
  anyattn_dtype id;
  const char* name;
  nb::dlpack::dtype_code code;
  int bits;
};

constexpr DTypeName kDTypes[] = {
    {ANYATTN_BFLOAT16, "bfloat16", nb::dlpack::dtype_code::Bfloat, 16},
    {ANYATTN_FLOAT16, "float16", nb::dlpack::dtype_code::Float, 16},
    {ANYATTN_FLOAT32, "float32", nb::dlpack::dtype_code::Float, 32},
    {ANYATTN_FLOAT64, "float64", nb::dlpack::dtype_code::Float, 64},
    {ANYATTN_BOOL, "bool", nb::dlpack::dtype_code::Bool, 8},
};

/// These references are never released, as static destructors run after the interpreter has gone.
struct Torch {
  nb::handle module, tensor_type, is_neg, uint8, float32, get_num_threads, current_stream, empty_like, empty_in_order;
  nb::handle new_empty_strided, dtype_keyword, data_ptr_name;
  bool is_rocm = false;  // ROCm builds call their devices "cuda" too
  const ExchangeApi* exchange_api = nullptr;
  ParallelFor parallel_for = nullptr;
};
Torch torch;

void* data_pointer(nb::handle tensor) {
  return std::bit_cast<void*>(nb::cast<uintptr_t>(tensor.attr(torch.data_ptr_name)()));
}

/// The fast way. It leaves every unusual tensor, and every error message, to read_through_methods.
bool read_through_dlpack(nb::handle tensor, anyattn_tensor& result) {
  if (torch.exchange_api == nullptr || !tensor.type().is(torch.tensor_type)) return false;
  nb::dlpack::dltensor view;
  if (torch.exchange_api->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const auto* dtype = std::find_if(std::begin(kDTypes), std::end(kDTypes), [&](const DTypeName& known) {
    return view.dtype.code == uint8_t(known.code) && view.dtype.bits == known.bits && view.dtype.lanes == 1;
  });
  const bool on_cuda = view.device.device_type == nb::device::cuda::value;
  const bool on_cpu = view.device.device_type == nb::device::cpu::value;
  if (dtype == std::end(kDTypes) || !(on_cuda || on_cpu) || view.ndim != 4 || view.strides == nullptr) return false;
  result.data = static_cast<char*>(view.data) + view.byte_offset;
  result.dtype = dtype->id;
  result.device_type = on_cuda ? ANYATTN_DEVICE_CUDA : ANYATTN_DEVICE_CPU;
  result.device_index = view.device.device_id;
  std::copy_n(view.shape, 4, result.shape);
  std::copy_n(view.strides, 4, result.strides);
  return true;
}

anyattn_dtype read_dtype(const char* name, nb::handle tensor) {
  const nb::object dtype = tensor.attr("dtype");
  for (const DTypeName& known : kDTypes) {
    if (dtype.is(nb::getattr(torch.module, known.name))) return known.id;
  }
  const char* remedy = std::string_view(name) == "attn_mask"
                           ? "; cast it to bool if 1 marks a key to keep. A floating-point mask is added to the scores"
                           : "; cast it to float16, bfloat16, float32 or float64";
  throw std::invalid_argument(std::string(name) + " is " + nb::str(dtype).c_str() + remedy);
}

void read_through_methods(const char* name, nb::handle tensor, bool needs_data, anyattn_tensor& result) {
  if (!nb::getattr(tensor, "layout").is(nb::getattr(torch.module, "strided"))) {
    throw std::invalid_argument(std::string(name) + " is not a dense tensor; convert it with to_dense()");
  }
  result.dtype = read_dtype(name, tensor);
  const nb::object device = tensor.attr("device");
  const auto type = nb::cast<std::string>(device.attr("type"));
  const nb::object index = device.attr("index");
  result.device_type = ANYATTN_DEVICE_OTHER;
  if (type == "cpu") result.device_type = ANYATTN_DEVICE_CPU;
  if (type == "cuda" && !torch.is_rocm) result.device_type = ANYATTN_DEVICE_CUDA;
  result.device_index = index.is_none() ? 0 : nb::cast<int32_t>(index);
  using Extents = std::array<int64_t, 4>;
  std::copy_n(nb::cast<Extents>(tensor.attr("shape")).data(), 4, result.shape);
  std::copy_n(nb::cast<Extents>(tensor.attr("stride")()).data(), 4, result.strides);
  if (needs_data) result.data = data_pointer(tensor);
}

/// This is empty_in_order's first case, which takes longer to find in Python than to allocate.
bool has_result_layout(const anyattn_tensor& like, int64_t channels) {
  const int64_t* strides = like.strides;
  return like.shape[3] == channels && strides[3] == 1 && std::min({strides[0], strides[1], strides[2]}) > 1;
}

/// It shares most of its code with empty_like, which makes it faster than new_empty.
nb::object new_empty_strided(nb::handle like, nb::handle sizes, nb::handle strides, nb::handle dtype) {
  PyObject* const arguments[] = {like.ptr(), sizes.ptr(), strides.ptr(), dtype.ptr()};
  PyObject* tensor = PyObject_Vectorcall(torch.new_empty_strided.ptr(), arguments, 3, torch.dtype_keyword.ptr());
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

void run_on_torch_threads(void* /*self*/, int32_t count, void (*task)(void*), void* argument) {
  struct Call {
    void (*task)(void*);
    void* argument;
  } call{task, argument};
  const auto body = [](int64_t begin, int64_t end, void* raw) {
    const Call& call = *static_cast<Call*>(raw);
    for (int64_t index = begin; index < end; ++index) call.task(call.argument);
  };
  if (torch.parallel_for(0, count, 1, body, &call) != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace

void bind_torch(uintptr_t parallel_for, nb::handle exchange_api) {
  torch.module = nb::module_::import_("torch").release();
  torch.tensor_type = nb::getattr(torch.module, "Tensor").release();
  torch.is_neg = nb::getattr(torch.tensor_type, "is_neg").release();
  torch.uint8 = nb::getattr(torch.module, "uint8").release();
  torch.float32 = nb::getattr(torch.module, "float32").release();
  torch.get_num_threads = nb::getattr(torch.module, "get_num_threads").release();
  torch.current_stream = nb::getattr(torch.module.attr("_C"), "_cuda_getCurrentRawStream", nb::none()).release();
  torch.empty_like = nb::getattr(torch.module, "empty_like").release();
  torch.empty_in_order = nb::getattr(nb::module_::import_("anyattn._attention.layout"), "empty_in_order").release();
  torch.new_empty_strided = nb::getattr(torch.tensor_type, "new_empty_strided").release();
  torch.dtype_keyword = nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype"))).release();
  torch.data_ptr_name = PyUnicode_InternFromString("data_ptr");
  torch.is_rocm = !nb::getattr(torch.module.attr("version"), "hip", nb::none()).is_none();
  torch.parallel_for = std::bit_cast<ParallelFor>(parallel_for);

  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(exchange_api.ptr(), kCapsuleName) != 0) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(exchange_api.ptr(), kCapsuleName));
  }
  while (api != nullptr && api->major != 1) api = api->previous;
  torch.exchange_api = api != nullptr && api->view != nullptr ? api : nullptr;
}

anyattn_tensor TensorReader::operator()(const char* name, nb::handle tensor) {
  anyattn_tensor result{};
  if (tensor.is_none()) return result;
  // A lazily negated view, such as z.conj().imag, has the opposite sign in memory.
  if (needs_data_ && nb::cast<bool>(torch.is_neg(tensor))) tensor = copies_.emplace_back(tensor.attr("resolve_neg")());
  if (!read_through_dlpack(tensor, result)) read_through_methods(name, tensor, needs_data_, result);
  return result;
}

Result::Result(nb::handle like, const anyattn_tensor& like_view, int64_t channels)
    : Result(has_result_layout(like_view, channels) ? torch.empty_like(like) : torch.empty_in_order(like, channels)) {}

Result Result::lse(nb::handle like, const anyattn_tensor& like_view) {
  const int64_t* shape = like_view.shape;
  const nb::tuple strides = nb::make_tuple(shape[0] * shape[1] * shape[2], shape[1] * shape[2], shape[2], 1);
  return Result(new_empty_strided(like, nb::make_tuple(2, shape[0], shape[1], shape[2]), strides, torch.float32));
}

Result::Result(nb::object made) : tensor(std::move(made)) {
  if (!read_through_dlpack(tensor, view)) read_through_methods("a result", tensor, true, view);
}

const void* read_integers(const char* name, nb::handle tensor, const char* dtype, int64_t count, nb::handle like) {
  const bool fits = !tensor.is_none() && nb::getattr(tensor, "dtype").is(nb::getattr(torch.module, dtype)) &&
                    nb::getattr(tensor, "device").equal(nb::getattr(like, "device")) &&
                    nb::cast<int64_t>(tensor.attr("numel")()) == count &&
                    nb::cast<bool>(tensor.attr("is_contiguous")());
  if (fits) return data_pointer(tensor);
  throw std::invalid_argument(std::string(name) + " must be a contiguous " + dtype + " tensor of size " +
                              std::to_string(count) + " on the query's device");
}

anyattn_context context_for(const anyattn_tensor& tensor) {
  anyattn_context context{.size = sizeof(anyattn_context)};
  if (tensor.device_type == ANYATTN_DEVICE_CUDA) {
    context.stream = std::bit_cast<void*>(nb::cast<uintptr_t>(torch.current_stream(tensor.device_index)));
  } else {
    context.executor.run = torch.parallel_for != nullptr ? run_on_torch_threads : nullptr;
    context.executor.threads = nb::cast<int32_t>(torch.get_num_threads());
  }
  return context;
}

Scratch::Scratch(nb::handle like, const anyattn_tensor& view, size_t bytes) {
  if (bytes == 0) return;
  auto size = int64_t(bytes);
  const int32_t type = view.device_type == ANYATTN_DEVICE_CUDA ? nb::device::cuda::value : nb::device::cpu::value;
  nb::dlpack::dltensor prototype{.device = {type, view.device_index},
                                 .ndim = 1,
                                 .dtype = {uint8_t(nb::dlpack::dtype_code::UInt), 8, 1},
                                 .shape = &size};
  ManagedTensor* managed = nullptr;
  const auto ignore = [](void*, const char*, const char*) {};  // the slow way then raises torch's own exception
  if (torch.exchange_api != nullptr && torch.exchange_api->allocate(&prototype, &managed, nullptr, ignore) == 0) {
    managed_.reset(managed);
    data_ = static_cast<char*>(managed->tensor.data) + managed->tensor.byte_offset;
  } else {
    tensor_ = new_empty_strided(like, nb::make_tuple(bytes), nb::make_tuple(1), torch.uint8);
    data_ = data_pointer(tensor_);
  }
}

void Scratch::Release::operator()(ManagedTensor* tensor) const { tensor->release(tensor); }

}  // namespace anyattn::python
