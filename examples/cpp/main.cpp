// Fits the queries, keys and values of windowed attention to a random target by gradient descent, on the CPU.
#include <anyattn/anyattn.hpp>
#include <cstdio>
#include <random>
#include <vector>

constexpr int64_t kHeads = 2, kTokens = 100, kHeadSize = 40;

struct Array {
  std::vector<float> values = std::vector<float>(kHeads * kTokens * kHeadSize);

  anyattn::Tensor view() const { return {values.data(), ANYATTN_FLOAT32, {1, kHeads, kTokens, kHeadSize}}; }
};

int main() try {
  Array query, key, value, target, output, grad_output, grad_query, grad_key, grad_value;
  std::vector<float> lse(kHeads * kTokens), lse_residual(lse.size());
  std::mt19937 random;
  for (Array* array : {&query, &key, &value, &target}) {
    for (float& x : array->values) x = std::normal_distribution<float>()(random);
  }

  anyattn::Problem problem(query.view(), key.view(), value.view(), ANYATTN_NEEDS_BACKWARD);
  problem.set_window(16, 16);
  std::vector<std::byte> output_residual(anyattn::output_residual_bytes(output.view()));  // none in float32
  const anyattn::ForwardTensors forward(output.view(), lse.data(), lse_residual.data(), output_residual.data());
  const anyattn::BackwardTensors backward(forward, grad_output.view(), grad_query.view(), grad_key.view(),
                                          grad_value.view());
  anyattn::Context context;
  std::printf("%s\n", anyattn::explain(problem).reasons.c_str());

  std::vector<double> losses(200);
  for (double& loss : losses) {
    context.forward(problem, forward);
    for (size_t i = 0; i < output.values.size(); ++i) {
      grad_output.values[i] = output.values[i] - target.values[i];
      loss += grad_output.values[i] * grad_output.values[i] / 2;
    }
    context.backward(problem, backward);
    for (auto [input, gradient] : {std::pair{&query, &grad_query}, {&key, &grad_key}, {&value, &grad_value}}) {
      for (size_t i = 0; i < input->values.size(); ++i) input->values[i] -= 0.2F * gradient->values[i];
    }
  }
  std::printf("the loss fell from %.1f to %.1f\n", losses.front(), losses.back());
  return losses.back() < losses.front() / 10 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
