#include "call.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace anyattn::test {
namespace {

constexpr std::byte kPoison{0xff};  // NaN in every float type

int64_t bytes_of(int dtype) {
  switch (dtype) {
    case ANYATTN_BOOL: return 1;
    case ANYATTN_FLOAT32: return 4;
    case ANYATTN_FLOAT64: return 8;
    default: return 2;
  }
}

double from_float16(uint32_t bits) {
  const int exponent = int(bits >> 10 & 31);
  const int fraction = int(bits & 1023);
  double magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

uint32_t to_float16(double value) {
  if (std::isnan(value)) return 0x7e00;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::abs(value) >= 65520) return sign | 0x7c00;
  const int exponent = std::max(std::ilogb(value), -14);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent))));
}

uint32_t encode(double value, int dtype) {
  const auto bits = std::bit_cast<uint32_t>(float(value));
  switch (dtype) {
    case ANYATTN_BOOL: return uint32_t(value);
    case ANYATTN_FLOAT16: return to_float16(value);
    case ANYATTN_BFLOAT16: return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    default: return bits;
  }
}

double decode(uint32_t bits, int dtype) {
  switch (dtype) {
    case ANYATTN_BOOL: return bits;
    case ANYATTN_FLOAT16: return from_float16(bits);
    case ANYATTN_BFLOAT16: return std::bit_cast<float>(bits << 16);
    default: return std::bit_cast<float>(bits);
  }
}

void check(anyattn_status status) {
  if (status != ANYATTN_OK) throw std::runtime_error(anyattn_last_error());
}

template <class Tensors, class Measure, class Run>
void run_with_workspace(const TestCall& call, const Tensors& tensors, Measure measure, Run run) {
  constexpr size_t kGuard = 67;
  const anyattn_problem problem = call.problem();
  anyattn_context context = call.context();
  check(measure(&problem, &tensors, &context, &context.workspace_bytes));
  std::vector<std::byte> memory(context.workspace_bytes + 2 * kGuard, kPoison);
  context.workspace = memory.data() + kGuard;
  check(run(&problem, &tensors, &context));
  for (size_t i = 0; i < kGuard; ++i) {
    if (memory[i] != kPoison || memory[memory.size() - 1 - i] != kPoison) {
      throw std::runtime_error("the call wrote outside its workspace");
    }
  }
}

template <class Vector>
auto data_or_null(Vector& vector) {
  return vector.empty() ? nullptr : vector.data();
}

void poison(const Array& array) {
  array.fill([](const Index&) { return NAN; });
}

}  // namespace

double rounded(double value, anyattn_dtype dtype) { return decode(encode(value, dtype), dtype); }

Array::Array(anyattn_dtype dtype, Index shape, Layout layout) {
  Index innermost_first{3, 2, 1, 0};
  if (layout == Layout::heads_inside_tokens) innermost_first = {3, 1, 2, 0};
  if (layout == Layout::channels_outermost) innermost_first = {2, 1, 0, 3};
  const int64_t gap = layout == Layout::padded ? 3 : 0;
  int64_t elements = 1;
  for (const int64_t axis : innermost_first) {
    raw.shape[axis] = shape[axis];
    raw.strides[axis] = layout == Layout::reversed ? -elements : elements;
    elements *= shape[axis] + gap;
  }
  memory_ = std::make_shared<std::vector<std::byte>>(elements * bytes_of(dtype), kPoison);
  raw.dtype = dtype;
  if (elements > 0) raw.data = memory_->data() + (layout == Layout::reversed ? elements - 1 : gap) * bytes_of(dtype);
}

std::byte* Array::address(const Index& index) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < 4; ++axis) offset += raw.shape[axis] == 1 ? 0 : index[axis] * raw.strides[axis];
  return static_cast<std::byte*>(raw.data) + offset * bytes_of(raw.dtype);
}

double Array::get(const Index& index) const {
  uint32_t bits = 0;
  std::memcpy(&bits, address(index), std::min<size_t>(bytes_of(raw.dtype), sizeof bits));
  return decode(bits, raw.dtype);
}

void Array::set(const Index& index, double value) const {
  const uint32_t bits = encode(value, raw.dtype);
  std::memcpy(address(index), &bits, std::min<size_t>(bytes_of(raw.dtype), sizeof bits));
}

void Array::for_each(const std::function<void(const Index&)>& body) const {
  for (int64_t batch = 0; batch < raw.shape[0]; ++batch) {
    for (int64_t head = 0; head < raw.shape[1]; ++head) {
      for (int64_t token = 0; token < raw.shape[2]; ++token) {
        for (int64_t channel = 0; channel < raw.shape[3]; ++channel) body({batch, head, token, channel});
      }
    }
  }
}

