// anyattn._native: the C ABI, on torch tensors with four axes. _native.pyi describes the functions.
#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>

#include "anyattn/anyattn.h"
#include "torch.hpp"

namespace anyattn::python {
namespace {

void check(anyattn_status status) {
  if (status == ANYATTN_OK) return;
  PyObject* type = PyExc_RuntimeError;
  if (status == ANYATTN_INVALID_ARGUMENT) type = PyExc_ValueError;
  if (status == ANYATTN_UNSUPPORTED) type = PyExc_NotImplementedError;
  PyErr_SetString(type, anyattn_last_error());
  throw nb::python_error();
}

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
anyattn_problem read_problem(TensorReader& read, const nb::tuple& call) {
  const auto options = nb::cast<nb::tuple>(call[4]);
  const nb::handle query_starts = call[5];
  const bool packed = !query_starts.is_none();
  return {
      .size = sizeof(anyattn_problem),
      .query = read("query", call[0]),
      .key = read("key", call[1]),
      .value = read("value", call[2]),
      .mask = read("attn_mask", call[3]),
      .flags = nb::cast<uint32_t>(options[0]) | (packed ? uint32_t{ANYATTN_PACKED} : 0),
      .backend = nb::cast<int32_t>(options[1]),
      .precision = nb::cast<int32_t>(options[2]),
      .scale = nb::cast<double>(options[3]),
      .softcap = nb::cast<double>(options[4]),
      .dropout = nb::cast<double>(options[5]),
      .window_left = nb::cast<int64_t>(options[6]),
      .window_right = nb::cast<int64_t>(options[7]),
      .sequences = packed ? nb::cast<int64_t>(query_starts.attr("numel")()) - 1 : 0,
  };
}

/// Adds the addresses that only a run needs.
anyattn_problem read_problem_to_run(TensorReader& read, const nb::tuple& call, nb::handle seed) {
  anyattn_problem problem = read_problem(read, call);
  if (problem.dropout > 0) {
    problem.dropout_seed = static_cast<const uint64_t*>(read_integers("seed", seed, "int64", 1, call[0]));
  }
  if ((problem.flags & ANYATTN_PACKED) != 0) {
    const int64_t count = problem.sequences + 1;
    problem.query_starts = static_cast<const int32_t*>(read_integers("cu_seqlens_q", call[5], "int32", count, call[0]));
    problem.key_starts = static_cast<const int32_t*>(read_integers("cu_seqlens_k", call[6], "int32", count, call[0]));
  }
  return problem;
}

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

/// The first of `count` contiguous float32 planes shaped (batch, heads, queries), or null for None.
float* read_planes(TensorReader& read, const char* name, nb::handle tensor, int64_t count,
                   const anyattn_problem& problem) {
  if (tensor.is_none()) return nullptr;
  const anyattn_tensor view = read(name, tensor);
  const anyattn_tensor& query = problem.query;
  const int64_t shape[4] = {count, query.shape[0], query.shape[1], query.shape[2]};
  bool fits = view.dtype == ANYATTN_FLOAT32 && view.device_type == query.device_type;
  const bool empty = shape[1] == 0 || shape[2] == 0 || shape[3] == 0;
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    fits = fits && view.shape[axis] == shape[axis] && (empty || shape[axis] == 1 || view.strides[axis] == stride);
    stride *= shape[axis];
  }
  if (!fits) throw std::invalid_argument(std::string(name) + " must be contiguous float32, with one entry a query");
  return static_cast<float*>(view.data);
}

float* residual_plane(float* lse, const anyattn_problem& problem) {
  const int64_t* shape = problem.query.shape;
  return lse != nullptr ? lse + shape[0] * shape[1] * shape[2] : nullptr;
}

template <auto kMeasure, auto kRun, class Tensors>
void launch(nb::handle query, const anyattn_problem& problem, const Tensors& tensors) {
  anyattn_context context = context_for(problem.query);
  check(kMeasure(&problem, &tensors, &context, &context.workspace_bytes));
  const Scratch workspace(query, problem.query, context.workspace_bytes);
  context.workspace = workspace.data();
  call_without_gil(kRun, &problem, &tensors, &context);
}

nb::object forward(const nb::tuple& call, nb::handle seed, nb::handle lse) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem_to_run(read, call, seed);
  float* planes = read_planes(read, "lse", lse, 2, problem);
  const Result output(call[0], problem.query, problem.value.shape[3]);
  const anyattn_forward_tensors tensors{
      .size = sizeof(anyattn_forward_tensors),
      .output = output.view,
      .lse = planes,
      .lse_residual = residual_plane(planes, problem),
  };
  launch<anyattn_forward_workspace, anyattn_forward>(call[0], problem, tensors);
  return output.tensor;
}

nb::tuple backward(const nb::tuple& call, nb::handle seed, nb::handle output, nb::handle lse, nb::handle grad_output,
                   nb::handle grad_lse, nb::handle grad_mask) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem_to_run(read, call, seed);
  float* planes = read_planes(read, "lse", lse, 2, problem);
  const Result grad_query(call[0], problem.query, problem.query.shape[3]);
  const Result grad_key(call[1], problem.key, problem.key.shape[3]);
  const Result grad_value(call[2], problem.value, problem.value.shape[3]);
  const anyattn_backward_tensors tensors{
      .size = sizeof(anyattn_backward_tensors),
      .output = read("output", output),
      .lse = planes,
      .lse_residual = residual_plane(planes, problem),
      .grad_output = read("grad_output", grad_output),
      .grad_lse = read_planes(read, "grad_lse", grad_lse, 1, problem),
      .grad_query = grad_query.view,
      .grad_key = grad_key.view,
      .grad_value = grad_value.view,
      .grad_mask = read("grad_mask", grad_mask),
  };
  launch<anyattn_backward_workspace, anyattn_backward>(call[0], problem, tensors);
  return nb::make_tuple(grad_query.tensor, grad_key.tensor, grad_value.tensor);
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
  module.def("plan", plan);
  module.def("explain", explain);
  module.def("compile", compile);
  module.def("forward", forward, given, optional, optional);
  module.def("backward", backward, given, optional, given, given, given, optional, optional);
}

}  // namespace
}  // namespace anyattn::python

NB_MODULE(_native, module) { anyattn::python::define_module(module); }
