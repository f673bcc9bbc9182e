#include "rowwise/problem.hpp"

#include <cmath>
#include <limits>
#include <string_view>

#include "core/error.hpp"

namespace anyattn::rowwise {
namespace {

struct Field {
  anyattn_operand anyattn_rowwise::*member;
  const char *name, *gradient_name;
  /// For each operation, the axes that may be 1 among "bhl", or null if it has no such operand. In capitals they must
  /// be.
  std::array<const char*, 4> broadcasts;
};

constexpr Field kFields[kRoles] = {
    {&anyattn_rowwise::x, "x", "x's gradient", {"", "", "", ""}},
    {&anyattn_rowwise::y, "y", "y's gradient", {nullptr, "", "", "C"}},
    {&anyattn_rowwise::gate, "gate", "gate's gradient", {nullptr, "bl"}},
    {&anyattn_rowwise::weight, "weight", "weight's gradient", {"BhL", "bl", nullptr, "BC"}},
    {&anyattn_rowwise::bias, "bias", "bias's gradient", {nullptr, "bl", nullptr, "BC"}},
    {&anyattn_rowwise::scale, "scale", "scale's gradient", {nullptr, "bl"}},
    {&anyattn_rowwise::shift, "shift", "shift's gradient", {nullptr, "bl"}},
    {&anyattn_rowwise::cos, "cos", "cos's gradient", {"bhl"}},
    {&anyattn_rowwise::sin, "sin", "sin's gradient", {"bhl"}},
    {&anyattn_rowwise::sum, "sum", "sum's gradient", {nullptr, ""}},
    {&anyattn_rowwise::output, "output", "output's gradient", {"", "", "", ""}},
};

float read_float(const char* name, double value) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max()))
    fail(name, " is ", value, "; it must be finite in float32");
  return float(value);
}

void read_options(const anyattn_rowwise& raw, Problem& problem) {
  if (raw.operation < ANYATTN_NORM_ROPE || raw.operation > ANYATTN_GROUP_NORM)
    fail("operation ", raw.operation, " is unknown");
  problem.operation = anyattn_operation(raw.operation);
  const bool is_rope = raw.operation == ANYATTN_NORM_ROPE, activates = raw.operation >= ANYATTN_ACTIVATE;
  const bool has_norm =
      raw.norm == ANYATTN_RMS_NORM || raw.norm == (is_rope ? ANYATTN_TOKEN_RMS_NORM : ANYATTN_LAYER_NORM);
  if (raw.norm != ANYATTN_NO_NORM && (activates || !has_norm)) fail("this operation has no norm ", raw.norm);
  if (raw.activation < 0 || raw.activation > (activates ? ANYATTN_SILU : 0))
    fail("this operation has no activation ", raw.activation);
  if (!is_rope && (raw.halves != 0 || raw.weight_offset != 0))
    fail("only ANYATTN_NORM_ROPE has halves and a weight_offset");
  if (raw.eps < 0) fail("eps is ", raw.eps, "; it cannot be negative");
  problem.norm = raw.norm;
  problem.activation = raw.activation;
  problem.halves = raw.halves != 0;
  problem.eps = read_float("eps", raw.eps);
  problem.weight_offset = read_float("weight_offset", raw.weight_offset);
}

Tensor read_operand(const char* name, const anyattn_tensor& raw, size_t role, const Problem& problem, bool is_written,
                    bool has_data) {
  if (raw.dtype == ANYATTN_ABSENT) return {};
  const char* broadcasts = kFields[role].broadcasts[problem.operation - ANYATTN_NORM_ROPE];
  if (broadcasts == nullptr) fail("this operation has no ", kFields[role].name);
  Tensor tensor = read_tensor(name, raw);
  if (tensor.dtype == DType::boolean) fail(name, " is bool; cast it to float16, bfloat16 or float32");
  if (tensor.dtype == DType::float64)
    fail<Unsupported>(name, " is float64; the kernels take float16, bfloat16 and float32");
  if (tensor.device != problem.device) fail(name, " is on ", tensor.device, " but x is on ", problem.device);
  const Extents full{problem.batch, problem.heads, problem.tokens,
                     role == kCos || role == kSin ? tensor.shape[3] : problem.channels};
  for (size_t axis = 0; axis < 4; ++axis) {
    const auto lists = [&](const char* letters) {
      return std::string_view(broadcasts).find(letters[axis]) != std::string_view::npos;
    };
    const int64_t size = tensor.shape[axis];
    if (lists("BHLC") ? size != 1 : size != full[axis] && !(size == 1 && lists("bhlc"))) {
      fail(name, " has shape ", text(tensor.shape),
           ", which does not fit (batch, heads, tokens, channels) = ", text(full));
    }
  }
  if (has_data) check_data(name, tensor);
  if (is_written) check_writable(name, tensor);
  for (size_t axis = 0; axis < 3; ++axis) tensor.strides[axis] *= tensor.shape[axis] > 1 ? 1 : 0;
  return tensor;
}

