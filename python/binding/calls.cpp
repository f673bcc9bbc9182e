#include "calls.hpp"

#include <stdexcept>
#include <string>

#include "modes.hpp"

namespace anyattn::python {
namespace {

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

nb::object run_forward(nb::handle query, const anyattn_problem& problem, float* planes) {
  const Result output(query, problem.query, problem.value.shape[3]);
  const anyattn_forward_tensors tensors{
      .size = sizeof(anyattn_forward_tensors),
      .output = output.view,
      .lse = planes,
      .lse_residual = residual_plane(planes, problem),
  };
  launch<anyattn_forward_workspace, anyattn_forward>(query, problem, tensors);
  return output.tensor;
}

}  // namespace

void check(anyattn_status status) {
  if (status == ANYATTN_OK) return;
  PyObject* type = PyExc_RuntimeError;
  if (status == ANYATTN_INVALID_ARGUMENT) type = PyExc_ValueError;
  if (status == ANYATTN_UNSUPPORTED) type = PyExc_NotImplementedError;
  PyErr_SetString(type, anyattn_last_error());
  throw nb::python_error();
}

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

nb::object forward(const nb::tuple& call, nb::handle seed, nb::handle lse) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem_to_run(read, call, seed);
  return run_forward(call[0], problem, read_planes(read, "lse", lse, 2, problem));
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

nb::object attend(const nb::tuple& call, bool enable_gqa) {
  TensorReader read(/*needs_data=*/true);
  anyattn_problem problem{};
  try {
    problem = read_problem(read, call);
  } catch (const std::exception&) {
    return nb::none();
  }
  anyattn_plan plan{.size = sizeof(anyattn_plan)};
  if (anyattn_make_plan(&problem, &plan) != ANYATTN_OK || plan.backend == ANYATTN_BACKEND_SLICED) return nb::none();
  if (!enable_gqa && problem.query.shape[1] != problem.key.shape[1]) return nb::none();

  nb::object lse = nb::none();
  float* planes = nullptr;
  if ((problem.flags & ANYATTN_NEEDS_BACKWARD) != 0) {
    const Result result = Result::lse(call[0], problem.query);
    lse = result.tensor;
    planes = static_cast<float*>(result.view.data);
  }
  return nb::make_tuple(run_forward(call[0], problem, planes), lse, plan.backend, plan.precision);
}

nb::object differentiate(nb::handle node, nb::handle grad_output) {
  static const nb::handle saved_name = PyUnicode_InternFromString("saved_tensors");
  static const nb::handle options_name = PyUnicode_InternFromString("options");
  const nb::object none = nb::none();
  if (!is_plain_backward(grad_output, none)) return node.attr("_forward_cls").attr("backward")(node, grad_output);
  const auto saved = nb::cast<nb::tuple>(nb::getattr(node, saved_name));
  const nb::tuple call = nb::make_tuple(saved[2], saved[3], saved[4], saved[5], node.attr(options_name), none, none);
  const nb::tuple gradients = backward(call, none, saved[1], saved[0], grad_output, none, none);
  return nb::make_tuple(gradients[0], gradients[1], gradients[2], none);
}

}  // namespace anyattn::python