void Array::fill(const std::function<double(const Index&)>& value) const {
  for_each([&](const Index& index) { set(index, value(index)); });
}

Values Array::values() const {
  Values all;
  for_each([&](const Index& index) { all.push_back(get(index)); });
  return all;
}

bool Array::gaps_untouched() const {
  std::vector<std::byte> copy = bytes();
  for_each([&](const Index& index) {
    std::fill_n(copy.begin() + (address(index) - memory_->data()), bytes_of(raw.dtype), kPoison);
  });
  return std::all_of(copy.begin(), copy.end(), [](std::byte byte) { return byte == kPoison; });
}

TestCall::TestCall(anyattn_dtype dtype, const Sizes& sizes, Layout layout, unsigned seed)
    : dtype(dtype), sizes(sizes), random(seed) {
  const auto make = [&](int64_t heads, int64_t tokens, int64_t channels, Array& input, Array& result) {
    input = Array(dtype, {sizes.batch, heads, tokens, channels}, layout);
    result = Array(dtype, {sizes.batch, heads, tokens, channels}, layout);
    input.fill([&](const Index&) { return normal(); });
  };
  make(sizes.heads, sizes.queries, sizes.head_size, query, grad_query);
  make(sizes.kv_heads, sizes.keys, sizes.head_size, key, grad_key);
  make(sizes.kv_heads, sizes.keys, sizes.value_size, value, grad_value);
  make(sizes.heads, sizes.queries, sizes.value_size, grad_output, output);
  lse.resize(sizes.batch * sizes.heads * sizes.queries);
  lse_residual.resize(lse.size());
  output_residual.resize(lse.size() * ((sizes.value_size + 7) / 8 * 8));
}

void TestCall::set_mask(anyattn_dtype type, Index shape, const std::function<double(const Index&)>& entry,
                        Layout layout) {
  mask = Array(type, shape, layout);
  mask.fill(entry);
}

void TestCall::set_scale(double scale) {
  options.flags |= ANYATTN_HAS_SCALE;
  options.scale = scale;
}

void TestCall::set_window(int64_t left, int64_t right) {
  options.flags |= ANYATTN_HAS_WINDOW;
  options.window_left = left;
  options.window_right = right;
}

void TestCall::set_dropout(double probability) {
  options.dropout = probability;
  dropout_seed = std::uniform_int_distribution<uint64_t>()(random);
}

void TestCall::want_mask_gradient(Index shape) {
  options.flags |= ANYATTN_MASK_GRADIENT;
  grad_mask = Array(ANYATTN_FLOAT32, shape);
}

anyattn_problem TestCall::problem() const {
  anyattn_problem problem = options;
  problem.size = sizeof problem;
  problem.query = query.raw;
  problem.key = key.raw;
  problem.value = value.raw;
  problem.mask = mask.raw;
  if (options.dropout > 0) problem.dropout_seed = &dropout_seed;
  if (!query_starts.empty()) {
    problem.flags |= ANYATTN_PACKED;
    problem.sequences = int64_t(query_starts.size()) - 1;
    problem.query_starts = query_starts.data();
    problem.key_starts = key_starts.data();
  }
  return problem;
}

anyattn_forward_tensors TestCall::forward_tensors() {
  return {sizeof(anyattn_forward_tensors), output.raw, lse.data(), data_or_null(lse_residual),
          data_or_null(output_residual)};
}

anyattn_backward_tensors TestCall::backward_tensors() const {
  return {.size = sizeof(anyattn_backward_tensors),
          .output = output.raw,
          .lse = lse.data(),
          .lse_residual = data_or_null(lse_residual),
          .grad_output = grad_output.raw,
          .grad_lse = data_or_null(grad_lse),
          .grad_query = grad_query.raw,
          .grad_key = grad_key.raw,
          .grad_value = grad_value.raw,
          .grad_mask = grad_mask.raw,
          .output_residual = data_or_null(output_residual)};
}

anyattn_context TestCall::context() const { return {.size = sizeof(anyattn_context), .executor = executor}; }

void TestCall::forward() {
  poison(output);
  std::fill(lse.begin(), lse.end(), NAN);
  std::fill(lse_residual.begin(), lse_residual.end(), NAN);
  std::fill(output_residual.begin(), output_residual.end(), 0xff);
  run_with_workspace(*this, forward_tensors(), anyattn_forward_workspace, anyattn_forward);
}

void TestCall::backward() {  // NOLINT(readability-make-member-function-const): it writes the gradients
  for (const Array* array : {&grad_query, &grad_key, &grad_value, &grad_mask}) poison(*array);
  run_with_workspace(*this, backward_tensors(), anyattn_backward_workspace, anyattn_backward);
}

}  // namespace anyattn::test
