/* Uses the library from C99, as the header describes. */
#include <stdlib.h>

#include "anyattn/anyattn.h"

static anyattn_tensor column(float* data, int64_t tokens) {
  anyattn_tensor tensor = {.dtype = ANYATTN_FLOAT32, .shape = {1, 1, tokens, 1}, .strides = {0, 0, 1, 1}};
  tensor.data = data;
  return tensor;
}

/* One query gives equal weight to two values. */
anyattn_status mean_from_c(float first, float second, float* mean) {
  float query = 0;
  float keys[2] = {1, 2};
  float values[2] = {first, second};
  const anyattn_problem problem = {
      .size = sizeof problem, .query = column(&query, 1), .key = column(keys, 2), .value = column(values, 2)};
  const anyattn_forward_tensors tensors = {.size = sizeof tensors, .output = column(mean, 1)};
  anyattn_context context = {.size = sizeof context};
  anyattn_status status = anyattn_forward_workspace(&problem, &tensors, &context, &context.workspace_bytes);
  if (status != ANYATTN_OK) return status;
  context.workspace = malloc(context.workspace_bytes);
  status = anyattn_forward(&problem, &tensors, &context);
  free(context.workspace);
  return status;
}
