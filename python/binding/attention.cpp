#include "attention.hpp"

#include <algorithm>
#include <span>

#include "attention/thresholds.hpp"
#include "devices.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

struct Choice {
  const char* name;
  int32_t id;
};
constexpr Choice kBackends[] = {{"cpu", ANYATTN_BACKEND_CPU},
                                {"hopper", ANYATTN_BACKEND_HOPPER},
                                {"mma", ANYATTN_BACKEND_MMA},
                                {"sliced", ANYATTN_BACKEND_SLICED},
                                {"vendor", ANYATTN_BACKEND_SLICED}};  // Python chooses between these two
constexpr Choice kPrecisions[] = {
    {"exact", ANYATTN_PRECISION_EXACT}, {"int8", ANYATTN_PRECISION_INT8}, {"int8_fp8", ANYATTN_PRECISION_INT8_FP8}};

const char* name_of(std::span<const Choice> choices, int32_t id) {
  return std::ranges::find(choices, id, &Choice::id)->name;
}

/// The core refuses -1.
int32_t id_of(std::span<const Choice> choices, nb::handle name) {
  if (name.is_none()) return 0;
  const auto found = std::ranges::find(choices, std::string_view(nb::cast<const char*>(name)), &Choice::name);
  return found == choices.end() ? -1 : found->id;
}

nb::tuple names(std::span<const Choice> choices) {
  nb::list list;
  for (const Choice& choice : choices) list.append(choice.name);
  return nb::tuple(list);
}

uint32_t flag_if(nb::handle value, anyattn_flag flag) { return value.is(Py_True) ? uint32_t{flag} : 0; }

/// Each row has `header` numbers, of which the count is the first, and then the indices.
anyattn_block_lists read_lists(TensorReader& read, const char* name, nb::handle tensor, int64_t header,
                               const anyattn_problem& problem) {
  if (tensor.is_none()) return {};
  const anyattn_tensor view = read.read(name, tensor, 4);
  const int64_t rows = (problem.query.shape[2] + problem.block_queries - 1) / problem.block_queries;
  const int64_t pitch = std::max(view.shape[3], header), size = view.shape[0] * view.shape[1] * rows * pitch;
  const auto* data = static_cast<int32_t*>(read.buffer(name, tensor, kInt32, size, problem.query));
  return {data, data == nullptr ? data : data + header, view.shape[0], view.shape[1], pitch - header, pitch, pitch};
}

void read_blocks(TensorReader& read, nb::handle call, nb::handle options, anyattn_problem& problem) {
  problem.block_queries = nb::cast<int32_t>(item<"block_queries">(options));
  problem.block_keys = nb::cast<int32_t>(item<"block_keys">(options));
  if (problem.block_queries < 1 || problem.block_keys < 1) throw nb::value_error("block lists need a block size");
  problem.full_blocks = read_lists(read, "full_blocks", item<"full_blocks">(call), 1, problem);
  problem.partial_blocks = read_lists(read, "partial_blocks", item<"partial_blocks">(call), 2, problem);
  const nb::handle tiles = item<"tiles">(call);
  if (tiles.is_none()) return;
  problem.tile_count = int64_t(nb::len(tiles));
  const int64_t words = problem.tile_count * problem.block_queries * ((problem.block_keys + 31) / 32);
  problem.tiles = static_cast<uint32_t*>(read.buffer("tiles", tiles, kInt32, words, problem.query));
  if (problem.partial_blocks.counts != nullptr) problem.first_tiles = problem.partial_blocks.counts + 1;
}

