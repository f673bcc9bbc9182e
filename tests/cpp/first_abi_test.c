/* A program built against the first header must keep running, and gets accurate gradients without any residual. */
#include "first_abi.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kQueries = 48, kKeys = 400, kWidth = 64, kGuard = 64, kGuardByte = 0xa5 };

/* Bytes that are not zero follow each struct, so reading them as fields fails, and writing them shows. */
#define GUARDED(type, name)               \
  struct {                                \
    type it;                              \
    unsigned char guard[kGuard];          \
  } name;                                 \
  memset(&name, kGuardByte, sizeof name); \
  memset(&name.it, 0, sizeof name.it);    \
  name.it.size = sizeof name.it

typedef struct {
  uint16_t halves[kKeys * kWidth];
  float floats[kKeys * kWidth];
} Array;

static Array query, key, value, grad_output, results[4];
static double wanted[4][kKeys * kWidth];
static float mask[kQueries * kKeys], lse[kQueries];
static anyattn_dtype dtype;

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "%s; the last error was: %s\n", what, anyattn_last_error());
  exit(1);
}

static double get(const Array* array, int i) {
  const uint32_t bits = (uint32_t)array->halves[i] << 16;
  float widened = 0;
  memcpy(&widened, &bits, sizeof widened);
  return dtype == ANYATTN_FLOAT32 ? array->floats[i] : widened;
}

static float normal(void) { return (float)(sqrt(-2 * log((rand() + 1.0) / (RAND_MAX + 1.0))) * cos(rand())); }

static void draw(Array* array, float offset) {
  for (int channel = 0; channel < kWidth; ++channel) {
    const float shared = offset * normal();
    for (int i = channel; i < kKeys * kWidth; i += kWidth) {
      uint32_t bits = 0;
      array->floats[i] = shared + normal();
      memcpy(&bits, &array->floats[i], sizeof bits);
      array->halves[i] = (uint16_t)(bits >> 16);
    }
  }
}

static anyattn_tensor view(Array* array, int tokens) {
  return (anyattn_tensor){.data = dtype == ANYATTN_FLOAT32 ? (void*)array->floats : (void*)array->halves,
                          .dtype = (int32_t)dtype,
                          .shape = {1, 1, tokens, kWidth},
                          .strides = {0, 0, kWidth, 1}};
}

static double dot(const Array* a, int i, const Array* b, int j) {
  double sum = 0;
  for (int c = 0; c < kWidth; ++c) sum += get(a, i * kWidth + c) * get(b, j * kWidth + c);
  return sum;
}

static void run_in_float64(void) {
  memset(wanted, 0, sizeof wanted);
  for (int i = 0; i < kQueries; ++i) {
    double p[kKeys], top = -INFINITY, sum = 0, delta = 0;
    for (int j = 0; j < kKeys; ++j) top = fmax(top, p[j] = dot(&query, i, &key, j) / 8 + mask[i * kKeys + j]);
    for (int j = 0; j < kKeys; ++j) sum += p[j] = exp(p[j] - top);
    for (int j = 0; j < kKeys; ++j) delta += (p[j] /= sum) * dot(&grad_output, i, &value, j);
    for (int j = 0; j < kKeys; ++j) {
      const double grad_score = p[j] * (dot(&grad_output, i, &value, j) - delta) / 8;
      for (int c = 0; c < kWidth; ++c) {
        wanted[0][i * kWidth + c] += p[j] * get(&value, j * kWidth + c);
        wanted[1][i * kWidth + c] += grad_score * get(&key, j * kWidth + c);
        wanted[2][j * kWidth + c] += grad_score * get(&query, i * kWidth + c);
        wanted[3][j * kWidth + c] += p[j] * get(&grad_output, i * kWidth + c);
      }
    }
  }
}

static void run_library(void) {
  GUARDED(anyattn_problem, problem);
  GUARDED(anyattn_plan, plan);
  GUARDED(anyattn_context, context);
  GUARDED(anyattn_forward_tensors, forward);
  GUARDED(anyattn_backward_tensors, backward);
  memset(results, 0xff, sizeof results);
  problem.it.query = view(&query, kQueries);
  problem.it.key = view(&key, kKeys);
  problem.it.value = view(&value, kKeys);
  problem.it.mask = (anyattn_tensor){mask, ANYATTN_FLOAT32, 0, 0, {1, 1, kQueries, kKeys}, {0, 0, kKeys, 1}};
  problem.it.flags = ANYATTN_NEEDS_BACKWARD;
  forward.it.output = backward.it.output = view(&results[0], kQueries);
  backward.it.lse = forward.it.lse = lse;
  backward.it.grad_output = view(&grad_output, kQueries);
  backward.it.grad_query = view(&results[1], kQueries);
  backward.it.grad_key = view(&results[2], kKeys);
  backward.it.grad_value = view(&results[3], kKeys);

  require(!anyattn_make_plan(&problem.it, &plan.it) && plan.it.backend == ANYATTN_BACKEND_CPU, "planning failed");
  require(!anyattn_forward_workspace(&problem.it, &forward.it, &context.it, &context.it.workspace_bytes), "no size");
  context.it.workspace = malloc(context.it.workspace_bytes);
  require(!anyattn_forward(&problem.it, &forward.it, &context.it), "the forward failed");
  free(context.it.workspace);
  require(!anyattn_backward_workspace(&problem.it, &backward.it, &context.it, &context.it.workspace_bytes), "no size");
  context.it.workspace = malloc(context.it.workspace_bytes);
  require(!anyattn_backward(&problem.it, &backward.it, &context.it), "the backward failed");
  free(context.it.workspace);
  const unsigned char* guards[] = {problem.guard, plan.guard, context.guard, forward.guard, backward.guard};
  for (int i = 0; i < 5 * kGuard; ++i) require(guards[i / kGuard][i % kGuard] == kGuardByte, "a guard was written to");
}

int main(void) {
  draw(&query, 0);
  draw(&key, 10);
  draw(&value, 3);
  draw(&grad_output, 0);
  for (int j = 0; j < kKeys; ++j) mask[5 * kKeys + j] = -1e30F; /* a row whose lse loses log(kKeys) in float32 */
  for (int round = 0; round < 2; ++round) {
    dtype = round == 0 ? ANYATTN_FLOAT32 : ANYATTN_BFLOAT16;
    run_in_float64();
    run_library();
    for (int result = 0; result < 4; ++result) {
      double error = 0, size = 0;
      for (int i = 0; i < (result < 2 ? kQueries : kKeys) * kWidth; ++i) {
        error = hypot(error, get(&results[result], i) - wanted[result][i]);
        size = hypot(size, wanted[result][i]);
      }
      printf("dtype %d, result %d: off by %.4f%%\n", (int)dtype, result, 100 * error / size);
      require(error < (dtype == ANYATTN_FLOAT32 ? 1e-3 : 1e-2) * size, "that is too far");
    }
  }
  return 0;
}
