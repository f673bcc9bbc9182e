#include "attention/validate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/blocks.hpp"
#include "core/error.hpp"

namespace anyattn {
namespace {

constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();
constexpr double kMaxFloat = std::numeric_limits<float>::max();
constexpr uint32_t kKnownFlags = 2 * ANYATTN_NO_CENTRING - 1;

void check_device(const char* name, const Tensor& tensor, const Tensor& query) {
  if (tensor.device == query.device) return;
  fail(name, " is on ", tensor.device, " but query is on ", query.device, "; move them to one device");
}

Tensor read_like_query(const char* name, const anyattn_tensor& raw, const Tensor& query) {
  const Tensor tensor = read_tensor(name, raw);
  check_device(name, tensor, query);
  if (tensor.dtype != query.dtype) {
    fail(name, " is ", tensor.dtype, " but query is ", query.dtype, "; cast them to one dtype");
  }
  return tensor;
}

void check_sizes(const Tensor& query, const Tensor& key, const Tensor& value) {
  const auto require_equal = [&](const char* what, const char* first, int64_t a, const char* second, int64_t b) {
    if (a == b) return;
    fail(first, " and ", second, " must have the same ", what, ", but have ", a, " and ", b, ". The shapes are query ",
         text(query.shape), ", key ", text(key.shape), " and value ", text(value.shape),
         ", read as (batch, heads, tokens, head size)");
  };
  require_equal("batch size", "query", query.shape[0], "key", key.shape[0]);
  require_equal("batch size", "query", query.shape[0], "value", value.shape[0]);
  require_equal("head size", "query", query.shape[3], "key", key.shape[3]);
  require_equal("number of heads", "key", key.shape[1], "value", value.shape[1]);
  require_equal("number of tokens", "key", key.shape[2], "value", value.shape[2]);
  if (key.shape[1] == 0 ? query.shape[1] != 0 : query.shape[1] % key.shape[1] != 0) {
    fail("query has ", query.shape[1], " heads, which must be a multiple of key's ", key.shape[1]);
  }
}

/// Gives each axis of size 1 the stride 0, and returns the scores' shape.
Extents broadcast_to_scores(const char* name, Tensor& tensor, const Problem& problem) {
  const Extents full{problem.batch, problem.heads, problem.queries, problem.keys};
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] == 1) {
      tensor.strides[axis] = 0;
    } else if (tensor.shape[axis] != full[axis]) {
      fail(name, " has shape ", text(tensor.shape),
           ", which does not broadcast to (batch, heads, queries, keys) = ", text(full),
           "; each of its sizes must be 1 or the full size");
    }
  }
  return full;
}

Tensor read_mask(const anyattn_tensor& raw, const Problem& problem) {
  Tensor mask = read_tensor("attn_mask", raw);
  check_device("attn_mask", mask, problem.query);
  if (mask.dtype != DType::boolean && mask.dtype != DType::float32 && mask.dtype != problem.dtype()) {
    fail("attn_mask is ", mask.dtype, "; cast it to bool, float32 or the query's dtype, ", problem.dtype());
  }
  mask.shape = broadcast_to_scores("attn_mask", mask, problem);
  return mask;
}

Packing read_packing(const anyattn_problem& raw, const Problem& problem) {
  if (problem.batch != 1) fail("packed sequences need a batch size of 1, not ", problem.batch);
  if (problem.visibility.mask.present()) fail("packed sequences take no attn_mask");
  if (raw.sequences < 0 || raw.sequences >= kMaxExtent) {
    fail("sequences is ", raw.sequences, "; it must be at least 0 and below 2^31 - 1");
  }
  return {raw.sequences, raw.query_starts, raw.key_starts};
}

Band read_band(const anyattn_problem& raw, const Problem& problem) {
  Band band;
  if ((raw.flags & ANYATTN_HAS_WINDOW) != 0) {
    if (raw.window_left < -1 || raw.window_right < -1) {
      fail("window is (", raw.window_left, ", ", raw.window_right,
           "); each side must be at least 0, or -1 for no limit");
    }
    if (raw.window_left >= 0) band.left = raw.window_left;
    if (raw.window_right >= 0) band.right = raw.window_right;
  }
  if ((raw.flags & ANYATTN_CAUSAL) != 0) band.right = 0;
  if (band.left >= problem.queries - 1) band.left = Band::kOpen;
  if (band.right >= problem.keys - 1) band.right = Band::kOpen;
  return band;
}