anyattn_problem read_problem(TensorReader& read, nb::handle call) {
  const nb::handle options = item<"options">(call);
  const nb::handle scale = item<"scale">(options), centre_keys = item<"centre_keys">(options);
  const nb::handle deterministic = item<"deterministic">(options), query_starts = item<"query_starts">(call);
  anyattn_problem problem{
      .size = sizeof(anyattn_problem),
      .query = read("query", item<"query">(call)),
      .key = read("key", item<"key">(call)),
      .value = read("value", item<"value">(call)),
      .mask = read("attn_mask", item<"mask">(call)),
      .flags = ANYATTN_HAS_WINDOW | flag_if(item<"is_causal">(options), ANYATTN_CAUSAL) |
               flag_if(item<"needs_backward">(options), ANYATTN_NEEDS_BACKWARD) |
               flag_if(item<"mask_gradient">(options), ANYATTN_MASK_GRADIENT) |
               flag_if(deterministic.is_none() ? torch.is_deterministic() : nb::borrow(deterministic),
                       ANYATTN_DETERMINISTIC),
      .backend = id_of(kBackends, item<"backend">(options)),
      .precision = id_of(kPrecisions, item<"precision">(options)),
      .scale = scale.is_none() ? 0 : nb::cast<double>(scale),
      .softcap = nb::cast<double>(item<"softcap">(options)),
      .dropout = nb::cast<double>(item<"dropout">(options)),
      .window_left = nb::cast<int64_t>(item<"window_left">(options)),
      .window_right = nb::cast<int64_t>(item<"window_right">(options)),
  };
  if (problem.backend == ANYATTN_BACKEND_SLICED && item<"backend">(options).equal(nb::str("vendor"))) {
    problem.precision = ANYATTN_PRECISION_EXACT;  // its own planner refuses 8 bits, in its own name
  }
  if (problem.query.device_type == ANYATTN_DEVICE_CUDA) torch.locate_nvrtc();
  if (!scale.is_none()) problem.flags |= ANYATTN_HAS_SCALE;
  if (!centre_keys.is_none()) problem.flags |= centre_keys.is(Py_True) ? ANYATTN_CENTRE_KEYS : ANYATTN_NO_CENTRING;
  problem.dropout_seed = static_cast<uint64_t*>(read.buffer("seed", item<"seed">(call), kInt64, 1, problem.query));
  if (!query_starts.is_none()) {
    const auto count = int64_t(nb::len(query_starts));
    const auto starts = [&](const char* name, nb::handle tensor) {
      return static_cast<int32_t*>(read.buffer(name, tensor, kInt32, count, problem.query));
    };
    problem.flags |= ANYATTN_PACKED;
    problem.sequences = count - 1;
    problem.query_starts = starts("cu_seqlens_q", query_starts);
    problem.key_starts = starts("cu_seqlens_k", item<"key_starts">(call));
  }
  if (!item<"partial_blocks">(call).is_none()) read_blocks(read, call, options, problem);
  return problem;
}

int64_t rows_of(const anyattn_problem& problem) {
  return problem.query.shape[0] * problem.query.shape[1] * problem.query.shape[2];
}

/// The state is int32 (planes, batch, heads, queries). It holds the bits of the log-sum-exp and of its residual, and
/// then for a 16-bit backward the output's residual.
int64_t state_planes(const anyattn_problem& problem, bool return_lse) {
  if ((problem.flags & ANYATTN_NEEDS_BACKWARD) == 0) return return_lse ? 2 : 0;
  const bool has_residual = problem.query.dtype == ANYATTN_BFLOAT16 || problem.query.dtype == ANYATTN_FLOAT16;
  return 2 + (has_residual ? (problem.value.shape[3] + 7) / 8 * 2 : 0);
}

template <class Tensors>
void point_at_state(Tensors& tensors, void* state, int64_t planes, const anyattn_problem& problem) {
  auto* lse = static_cast<float*>(state);
  tensors.lse = lse;
  tensors.lse_residual = lse + rows_of(problem);
  if (planes > 2) tensors.output_residual = lse + 2 * rows_of(problem);
}