void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

/// For every operation but the modulation.
void check_values(const Problem& problem) {
  require(problem[kOutput].present(), problem.backward ? "output's gradient is missing" : "output is missing");
  require(problem[kOutput].either().dtype == problem[kX].value.dtype, "output must have x's dtype");
  for (const Role role : {kY, kWeight, kBias}) {
    if (problem[role].present() && !problem[role].value.present())
      fail(kFields[role].gradient_name, " needs its value");
  }
}

void check_rope(const Problem& problem) {
  const Tensor &cos = problem[kCos].value, &sin = problem[kSin].value;
  require(cos.present() == sin.present() && cos.shape[3] == sin.shape[3],
          "cos and sin must come together, with as many pairs");
  if (2 * cos.shape[3] > problem.channels && (cos.shape[3] != problem.channels || problem.channels % 2 != 0)) {
    fail("cos has ", cos.shape[3], " pairs, but a head has only ", problem.channels, " channels");
  }
  if (problem[kCos].gradient.present() || problem[kSin].gradient.present())
    fail<Unsupported>("the kernels have no gradients for cos and sin");
}

void check_modulation(const Problem& problem) {
  require(problem[kSum].present() || problem[kOutput].present(),
          problem.backward ? "neither sum nor output has a gradient" : "sum and output are both missing");
  if (!problem.backward) {
    require(problem[kY].present() == problem[kSum].present(), "y and sum must come together");
    require(problem[kY].present() || !problem[kGate].present(), "gate needs y");
  }
  require(problem[kY].value.present() || !problem[kGate].gradient.present(), "gate's gradient needs y");
  for (const Role role : {kGate, kWeight, kBias, kScale, kShift}) {
    const Tensor& gradient = problem[role].gradient;
    if (role != kGate && !problem[kOutput].present() && (problem.backward ? gradient : problem[role].value).present()) {
      fail(kFields[role].name, " needs the output", problem.backward ? "'s gradient" : "");
    }
    if (gradient.present() && gradient.shape[0] != problem.batch && gradient.shape[2] != 1) {
      fail<Unsupported>("the kernels do not sum ", kFields[role].gradient_name, " over the batch alone");
    }
  }
}

/// A backward reads only the values that its gradients depend on.
void keep_what_is_read(Problem& problem) {
  auto& operands = problem.operands;
  if (problem.operation == ANYATTN_MODULATE) {
    if (operands[kSum].value.present()) {
      operands[kX].value = operands[kSum].value;
    } else {
      require(!operands[kY].present() || !operands[kOutput].gradient.present(),
              "sum is missing; the backward needs it");
    }
    if (!operands[kOutput].gradient.present()) {
      for (const Role role : {kX, kWeight, kBias, kScale}) operands[role].value = {};
      problem.norm = ANYATTN_NO_NORM;
    }
    if (!operands[kGate].gradient.present()) operands[kY].value = {};
  }
  for (const Role role : {kShift, kSum, kOutput}) operands[role].value = {};
}

}  // namespace

Problem validate(const anyattn_rowwise& raw, bool has_data) {
  const bool backward = raw.backward != 0;
  Problem problem{.backward = backward};
  read_options(raw, problem);
  const bool only_adds = backward && raw.operation == ANYATTN_MODULATE && raw.output.gradient.dtype == ANYATTN_ABSENT;
  const Tensor x = only_adds ? read_tensor("sum's gradient", raw.sum.gradient) : read_tensor("x", raw.x.value);
  problem.device = x.device;
  problem.batch = x.shape[0];
  problem.heads = x.shape[1];
  problem.tokens = x.shape[2];
  problem.channels = x.shape[3];
  for (size_t role = 0; role < kRoles; ++role) {
    const Field& field = kFields[role];
    const anyattn_operand& given = raw.*field.member;
    const bool is_result = role >= kSum;
    Operand& operand = problem.operands[role];
    operand.value = read_operand(field.name, given.value, role, problem, is_result && !backward, has_data);
    if (backward)
      operand.gradient = read_operand(field.gradient_name, given.gradient, role, problem, !is_result, has_data);
  }
  if (backward) keep_what_is_read(problem);
  for (size_t role = 0; role < kRoles; ++role) {
    const auto& [value, gradient] = problem[role];
    if (value.present() && gradient.present() && (value.dtype != gradient.dtype || value.shape != gradient.shape)) {
      fail(kFields[role].gradient_name, " must have the dtype and the shape of ", kFields[role].name);
    }
  }
  const bool has_heads = problem.operation == ANYATTN_NORM_ROPE || problem.operation == ANYATTN_GROUP_NORM;
  if (!has_heads && problem.heads != 1) fail("this operation has one head, not ", problem.heads);
  if (problem.operation == ANYATTN_MODULATE) {
    check_modulation(problem);
  } else {
    check_values(problem);
    if (problem.operation == ANYATTN_NORM_ROPE) check_rope(problem);
  }
  return problem;
}

}  // namespace anyattn::rowwise