void read_options(const anyattn_problem& raw, Problem& problem) {
  if ((raw.flags & ~kKnownFlags) != 0) fail("flags has the unknown bits ", raw.flags & ~kKnownFlags);
  if (raw.precision < 0 || raw.precision > ANYATTN_PRECISION_INT8_FP8) fail("precision ", raw.precision, " is unknown");
  if (!(raw.dropout >= 0 && raw.dropout <= 1)) fail("dropout_p is ", raw.dropout, "; it must lie between 0 and 1");
  if (raw.softcap != 0 && !(raw.softcap >= std::numeric_limits<float>::min() && raw.softcap <= kMaxFloat)) {
    fail("softcap is ", raw.softcap, "; it must be positive and finite in float32");
  }
  if ((raw.flags & ANYATTN_HAS_SCALE) != 0) {
    if (!(std::abs(raw.scale) <= kMaxFloat)) fail("scale is ", raw.scale, "; it must be finite in float32");
    problem.scale = float(raw.scale);
  } else if (problem.head_size > 0) {
    problem.scale = float(1 / std::sqrt(double(problem.head_size)));
  }
  problem.softcap = float(raw.softcap);
  problem.dropout = raw.dropout;
  problem.dropout_seed = raw.dropout_seed;
  if ((raw.flags & ANYATTN_PACKED) != 0) problem.visibility.packing = read_packing(raw, problem);
  problem.visibility.blocks = read_blocks(raw, problem);
  problem.visibility.band = read_band(raw, problem);
  problem.precision = Precision(raw.precision);
  problem.mask_gradient = (raw.flags & ANYATTN_MASK_GRADIENT) != 0;
  if (problem.mask_gradient &&
      (!problem.visibility.mask.present() || problem.visibility.mask.dtype == DType::boolean)) {
    fail("ANYATTN_MASK_GRADIENT needs an additive attn_mask, and this one is ", problem.visibility.mask.dtype);
  }
  problem.needs_backward = (raw.flags & ANYATTN_NEEDS_BACKWARD) != 0 || problem.mask_gradient;
  problem.deterministic = (raw.flags & ANYATTN_DETERMINISTIC) != 0;
  const bool asked = (raw.flags & ANYATTN_CENTRE_KEYS) != 0;
  problem.results_as_given = (raw.flags & ANYATTN_NO_CENTRING) != 0;
  if (asked && problem.results_as_given) fail("flags has both ANYATTN_CENTRE_KEYS and ANYATTN_NO_CENTRING");
  const bool centres = asked || (size_of(problem.dtype()) == 2 && !problem.results_as_given);
  (raw.softcap == 0 ? problem.centre_keys : problem.centre_capped_keys) = centres;
}

void check_input_data(const Problem& problem) {
  check_data("query", problem.query);
  check_data("key", problem.key);
  check_data("value", problem.value);
  check_data("attn_mask", problem.visibility.mask);
  if (problem.dropout > 0 && problem.dropout_seed == nullptr) {
    fail("dropout_p is ", problem.dropout, " but dropout_seed is null");
  }
  if (problem.visibility.packing &&
      (problem.visibility.packing->query_starts == nullptr || problem.visibility.packing->key_starts == nullptr)) {
    fail("packed sequences need both query_starts and key_starts, and one is null");
  }
}

void check_shape(const char* name, const Tensor& tensor, const Extents& shape) {
  if (tensor.shape != shape) fail(name, " has shape ", text(tensor.shape), " but must have shape ", text(shape));
}

Tensor read_shaped(const char* name, const anyattn_tensor& raw, const Problem& problem, const Extents& shape) {
  const Tensor tensor = read_like_query(name, raw, problem.query);
  check_shape(name, tensor, shape);
  check_data(name, tensor);
  return tensor;
}

Tensor read_destination(const char* name, const anyattn_tensor& raw, const Problem& problem, const Extents& shape) {
  const Tensor tensor = read_shaped(name, raw, problem, shape);
  check_writable(name, tensor);
  return tensor;
}

Tensor read_grad_mask(const anyattn_tensor& raw, const Problem& problem) {
  if (!problem.mask_gradient) {
    if (raw.dtype != ANYATTN_ABSENT) fail("grad_mask is given, but the problem lacks ANYATTN_MASK_GRADIENT");
    return {};
  }
  Tensor gradient = read_tensor("grad_mask", raw);
  check_device("grad_mask", gradient, problem.query);
  if (gradient.dtype != DType::float32) fail("grad_mask is ", gradient.dtype, " but must be float32");
  check_data("grad_mask", gradient);
  broadcast_to_scores("grad_mask", gradient, problem);
  int64_t dense_stride = 1;
  for (size_t axis = 4; axis-- > 0 && !gradient.empty(); dense_stride *= gradient.shape[axis]) {
    if (gradient.shape[axis] > 1 && gradient.strides[axis] != dense_stride) {
      fail("grad_mask has shape ", text(gradient.shape), " and strides ", text(gradient.strides),
           " but must be contiguous");
    }
  }
  return gradient;
}

Extents output_shape(const Problem& problem) {
  return {problem.batch, problem.heads, problem.queries, problem.value_size};
}

template <class Void>
Void* read_output_residual(Void* residual, const Problem& problem) {
  if (reinterpret_cast<uintptr_t>(residual) % 8 != 0)
    fail("output_residual's address ", residual, " is not a multiple of 8");
  return size_of(problem.dtype()) == 2 ? residual : nullptr;
}

}  // namespace

