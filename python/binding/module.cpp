// anyattn._native: the C ABI, on torch tensors with four axes. _native.pyi describes the functions.
#include <nanobind/nanobind.h>

#include "calls.hpp"
#include "modes.hpp"

namespace anyattn::python {
namespace {

/// With a nonzero architecture, tensors on any device stand in for CUDA ones.
anyattn_problem describe_problem(const nb::tuple& call, int32_t architecture) {
  TensorReader read(/*needs_data=*/false);
  anyattn_problem problem = read_problem(read, call);
  for (anyattn_tensor* tensor : {&problem.query, &problem.key, &problem.value, &problem.mask}) {
    if (architecture == 0 || tensor->device_type == ANYATTN_DEVICE_CUDA) continue;
    tensor->device_type = ANYATTN_DEVICE_CUDA;
    tensor->device_index = 0;
  }
  return problem;
}

nb::tuple plan(const nb::tuple& call) {
  const anyattn_problem problem = describe_problem(call, 0);
  anyattn_plan result{.size = sizeof(anyattn_plan)};
  check(anyattn_make_plan(&problem, &result));
  return nb::make_tuple(result.backend, result.precision);
}

nb::tuple explain(const nb::tuple& call, int32_t architecture) {
  const anyattn_problem problem = describe_problem(call, architecture);
  anyattn_plan result{.size = sizeof(anyattn_plan)};
  const char* reasons = nullptr;
  check(anyattn_explain(&problem, architecture, &result, &reasons));
  return nb::make_tuple(result.backend, result.precision, reasons);
}

const char* compile(const nb::tuple& call, int32_t architecture) {
  const anyattn_problem problem = describe_problem(call, architecture);
  const char* report = nullptr;
  call_without_gil(anyattn_compile, &problem, architecture, &report);
  return report;
}

const char* cuda_status() {
  const char* text = nullptr;
  call_without_gil(anyattn_cuda_status, &text);
  return text;
}

void define_constants(nb::module_& module) {
  nb::dict backends;
  backends["cpu"] = int(ANYATTN_BACKEND_CPU);
  backends["hopper"] = int(ANYATTN_BACKEND_HOPPER);
  backends["mma"] = int(ANYATTN_BACKEND_MMA);
  backends["sliced"] = int(ANYATTN_BACKEND_SLICED);
  module.attr("BACKENDS") = backends;
  nb::dict precisions;
  precisions["exact"] = int(ANYATTN_PRECISION_EXACT);
  precisions["int8"] = int(ANYATTN_PRECISION_INT8);
  precisions["int8_fp8"] = int(ANYATTN_PRECISION_INT8_FP8);
  module.attr("PRECISIONS") = precisions;
  module.attr("CAUSAL") = int(ANYATTN_CAUSAL);
  module.attr("HAS_SCALE") = int(ANYATTN_HAS_SCALE);
  module.attr("HAS_WINDOW") = int(ANYATTN_HAS_WINDOW);
  module.attr("NEEDS_BACKWARD") = int(ANYATTN_NEEDS_BACKWARD);
  module.attr("MASK_GRADIENT") = int(ANYATTN_MASK_GRADIENT);
  module.attr("DETERMINISTIC") = int(ANYATTN_DETERMINISTIC);
  module.attr("CENTRE_KEYS") = int(ANYATTN_CENTRE_KEYS);
}

void define_module(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();
  define_constants(module);
  module.def("version", anyattn_version);
  module.def("cpu_targets", anyattn_cpu_targets);
  module.def("cuda_status", cuda_status);
  module.def("set_nvrtc_path", [](const char* path) { check(anyattn_set_nvrtc_path(path)); });
  module.def("bind_torch", bind_torch, given, optional);
  module.def("bind_modes", bind_modes);
  module.def("is_watched", is_watched);
  module.def("is_plain_backward", is_plain_backward, optional, optional);
  module.def("plan", plan);
  module.def("explain", explain);
  module.def("compile", compile);
  module.def("forward", forward, given, optional, optional);
  module.def("backward", backward, given, optional, given, given, given, optional, optional);
  module.def("attend", attend);
  module.attr("differentiate") = nb::steal(PyInstanceMethod_New(nb::cpp_function(differentiate).ptr()));
}

}  // namespace
}  // namespace anyattn::python

NB_MODULE(_native, module) { anyattn::python::define_module(module); }
