/* The declarations of anyattn.h as first released. Never change them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum anyattn_status {
  ANYATTN_OK = 0,
  ANYATTN_INVALID_ARGUMENT = 1,
  ANYATTN_UNSUPPORTED = 2,
  ANYATTN_RUNTIME_ERROR = 3
} anyattn_status;
typedef enum anyattn_dtype {
  ANYATTN_ABSENT = 0,
  ANYATTN_FLOAT32 = 1,
  ANYATTN_FLOAT16 = 2,
  ANYATTN_BFLOAT16 = 3,
  ANYATTN_FLOAT64 = 4,
  ANYATTN_BOOL = 5
} anyattn_dtype;
typedef enum anyattn_device_type {
  ANYATTN_DEVICE_CPU = 0,
  ANYATTN_DEVICE_CUDA = 1,
  ANYATTN_DEVICE_OTHER = 2
} anyattn_device_type;
typedef enum anyattn_backend {
  ANYATTN_BACKEND_AUTO = 0,
  ANYATTN_BACKEND_CPU = 1,
  ANYATTN_BACKEND_HOPPER = 2,
  ANYATTN_BACKEND_SLICED = 3,
  ANYATTN_BACKEND_MMA = 4
} anyattn_backend;
typedef enum anyattn_precision {
  ANYATTN_PRECISION_EXACT = 0,
  ANYATTN_PRECISION_INT8 = 1,
  ANYATTN_PRECISION_INT8_FP8 = 2
} anyattn_precision;
typedef enum anyattn_flag {
  ANYATTN_CAUSAL = 1 << 0,
  ANYATTN_HAS_SCALE = 1 << 1,
  ANYATTN_HAS_WINDOW = 1 << 2,
  ANYATTN_NEEDS_BACKWARD = 1 << 3,
  ANYATTN_MASK_GRADIENT = 1 << 4,
  ANYATTN_DETERMINISTIC = 1 << 5,
  ANYATTN_PACKED = 1 << 6,
  ANYATTN_CENTRE_KEYS = 1 << 7
} anyattn_flag;
typedef struct anyattn_tensor {
  void* data;
  int32_t dtype;
  int32_t device_type;
  int32_t device_index;
  int64_t shape[4];
  int64_t strides[4];
} anyattn_tensor;
typedef struct anyattn_problem {
  size_t size;
  anyattn_tensor query;
  anyattn_tensor key;
  anyattn_tensor value;
  anyattn_tensor mask;
  uint32_t flags;
  int32_t backend;
  int32_t precision;
  double scale;
  double softcap;
  double dropout;
  int64_t window_left, window_right;
  const uint64_t* dropout_seed;
  int64_t sequences;
  const int32_t* query_starts;
  const int32_t* key_starts;
} anyattn_problem;
typedef struct anyattn_executor {
  void (*run)(void* self, int32_t count, void (*task)(void* argument), void* argument);
  void* self;
  int32_t threads;
} anyattn_executor;
typedef struct anyattn_context {
  size_t size;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  anyattn_executor executor;
} anyattn_context;
typedef struct anyattn_forward_tensors {
  size_t size;
  anyattn_tensor output;
  float* lse;
  float* lse_residual;
} anyattn_forward_tensors;
typedef struct anyattn_backward_tensors {
  size_t size;
  anyattn_tensor output;
  const float* lse;
  const float* lse_residual;
  anyattn_tensor grad_output;
  const float* grad_lse;
  anyattn_tensor grad_query;
  anyattn_tensor grad_key;
  anyattn_tensor grad_value;
  anyattn_tensor grad_mask;
} anyattn_backward_tensors;
typedef struct anyattn_plan {
  size_t size;
  int32_t backend;
  int32_t precision;
} anyattn_plan;
const char* anyattn_version(void);
const char* anyattn_last_error(void);
anyattn_status anyattn_make_plan(const anyattn_problem* problem, anyattn_plan* plan);
anyattn_status anyattn_explain(const anyattn_problem* problem, int32_t architecture, anyattn_plan* plan,
                               const char** reasons);
anyattn_status anyattn_compile(const anyattn_problem* problem, int32_t architecture, const char** report);
anyattn_status anyattn_forward_workspace(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                                         const anyattn_context* context, size_t* bytes);
anyattn_status anyattn_backward_workspace(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                          const anyattn_context* context, size_t* bytes);
anyattn_status anyattn_forward(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                               const anyattn_context* context);
anyattn_status anyattn_backward(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                const anyattn_context* context);
anyattn_status anyattn_set_nvrtc_path(const char* path);
anyattn_status anyattn_cuda_status(const char** text);
const char* anyattn_cpu_targets(void);