Problem validate(const anyattn_problem& raw) {
  Problem problem;
  problem.query = read_tensor("query", raw.query);
  if (problem.dtype() == DType::boolean) fail("query is bool; cast it to float16, bfloat16, float32 or float64");
  problem.key = read_like_query("key", raw.key, problem.query);
  problem.value = read_like_query("value", raw.value, problem.query);
  check_sizes(problem.query, problem.key, problem.value);
  problem.batch = problem.query.shape[0];
  problem.heads = problem.query.shape[1];
  problem.kv_heads = problem.key.shape[1];
  problem.queries = problem.query.shape[2];
  problem.keys = problem.key.shape[2];
  problem.head_size = problem.query.shape[3];
  problem.value_size = problem.value.shape[3];
  if (raw.mask.dtype != ANYATTN_ABSENT) {
    problem.visibility.mask = read_mask(raw.mask, problem);
    problem.visibility.mask_kind = problem.visibility.mask.strides[2] == 0 ? MaskKind::key : MaskKind::dense;
  }
  read_options(raw, problem);
  return problem;
}

void check_offsets(const Problem& problem) {
  if (problem.visibility.blocks && problem.device().type != DeviceType::other) check_arrays(*problem.visibility.blocks);
  if (problem.device().type != DeviceType::cpu) return;
  if (problem.visibility.blocks) check_entries(*problem.visibility.blocks);
  const auto& packing = problem.visibility.packing;
  if (!packing) return;
  const auto check = [&](const char* name, const int32_t* starts, int64_t tokens) {
    for (int64_t i = 0; starts != nullptr && i <= packing->count; ++i) {
      if (starts[i] < 0 || starts[i] > tokens) {
        fail(name, " has ", starts[i], " at entry ", i, "; offsets must lie between 0 and the ", tokens, " tokens");
      }
      if (i > 0 && starts[i] < starts[i - 1]) {
        fail(name, " has ", starts[i], " at entry ", i, ", after ", starts[i - 1], "; offsets must not fall");
      }
    }
  };
  check("cu_seqlens_q (query_starts)", packing->query_starts, problem.queries);
  check("cu_seqlens_k (key_starts)", packing->key_starts, problem.keys);
}

ForwardTensors validate(const Problem& problem, const anyattn_forward_tensors& raw) {
  check_input_data(problem);
  return {read_destination("output", raw.output, problem, output_shape(problem)), raw.lse, raw.lse_residual,
          read_output_residual(raw.output_residual, problem)};
}

BackwardTensors validate(const Problem& problem, const anyattn_backward_tensors& raw) {
  check_input_data(problem);
  if (raw.lse == nullptr && problem.rows() > 0) {
    fail("lse is null; the backward needs the one that the forward wrote");
  }
  return {
      .output = read_shaped("output", raw.output, problem, output_shape(problem)),
      .lse = raw.lse,
      .lse_residual = raw.lse_residual,
      .grad_output = read_shaped("grad_output", raw.grad_output, problem, output_shape(problem)),
      .grad_lse = raw.grad_lse,
      .grad_query = read_destination("grad_query", raw.grad_query, problem, problem.query.shape),
      .grad_key = read_destination("grad_key", raw.grad_key, problem, problem.key.shape),
      .grad_value = read_destination("grad_value", raw.grad_value, problem, problem.value.shape),
      .grad_mask = read_grad_mask(raw.grad_mask, problem),
      .output_residual = read_output_residual(raw.output_residual, problem),
  };
}

Tangents read_tangents(const Problem& problem, const anyattn_jvp_tensors& raw) {
  const auto read = [&](const char* name, const anyattn_tensor& given, const Tensor& input) {
    if (given.dtype == ANYATTN_ABSENT) return Tensor{};
    const Tensor tangent = read_like_query(name, given, problem.query);
    check_shape(name, tangent, input.shape);
    return tangent;
  };
  const Tangents tangents{read("tangent_query", raw.tangent_query, problem.query),
                          read("tangent_key", raw.tangent_key, problem.key),
                          read("tangent_value", raw.tangent_value, problem.value)};
  if (!tangents.query.present() && !tangents.key.present() && !tangents.value.present())
    fail("tangent_query, tangent_key and tangent_value are all missing; give at least one");
  return tangents;
}

JvpTensors validate(const Problem& problem, const anyattn_jvp_tensors& raw) {
  check_input_data(problem);
  const Tangents tangents = read_tangents(problem, raw);
  check_data("tangent_query", tangents.query);
  check_data("tangent_key", tangents.key);
  check_data("tangent_value", tangents.value);
  const ForwardTensors forward{
      .output = read_shaped("output", raw.output, problem, output_shape(problem)),
      .lse = const_cast<float*>(raw.lse),
      .output_residual = const_cast<void*>(read_output_residual(raw.output_residual, problem))};
  if (forward.lse == nullptr && problem.rows() > 0) fail("lse is null; a jvp needs the one that the forward wrote");
  if (forward.output_residual == nullptr && size_of(problem.dtype()) == 2 && !forward.output.empty())
    fail("output_residual is null; a jvp in ", problem.dtype(), " needs the one that the forward wrote");
  return {forward, tangents, read_destination("tangent_output", raw.tangent_output, problem, output_shape(problem)),
          raw.tangent_lse};
}

}  // namespace anyattn
