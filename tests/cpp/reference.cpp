#include "reference.hpp"

#include <algorithm>
#include <cmath>

#include "attention/dropout.hpp"

namespace anyattn::test {
namespace {

bool in_band(const anyattn_problem& options, int64_t query, int64_t key) {
  if ((options.flags & ANYATTN_CAUSAL) != 0 && key > query) return false;
  if ((options.flags & ANYATTN_HAS_WINDOW) == 0) return true;
  return (options.window_left < 0 || key >= query - options.window_left) &&
         (options.window_right < 0 || key <= query + options.window_right);
}

bool may_see(const TestCall& call, int64_t query, int64_t key) {
  if (call.query_starts.empty()) return in_band(call.options, query, key);
  const size_t next =
      std::upper_bound(call.query_starts.begin(), call.query_starts.end(), query) - call.query_starts.begin();
  if (next == 0 || next == call.query_starts.size()) return false;
  return key >= call.key_starts[next - 1] && key < call.key_starts[next] &&
         in_band(call.options, query - call.query_starts[next - 1], key - call.key_starts[next - 1]);
}

double dropout_factor(const TestCall& call, int64_t matrix, int64_t query, int64_t key) {
  const double probability = call.options.dropout;
  if (probability == 0) return 1;
  const Dropout::Draw draw = Dropout::draw(call.dropout_seed, matrix, query & ~8, key & ~9);
  const unsigned bits = draw.word[query / 8 % 2 + key / 8 % 2 * 2] >> key % 2 * 16 & 0xffff;
  return probability < 1 && bits >= std::round(probability * 0x1p16) ? 1 / (1 - probability) : 0;
}

/// The position of a score in a contiguous tensor that broadcasts to the scores.
int64_t position(const Array& array, const Index& index) {
  int64_t place = 0;
  for (size_t axis = 0; axis < 4; ++axis) place = place * array.raw.shape[axis] + index[axis] % array.raw.shape[axis];
  return place;
}

/// `Real` is the type of scores and sums, and `round` is applied to all else that plain operations would store.
template <class Real, class Round>
class Reference {
 public:
  Reference(const TestCall& call, Round round) : call_(call), sizes_(call.sizes), round_(round) {}

  Results run() {
    for (int64_t row = 0; row < int64_t(call_.lse.size()); ++row) run_row(row);
    const auto finished = [&](const std::vector<Real>& sums) {
      Values values(sums.size());
      std::transform(sums.begin(), sums.end(), values.begin(), round_);
      return values;
    };
    return {finished(output_),   lse_, finished(grad_query_), finished(grad_key_), finished(grad_value_),
            finished(grad_mask_)};
  }

 private:
  struct Visible {
    int64_t token;  // the row of `key` and `value`
    Index index;
    Real score, slope, dropout, probability, gradient;
  };

  static std::vector<Real> read(const Array& array) {
    const Values values = array.values();
    return {values.begin(), values.end()};
  }
  static Real dot(const std::vector<Real>& a, int64_t a_row, const std::vector<Real>& b, int64_t b_row, int64_t size) {
    Real sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += a[a_row * size + i] * b[b_row * size + i];
    return sum;
  }
  static void add(std::vector<Real>& to, int64_t to_row, Real factor, const std::vector<Real>& from, int64_t from_row,
                  int64_t size) {
    for (int64_t i = 0; i < size; ++i) to[to_row * size + i] += factor * from[from_row * size + i];
  }

  std::vector<Visible> visible_keys(int64_t row) const {
    const int64_t query = row % sizes_.queries;
    const int64_t head = row / sizes_.queries % sizes_.heads;
    const int64_t batch = row / sizes_.queries / sizes_.heads;
    const int64_t first_token = (batch * sizes_.kv_heads + head / (sizes_.heads / sizes_.kv_heads)) * sizes_.keys;
    const auto cap = Real(call_.options.softcap);
    std::vector<Visible> keys;
    for (int64_t key = 0; key < sizes_.keys; ++key) {
      if (!may_see(call_, query, key)) continue;
      const Index index{batch, head, query, key};
      double bias = call_.mask.present() ? call_.mask.get(index) : 0;
      if (call_.mask.raw.dtype == ANYATTN_BOOL) bias = bias != 0 ? 0 : -HUGE_VAL;
      if (bias == -HUGE_VAL) continue;
      const Real score = dot(query_, row, key_, first_token + key, sizes_.head_size) * scale_;
      const Real tangent = cap > 0 ? std::tanh(score / cap) : 0;
      keys.push_back({first_token + key, index, (cap > 0 ? cap * tangent : score) + Real(bias), 1 - tangent * tangent,
                      Real(dropout_factor(call_, row / sizes_.queries, query, key))});
    }
    return keys;
  }

  void run_row(int64_t row) {
    std::vector<Visible> keys = visible_keys(row);
    auto maximum = Real(-HUGE_VAL);
    for (const Visible& key : keys) maximum = std::max(maximum, key.score);
    Real sum = 0;
    for (Visible& key : keys) sum += key.probability = std::exp(key.score - maximum);
    lse_.push_back(maximum + std::log(sum));

    Real delta = call_.grad_lse.empty() ? 0 : -call_.grad_lse[row];
    for (Visible& key : keys) {
      key.probability = round_(key.probability / sum);
      key.gradient = round_(round_(dot(grad_output_, row, value_, key.token, sizes_.value_size)) * key.dropout);
      delta += key.probability * key.gradient;
    }
    for (const Visible& key : keys) {
      const Real of_masked_score = key.probability * (key.gradient - delta);
      if (!grad_mask_.empty()) grad_mask_[position(call_.grad_mask, key.index)] += round_(of_masked_score);
      const Real gradient = round_(of_masked_score * key.slope) * scale_;
      const Real weight = round_(key.probability * key.dropout);
      add(output_, row, weight, value_, key.token, sizes_.value_size);
      add(grad_value_, key.token, weight, grad_output_, row, sizes_.value_size);
      add(grad_query_, row, gradient, key_, key.token, sizes_.head_size);
      add(grad_key_, key.token, gradient, query_, row, sizes_.head_size);
    }
  }

  const TestCall& call_;
  Sizes sizes_;
  Round round_;
  Real scale_ =
      Real((call_.options.flags & ANYATTN_HAS_SCALE) != 0 ? call_.options.scale
                                                          : 1 / std::sqrt(std::max(1.0, double(sizes_.head_size))));
  std::vector<Real> query_ = read(call_.query), key_ = read(call_.key), value_ = read(call_.value);
  std::vector<Real> grad_output_ = read(call_.grad_output);
  std::vector<Real> output_ = std::vector<Real>(grad_output_.size());
  std::vector<Real> grad_query_ = std::vector<Real>(query_.size());
  std::vector<Real> grad_key_ = std::vector<Real>(key_.size());
  std::vector<Real> grad_value_ = std::vector<Real>(value_.size());
  std::vector<Real> grad_mask_ = std::vector<Real>(call_.grad_mask.values().size());
  Values lse_;
};

}  // namespace

Results exact_results(const TestCall& call) {
  const auto keep = [](double value) { return value; };
  return Reference<double, decltype(keep)>(call, keep).run();
}

Results plain_results(const TestCall& call) {
  const auto round = [&](float value) { return float(rounded(value, call.dtype)); };
  return Reference<float, decltype(round)>(call, round).run();
}

}  // namespace anyattn::test
