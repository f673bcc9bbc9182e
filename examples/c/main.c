/* Causal attention, forward and backward, on the CPU and without Python. It checks a gradient against a difference. */
#include <anyattn/anyattn.h>
#include <stdio.h>
#include <stdlib.h>

enum { kHeads = 2, kTokens = 100, kHeadSize = 40, kCount = kHeads * kTokens * kHeadSize };

static float query[kCount], key[kCount], value[kCount], output[kCount], grad_output[kCount];
static float grad_query[kCount], grad_key[kCount], grad_value[kCount];
static float lse[kHeads * kTokens], lse_residual[kHeads * kTokens];

static void check(anyattn_status status) {
  if (status == ANYATTN_OK) return;
  fprintf(stderr, "%s\n", anyattn_last_error());
  exit(1);
}

/* The library calls this for its workspace. */
static void* allocate(void* workspace, size_t bytes) { return *(void**)workspace = malloc(bytes); }

static anyattn_tensor view(float* data) {
  return (anyattn_tensor){.data = data,
                          .dtype = ANYATTN_FLOAT32,
                          .shape = {1, kHeads, kTokens, kHeadSize},
                          .strides = {kCount, kHeadSize, (int64_t)kHeads * kHeadSize, 1}};
}

/* Gives the loss, sum(output * grad_output). In a 16-bit dtype, both passes would take an output_residual too. */
static double forward(const anyattn_problem* problem) {
  const anyattn_forward_tensors tensors = {
      .size = sizeof tensors, .output = view(output), .lse = lse, .lse_residual = lse_residual};
  void* workspace = NULL;
  const anyattn_context context = {.size = sizeof context, .allocate = allocate, .allocator = &workspace};
  check(anyattn_forward(problem, &tensors, &context));
  free(workspace);

  double loss = 0;
  for (int i = 0; i < kCount; ++i) loss += (double)output[i] * grad_output[i];
  return loss;
}

static void backward(const anyattn_problem* problem) {
  const anyattn_backward_tensors tensors = {.size = sizeof tensors,
                                            .output = view(output),
                                            .lse = lse,
                                            .lse_residual = lse_residual,
                                            .grad_output = view(grad_output),
                                            .grad_query = view(grad_query),
                                            .grad_key = view(grad_key),
                                            .grad_value = view(grad_value)};
  void* workspace = NULL;
  const anyattn_context context = {.size = sizeof context, .allocate = allocate, .allocator = &workspace};
  check(anyattn_backward(problem, &tensors, &context));
  free(workspace);
}

int main(void) {
  float* const inputs[] = {query, key, value, grad_output};
  for (int i = 0; i < 4 * kCount; ++i) inputs[i / kCount][i % kCount] = 2 * (float)rand() / (float)RAND_MAX - 1;
  const anyattn_problem problem = {.size = sizeof problem,
                                   .query = view(query),
                                   .key = view(key),
                                   .value = view(value),
                                   .flags = ANYATTN_CAUSAL | ANYATTN_NEEDS_BACKWARD};
  const double before = forward(&problem);
  backward(&problem);

  const float step = 0.01F;
  double predicted = 0;
  for (int i = 0; i < kCount; ++i) {
    query[i] += step * grad_query[i];
    predicted += (double)step * grad_query[i] * grad_query[i];
  }
  const double rise = forward(&problem) - before;
  printf("anyattn %s: a step along the gradient raised the loss by %.5f; it predicts %.5f\n", anyattn_version(), rise,
         predicted);
  return rise > 0.99 * predicted && rise < 1.01 * predicted ? 0 : 1;
}