/// `empty_in_order` defines the layout. Where the order of the axes is beyond doubt, empty_like gives it sooner.
Result empty_for(nb::handle like, const anyattn_tensor& view, int64_t channels, nb::handle empty_in_order) {
  bool ordered = view.shape[3] == channels && view.strides[3] == 1;
  for (int axis = 0; axis < 3; ++axis) {
    const int next = (axis + 1) % 3;
    const bool tied = view.strides[axis] == view.strides[next] && view.shape[axis] > 1 && view.shape[next] > 1;
    ordered = ordered && view.strides[axis] > 1 && !tied;
  }
  return Result(ordered ? torch.empty_like(like) : empty_in_order(like, channels));
}

/// With a nonzero architecture, tensors on any device stand in for CUDA ones.
anyattn_problem describe_problem(nb::handle call, int32_t architecture) {
  TensorReader read(/*needs_data=*/false);
  anyattn_problem problem = read_problem(read, call);
  for (anyattn_tensor* tensor : {&problem.query, &problem.key, &problem.value, &problem.mask}) {
    if (architecture == 0 || tensor->device_type == ANYATTN_DEVICE_CUDA) continue;
    tensor->device_type = ANYATTN_DEVICE_CUDA;
    tensor->device_index = 0;
  }
  return problem;
}

nb::tuple explain(nb::handle call, int32_t architecture) {
  const anyattn_problem problem = describe_problem(call, architecture);
  anyattn_plan plan{.size = sizeof(anyattn_plan)};
  const char* reasons = nullptr;
  check(without_gil(anyattn_explain, &problem, architecture, &plan, &reasons));
  return nb::make_tuple(name_of(kBackends, plan.backend), name_of(kPrecisions, plan.precision), reasons);
}

const char* compile(nb::handle call, int32_t architecture) {
  const anyattn_problem problem = describe_problem(call, architecture);
  const char* report = nullptr;
  check(without_gil(anyattn_compile, &problem, architecture, &report));
  return report;
}

anyattn_jvp_tensors read_tangents(TensorReader& read, nb::handle tangents) {
  return {.size = sizeof(anyattn_jvp_tensors),
          .tangent_query = read("query's tangent", tangents[0]),
          .tangent_key = read("key's tangent", tangents[1]),
          .tangent_value = read("value's tangent", tangents[2])};
}

nb::object jvp(nb::handle call, nb::handle output, nb::handle state, nb::handle tangents, nb::handle empty_in_order) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem(read, call);
  anyattn_jvp_tensors tensors = read_tangents(read, tangents);
  const nb::handle query = item<"query">(call);
  const int64_t planes = state_planes(problem, true), *shape = problem.query.shape;
  anyattn_backward_tensors saved{};
  point_at_state(saved, read.buffer("state", state, kInt32, planes * rows_of(problem), problem.query), planes, problem);
  const Result of_output = empty_for(query, problem.query, problem.value.shape[3], empty_in_order);
  const Result of_lse(new_empty(query, std::span(shape, 3), field<"float32">(torch.module)));
  tensors.output = read("output", output);
  tensors.lse = saved.lse;
  tensors.output_residual = saved.output_residual;
  tensors.tangent_output = of_output.view;
  tensors.tangent_lse = static_cast<float*>(of_lse.view.data);
  if (!Launch(query, problem.query).run(anyattn_jvp, problem, tensors)) return nb::none();
  return nb::make_tuple(of_output.tensor, of_lse.tensor);
}

const char* compile_jvp(nb::handle call, nb::handle tangents, int32_t architecture) {
  const anyattn_problem problem = describe_problem(call, architecture);
  TensorReader read(/*needs_data=*/false);
  anyattn_jvp_tensors tensors = read_tangents(read, tangents);
  for (anyattn_tensor* tangent : {&tensors.tangent_query, &tensors.tangent_key, &tensors.tangent_value}) {
    tangent->device_type = problem.query.device_type;
    tangent->device_index = problem.query.device_index;
  }
  const char* report = nullptr;
  check(without_gil(anyattn_jvp_compile, &problem, &tensors, architecture, &report));
  return report;
}

}  // namespace

