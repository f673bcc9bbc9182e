// anyattn._native: the C ABI, on torch's tensors. _native.pyi describes the functions.
#include <bit>

#include "attention.hpp"
#include "mask_program.hpp"
#include "rowwise.hpp"
#include "snapshot.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

const ExchangeApi* find_exchange_api(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->major != 1) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

void bind_torch(uintptr_t parallel_for, nb::handle exchange_api, nb::handle private_names, nb::handle locate_nvrtc) {
  const auto keep = [](nb::handle owner, const char* name) { return nb::getattr(owner, name).release(); };
  torch.module = nb::module_::import_("torch").release();
  torch.tensor_type = keep(torch.module, "Tensor");
  torch.parameter_type = keep(torch.module.attr("nn"), "Parameter");
  torch.is_neg = keep(torch.tensor_type, "is_neg");
  torch.untyped_storage = keep(torch.tensor_type, "untyped_storage");
  torch.storage_offset = keep(torch.tensor_type, "storage_offset");
  torch.nbytes = keep(torch.module.attr("UntypedStorage"), "nbytes");
  torch.int32 = keep(torch.module, "int32");
  torch.get_num_threads = keep(torch.module, "get_num_threads");
  torch.is_deterministic = keep(private_names, "is_deterministic");
  torch.current_stream = keep(private_names, "current_stream");
  torch.has_dispatch_modes = keep(private_names, "has_dispatch_modes");
  torch.are_transforms_active = keep(private_names, "are_transforms_active");
  torch.dual_level = keep(private_names, "dual_level");
  torch.is_jit_tracing = keep(private_names, "is_jit_tracing");
  torch.is_any_autocast_enabled = keep(private_names, "is_any_autocast_enabled");
  torch.to_save = keep(private_names, "TO_SAVE");
  torch.has_torch_function = keep(torch.module.attr("overrides"), "has_torch_function");
  torch.locate_nvrtc = locate_nvrtc.inc_ref();
  torch.is_grad_enabled = keep(torch.module, "is_grad_enabled");
  torch.empty_like = keep(torch.module, "empty_like");
  torch.new_empty_strided = keep(torch.tensor_type, "new_empty_strided");
  torch.dtype_keyword = nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype"))).release();
  const auto served = nb::cast<nb::frozenset>(private_names.attr("DEVICES_WITH_KERNELS"));
  torch.serves_cpu = served.contains("cpu");
  torch.serves_cuda = served.contains("cuda");
  torch.parallel_for = std::bit_cast<ParallelFor>(parallel_for);
  torch.exchange_api = find_exchange_api(exchange_api);
}

const char* cuda_status() {
  const char* text = nullptr;
  check(without_gil(anyattn_cuda_status, &text));
  return text;
}

nb::tuple tuning_file(int32_t device_index) {
  const char* path = nullptr;
  int64_t calls = 0;
  check(without_gil(anyattn_cuda_tuning_file, device_index, &path, &calls));
  return nb::make_tuple(path, calls);
}

void define_module(nb::module_& module) {
  module.def("version", anyattn_version);
  module.def("cpu_targets", anyattn_cpu_targets);
  module.def("cuda_status", cuda_status);
  module.def("tuning_file", tuning_file);
  module.def("set_nvrtc_path", [](const char* path) { check(anyattn_set_nvrtc_path(path)); });
  module.def("bind_torch", bind_torch, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("are_plain", are_plain);
  module.def("check_storage", check_storage);
  define_attention(module);
  define_mask_program(module);
  define_shortcut(module);
  define_snapshot(module);
  define_rowwise(module);
}

}  // namespace
}  // namespace anyattn::python

NB_MODULE(_native, module) { anyattn::python::define_module(module); }
