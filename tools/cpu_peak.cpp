// Prints the speed of long float32 self-attention on one thread, as a share of that thread's measured FMA peak. Both
// are timed in turn by CPU time, and each keeps its best round, so other work on the machine matters little.
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <cstdio>
#include <ctime>
#include <random>
#include <vector>

namespace {

// The build gives this file the machine's own instruction set.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
constexpr int kSteps = 10'000'000;
constexpr int kRounds = 15;

/// Independent chains of FMAs that stay in registers. The volatile numbers keep the compiler from shortening them.
void multiply_and_add() {
  using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
  volatile float unknown = 1e-9F;
  const Vector factor = Vector{} + unknown;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum += sum * factor;
  }
  [[maybe_unused]] volatile Vector result;
  for (const Vector& sum : sums) result = sum;
}

template <class Body>
void keep_best(double& seconds, const Body& body) {
  const std::clock_t start = std::clock();
  body();
  seconds = std::min(seconds, double(std::clock() - start) / CLOCKS_PER_SEC);
}

void measure(int64_t tokens, int64_t head_size) {
  enum { kQuery, kKey, kValue, kOutput, kGradOutput, kGradQuery, kGradKey, kGradValue, kCount };
  std::vector<float> memory(kCount * tokens * head_size), lse(tokens);
  std::mt19937 random;
  for (float& x : memory) x = std::normal_distribution<float>()(random);
  const auto view = [&](int which) {
    return anyattn::Tensor(&memory[which * tokens * head_size], ANYATTN_FLOAT32, {1, 1, tokens, head_size});
  };
  const anyattn::Problem problem(view(kQuery), view(kKey), view(kValue), ANYATTN_NEEDS_BACKWARD);
  const anyattn::ForwardTensors forward(view(kOutput), lse.data());
  const anyattn::BackwardTensors backward(forward, view(kGradOutput), view(kGradQuery), view(kGradKey),
                                          view(kGradValue));
  anyattn::Context context({.threads = 1});

  double chains = 1e9, there = 1e9, back = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    keep_best(chains, multiply_and_add);
    keep_best(there, [&] { context.forward(problem, forward); });
    keep_best(back, [&] { context.backward(problem, backward); });
  }
  // The forward has two products, and the backward five. The softmax's arithmetic does not count.
  const double product = 2 * double(tokens * tokens * head_size);
  const double peak = 2.0 * kLanes * kChains * kSteps / chains;
  std::printf("%6d %9d %12.1f %6.1f%% %17.1f%%\n", int(tokens), int(head_size), peak / 1e9,
              100 * 2 * product / there / peak, 100 * 7 * product / (there + back) / peak);
}

}  // namespace

int main() try {
  std::printf("instruction sets: %s; the peak uses %d lanes\n", anyattn_cpu_targets(), kLanes);
  std::printf("tokens head size peak GFLOP/s forward forward + backward\n");
  for (const int64_t head_size : {40, 64, 128}) {
    for (const int64_t tokens : {4096, 16384}) measure(tokens, head_size);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
