// One attention call with all of its memory, run through the C ABI.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "anyattn/anyattn.h"

namespace anyattn::test {

using Index = std::array<int64_t, 4>;
using Values = std::vector<double>;  // a tensor's elements in row-major order

enum class Layout {
  contiguous,
  heads_inside_tokens,  // a transposed view, as diffusers passes
  padded,               // unaligned rows with NaN between them
  channels_outermost,
  reversed,  // every stride is negative
};

/// The nearest value of the dtype.
double rounded(double value, anyattn_dtype dtype);

/// A tensor whose memory starts as NaN, the gaps between its elements included.
class Array {
 public:
  Array() = default;
  Array(anyattn_dtype dtype, Index shape, Layout layout = Layout::contiguous);

  bool present() const { return raw.dtype != ANYATTN_ABSENT; }
  /// An axis of size 1 broadcasts.
  double get(const Index& index) const;
  void set(const Index& index, double value) const;
  void fill(const std::function<double(const Index&)>& value) const;
  Values values() const;
  /// The bytes of its memory, the gaps included.
  std::vector<std::byte> bytes() const { return *memory_; }
  bool gaps_untouched() const;

  anyattn_tensor raw{};

 private:
  void for_each(const std::function<void(const Index&)>& body) const;
  std::byte* address(const Index& index) const;

  std::shared_ptr<std::vector<std::byte>> memory_;
};

struct Sizes {
  int64_t batch = 1, heads = 1, queries = 1, keys = 1, head_size = 1;
  int64_t value_size = head_size;
  int64_t kv_heads = heads;
};

/// Inputs are normal random numbers.
struct TestCall {
  TestCall(anyattn_dtype dtype, const Sizes& sizes, Layout layout = Layout::contiguous, unsigned seed = 0);

  double normal() { return std::normal_distribution<double>()(random); }
  int64_t pick(int64_t count) { return int64_t(random() % count); }
  void set_mask(anyattn_dtype type, Index shape, const std::function<double(const Index&)>& entry,
                Layout layout = Layout::contiguous);
  void set_scale(double scale);
  void set_window(int64_t left, int64_t right);
  void set_dropout(double probability);
  void want_mask_gradient(Index shape);

  anyattn_problem problem() const;
  anyattn_forward_tensors forward_tensors();
  anyattn_backward_tensors backward_tensors() const;
  anyattn_context context() const;
  /// Both poison their outputs, and use an unaligned, poisoned workspace of just the size asked for. They throw the
  /// library's message if it fails.
  void forward();
  void backward();

  anyattn_dtype dtype;
  Sizes sizes;
  std::mt19937 random;
  anyattn_problem options{};  // all but the tensors
  anyattn_executor executor{.threads = 1};
  Array query, key, value, mask, grad_output;
  Array output, grad_query, grad_key, grad_value, grad_mask;
  uint64_t dropout_seed = 0;
  std::vector<int32_t> query_starts, key_starts;   // empty unless the sequences are packed
  std::vector<float> lse, lse_residual, grad_lse;  // grad_lse starts empty, which leaves it out
  std::vector<uint8_t> output_residual;            // clearing a residual leaves it out too
};

}  // namespace anyattn::test