Forward forward(nb::handle call, nb::handle empty_in_order) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem(read, call);
  const nb::handle query = item<"query">(call);
  const Result output = empty_for(query, problem.query, problem.value.shape[3], empty_in_order);
  anyattn_forward_tensors tensors{.size = sizeof(anyattn_forward_tensors), .output = output.view};
  nb::object state = nb::none();
  if (const int64_t planes = state_planes(problem, item<"return_lse">(item<"options">(call)).is(Py_True))) {
    const int64_t* shape = problem.query.shape;
    state = new_empty(query, {planes, shape[0], shape[1], shape[2]}, torch.int32);
    point_at_state(tensors, Result(state).view.data, planes, problem);
  }
  Launch launch(query, problem.query);
  launch.run(anyattn_forward, problem, tensors);
  return {output.tensor, state, launch.plan};
}

nb::handle names_of(const anyattn_plan& plan) {
  static nb::handle known[std::size(kBackends) + 1][std::size(kPrecisions)];  // never released
  nb::handle& pair = known[plan.backend][plan.precision];
  if (!pair) pair = nb::make_tuple(name_of(kBackends, plan.backend), name_of(kPrecisions, plan.precision)).release();
  return pair;
}

nb::object backward(nb::handle call, nb::handle output, nb::handle state, nb::handle grad_output, nb::handle grad_lse,
                    nb::handle grad_mask, nb::handle empty_in_order) {
  TensorReader read(/*needs_data=*/true);
  const anyattn_problem problem = read_problem(read, call);
  const nb::handle query = item<"query">(call);
  const Result grad_query = empty_for(query, problem.query, problem.query.shape[3], empty_in_order);
  const Result grad_key = empty_for(item<"key">(call), problem.key, problem.key.shape[3], empty_in_order);
  const Result grad_value = empty_for(item<"value">(call), problem.value, problem.value.shape[3], empty_in_order);
  const int64_t rows = rows_of(problem);
  anyattn_backward_tensors tensors{
      .size = sizeof(anyattn_backward_tensors),
      .output = read("output", output),
      .grad_output = read("grad_output", grad_output),
      .grad_lse = static_cast<float*>(read.buffer("grad_lse", grad_lse, ANYATTN_FLOAT32, rows, problem.query)),
      .grad_query = grad_query.view,
      .grad_key = grad_key.view,
      .grad_value = grad_value.view,
      .grad_mask = read("grad_mask", grad_mask),
  };
  const int64_t planes = Result(nb::borrow(state)).view.shape[0] == 2 ? 2 : state_planes(problem, true);
  point_at_state(tensors, read.buffer("state", state, kInt32, planes * rows, problem.query), planes, problem);
  if (!Launch(query, problem.query).run(anyattn_backward, problem, tensors)) return nb::none();
  return nb::make_tuple(grad_query.tensor, grad_key.tensor, grad_value.tensor, grad_mask);
}

void define_attention(nb::module_& module) {
  const nb::arg given;
  const auto optional = nb::arg().none();
  module.attr("BACKENDS") = names(kBackends);
  module.attr("PRECISIONS") = names(kPrecisions);
  module.attr("CAUSAL") = int(ANYATTN_CAUSAL);
  module.attr("HAS_SCALE") = int(ANYATTN_HAS_SCALE);
  module.attr("PADDING_BIAS") = kPaddingBias;
  module.def("explain", explain);
  module.def("compile", compile);
  module.def("compile_jvp", compile_jvp);
  module.def("jvp", jvp);
  module.def("forward", [](nb::handle call, nb::handle empty_in_order) {
    const auto [output, state, plan] = forward(call, empty_in_order);
    return nb::make_tuple(output, state) + names_of(plan);
  });
  module.def("backward", backward, given, given, given, given, optional, optional, given);
}

}  // namespace anyattn::python
