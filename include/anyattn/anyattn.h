/* anyattn: fused attention, forward and backward, behind a C ABI.
 *
 * Zero-initialise each struct and set its `size` to sizeof the struct: zero means "default" in every field. The caller
 * owns all memory. A CUDA call enqueues its work on the given stream, and neither allocates device memory nor
 * synchronises. All functions may be called from several threads at once.
 *
 * The ABI only grows: functions, enumerators and flags are added, and fields are appended to the structs that have a
 * `size`. Nothing is read or written past `size`, and the fields that a smaller struct lacks count as zero. So a
 * program built against an earlier header runs with a later library. A larger struct passes while its unknown fields
 * are zero. */
#ifndef ANYATTN_ANYATTN_H_
#define ANYATTN_ANYATTN_H_

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(ANYATTN_BUILDING)
#define ANYATTN_API __declspec(dllexport)
#elif defined(_WIN32)
#define ANYATTN_API __declspec(dllimport)
#else
#define ANYATTN_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum anyattn_status {
  ANYATTN_OK = 0,
  ANYATTN_INVALID_ARGUMENT = 1, /* the call is wrong */
  ANYATTN_UNSUPPORTED = 2,      /* the call is valid, but the back end asked for cannot run it */
  ANYATTN_RUNTIME_ERROR = 3     /* the driver, NVRTC or the system failed */
} anyattn_status;

typedef enum anyattn_dtype {
  ANYATTN_ABSENT = 0, /* an optional tensor that is left out */
  ANYATTN_FLOAT32 = 1,
  ANYATTN_FLOAT16 = 2,
  ANYATTN_BFLOAT16 = 3,
  ANYATTN_FLOAT64 = 4,
  ANYATTN_BOOL = 5 /* one byte; nonzero keeps a key */
} anyattn_dtype;

typedef enum anyattn_device_type {
  ANYATTN_DEVICE_CPU = 0,
  ANYATTN_DEVICE_CUDA = 1,
  ANYATTN_DEVICE_OTHER = 2 /* can be planned, and is always left to ANYATTN_BACKEND_SLICED */
} anyattn_device_type;

typedef enum anyattn_backend {
  ANYATTN_BACKEND_AUTO = 0,
  ANYATTN_BACKEND_CPU = 1,
  ANYATTN_BACKEND_HOPPER = 2,
  /* The framework's own operations over slices. The Python package runs it; anyattn_forward and anyattn_backward
   * answer ANYATTN_UNSUPPORTED. */
  ANYATTN_BACKEND_SLICED = 3,
  ANYATTN_BACKEND_MMA = 4
} anyattn_backend;

/* The lowest precision allowed. With a named back end it is also the highest. Without FP8, INT8_FP8 means INT8. */
typedef enum anyattn_precision {
  ANYATTN_PRECISION_EXACT = 0,
  ANYATTN_PRECISION_INT8 = 1,
  ANYATTN_PRECISION_INT8_FP8 = 2
} anyattn_precision;

typedef enum anyattn_flag {
  ANYATTN_CAUSAL = 1 << 0,         /* query i sees keys j <= i */
  ANYATTN_HAS_SCALE = 1 << 1,      /* use `scale` in place of 1 / sqrt(D) */
  ANYATTN_HAS_WINDOW = 1 << 2,     /* use `window_left` and `window_right` */
  ANYATTN_NEEDS_BACKWARD = 1 << 3, /* choose a back end that can also run the backward */
  ANYATTN_MASK_GRADIENT = 1 << 4,  /* that backward must give the mask's gradient too */
  ANYATTN_DETERMINISTIC = 1 << 5,  /* the same bits in every run */
  ANYATTN_PACKED = 1 << 6,         /* use `sequences`, `query_starts` and `key_starts` */
  /* By default, a backward in a 16-bit dtype centres the keys, which keeps an offset that they share from magnifying
   * rounding errors in grad_query. That, like an 8-bit precision, needs the results of a forward over just these keys.
   */
  ANYATTN_CENTRE_KEYS = 1 << 7, /* centre float32 keys too */
  ANYATTN_NO_CENTRING = 1 << 8  /* centre none, and take the output and lse as given, so that they may be merged ones */
} anyattn_flag;

/* A strided view with axes (batch, heads, tokens, channels). Strides count elements. Inputs may have any strides,
 * zero included; an output's elements must not overlap each other or any input. */
typedef struct anyattn_tensor {
  void* data;
  int32_t dtype;       /* anyattn_dtype */
  int32_t device_type; /* anyattn_device_type */
  int32_t device_index;
  int64_t shape[4];
  int64_t strides[4];
} anyattn_tensor;

/* A list of blocks for each row of blocks, as FlexAttention's kv_num_blocks and kv_indices. Row r of head h of sample b
 * has list n = (b * heads + h) * rows + r, and that has the columns indices[n * index_stride + e] for each e below
 * counts[n * count_stride], in any order. Both arrays are in the memory of the tensors' device. All zero: no blocks. */
typedef struct anyattn_block_lists {
  const int32_t* counts;
  const int32_t* indices;
  int64_t batch, heads;               /* B and H, or 1 where the samples or the heads share their lists */
  int64_t width;                      /* the entries that a list has room for */
  int64_t count_stride, index_stride; /* by default 1 and `width` */
} anyattn_block_lists;

/* softmax(softcap(scale * query key^T) + mask) value. Query head h uses key and value head h / (H / Hkv). */
typedef struct anyattn_problem {
  size_t size;
  anyattn_tensor query; /* (B, H, L, D) */
  anyattn_tensor key;   /* (B, Hkv, S, D) */
  anyattn_tensor value; /* (B, Hkv, S, Dv) */
  anyattn_tensor mask;  /* optional; (B, H, L, S), where any axis may be 1; bool, float32 or the query's dtype */
  uint32_t flags;       /* a union of anyattn_flag */
  int32_t backend;      /* anyattn_backend */
  int32_t precision;    /* anyattn_precision */
  double scale;
  double softcap;                    /* if positive, scores become softcap * tanh(score / softcap) */
  double dropout;                    /* probability */
  int64_t window_left, window_right; /* query i sees keys i - left <= j <= i + right; -1 leaves a side open */
  /* With dropout: one number in the memory of the tensors' device, the same for a forward and its backward. */
  const uint64_t* dropout_seed;
  /* Packed sequences: B is 1, and there is no mask. Sequence n has the queries from query_starts[n] up to
   * query_starts[n + 1], and its keys likewise; causal and window count from its start. Tokens of no sequence get
   * zeros. Both arrays have sequences + 1 entries in the memory of the tensors' device. Entries that fall or lie out of
   * range are refused on the CPU. On a GPU, where a check would wait, they give NaN. */
  int64_t sequences;
  const int32_t* query_starts;
  const int32_t* key_starts;
  /* Block-sparse attention, if these two are not 0; there is then no mask and no packing. The scores are cut into
   * blocks of this size, of which the last row and column may be short, and blocks that are in neither list are hidden.
   * A block counts once however often it is listed. Counts, columns and tiles that lie out of range are refused on the
   * CPU, and list nothing on a GPU. */
  int64_t block_queries, block_keys;
  anyattn_block_lists full_blocks, partial_blocks;
  /* Optional; without them, partial blocks hide nothing. Entry e of list n of partial_blocks has the bit tile
   * f + e, where f is first_tiles[n * count_stride]. A negative f stands for a tile in every column, which lists can
   * share: that of column c is -1 - f + c. `tiles` is contiguous (tile_count, block_queries, ceil(block_keys / 32)),
   * and a block's query i sees its key j if bit j % 32 of word j / 32 in row i is set. */
  const int32_t* first_tiles;
  const uint32_t* tiles;
  int64_t tile_count;
} anyattn_problem;

/* Runs CPU work on the caller's threads. `run` must call `task(argument)` exactly `count` times, concurrently as far
 * as it can, and return once all have returned. `count` is at most `threads`. Tasks never wait for each other. */
typedef struct anyattn_executor {
  void (*run)(void* self, int32_t count, void (*task)(void* argument), void* argument); /* null: a built-in pool */
  void* self;
  int32_t threads; /* 0: one for each core that this process may use */
} anyattn_executor;

typedef struct anyattn_plan {
  size_t size;
  int32_t backend;   /* anyattn_backend, never AUTO */
  int32_t precision; /* anyattn_precision */
} anyattn_plan;

/* Where a call runs. */
typedef struct anyattn_context {
  size_t size;
  void* workspace; /* scratch memory on the tensors' device, with any alignment and contents */
  size_t workspace_bytes;
  void* stream;              /* CUDA: a CUstream */
  anyattn_executor executor; /* CPU */
  /* Optional. A run that finds `workspace` too small calls it, once at most, for the whole workspace, which must last
   * until the run's work is done. A null result gives ANYATTN_RUNTIME_ERROR. */
  void* (*allocate)(void* allocator, size_t bytes);
  void* allocator;
  anyattn_plan* plan; /* optional; receives the call's plan, even if that is ANYATTN_BACKEND_SLICED */
} anyattn_context;

typedef struct anyattn_forward_tensors {
  size_t size;
  anyattn_tensor output; /* (B, H, L, Dv) */
  float* lse;            /* optional; contiguous (B, H, L): log(sum(exp(scores))), -inf where no key is visible */
  /* The residuals are optional, and serve only a backward. One that lacks them first runs the forward again.
   * This one is shaped like `lse`, and holds what rounding to float32 took from it. */
  float* lse_residual;
  /* For 16-bit dtypes: one more byte of each element of the output, in the back end's own layout. It has
   * B * H * L * round_up(Dv, 8) bytes, and is aligned to 8. */
  void* output_residual;
} anyattn_forward_tensors;

typedef struct anyattn_backward_tensors {
  size_t size;
  anyattn_tensor output; /* these three as the forward wrote them */
  const float* lse;
  const float* lse_residual; /* optional */
  anyattn_tensor grad_output;
  const float* grad_lse;     /* optional; contiguous (B, H, L) */
  anyattn_tensor grad_query; /* these three are overwritten */
  anyattn_tensor grad_key;
  anyattn_tensor grad_value;
  /* With ANYATTN_MASK_GRADIENT; overwritten. Contiguous float32 (B, H, L, S), summed over each axis that is 1. */
  anyattn_tensor grad_mask;
  const void* output_residual; /* optional; as the forward wrote it */
} anyattn_backward_tensors;

/* A forward-mode derivative. It follows a forward in ANYATTN_PRECISION_EXACT. */
typedef struct anyattn_jvp_tensors {
  size_t size;
  anyattn_tensor output; /* these three as the forward wrote them */
  const float* lse;
  const void* output_residual;  /* for 16-bit dtypes */
  anyattn_tensor tangent_query; /* each with its input's shape and dtype; one or two may be absent, which means zero */
  anyattn_tensor tangent_key;
  anyattn_tensor tangent_value;
  anyattn_tensor tangent_output; /* overwritten */
  float* tangent_lse;            /* optional; overwritten; contiguous (B, H, L) */
} anyattn_jvp_tensors;

ANYATTN_API const char* anyattn_version(void);

/* The message of this thread's last failed call. Like all text that the library returns, it stays valid until the
 * thread's next call. */
ANYATTN_API const char* anyattn_last_error(void);

/* Validates the problem and chooses its back end. Reads no tensor's data. */
ANYATTN_API anyattn_status anyattn_make_plan(const anyattn_problem* problem, anyattn_plan* plan);

/* Like anyattn_make_plan, and gives the reasons, one a line. For a CUDA problem, a nonzero `architecture` (90 for
 * sm_90) plans for a typical card of that kind, which needs no driver. */
ANYATTN_API anyattn_status anyattn_explain(const anyattn_problem* problem, int32_t architecture, anyattn_plan* plan,
                                           const char** reasons);

/* Compiles a CUDA problem's kernels (the backward's too with ANYATTN_NEEDS_BACKWARD) into the cache, and gives the
 * compiler's report on each. With a nonzero `architecture` it needs NVRTC but no driver. */
ANYATTN_API anyattn_status anyattn_compile(const anyattn_problem* problem, int32_t architecture, const char** report);

/* The workspace that the matching call needs. It depends on the tensors' layouts, on which optional ones are given and
 * on the executor's threads, and on the CPU also on where packed sequences start. */
ANYATTN_API anyattn_status anyattn_forward_workspace(const anyattn_problem* problem,
                                                     const anyattn_forward_tensors* tensors,
                                                     const anyattn_context* context, size_t* bytes);
ANYATTN_API anyattn_status anyattn_backward_workspace(const anyattn_problem* problem,
                                                      const anyattn_backward_tensors* tensors,
                                                      const anyattn_context* context, size_t* bytes);

ANYATTN_API anyattn_status anyattn_forward(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                                           const anyattn_context* context);
ANYATTN_API anyattn_status anyattn_backward(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                            const anyattn_context* context);

/* The tangents of the output and the lse, from those of query, key and value. It needs CUDA tensors with head sizes up
 * to 256, and no packed sequences or blocks. Other problems give ANYATTN_UNSUPPORTED, and with ANYATTN_BACKEND_AUTO the
 * plan ANYATTN_BACKEND_SLICED. The last function is as anyattn_compile, and reads only the inputs' tangents. */
ANYATTN_API anyattn_status anyattn_jvp_workspace(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                                                 const anyattn_context* context, size_t* bytes);
ANYATTN_API anyattn_status anyattn_jvp(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                                       const anyattn_context* context);
ANYATTN_API anyattn_status anyattn_jvp_compile(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                                               int32_t architecture, const char** report);

/* A mask program says whether a query sees a key, as FlexAttention's mask_mod does. Each step converts its operands a,
 * b and c to its `type`, and gives a number of that type; a comparison gives a bool. Integers wrap around. */
typedef enum anyattn_mask_operation {
  ANYATTN_MASK_SAMPLE = 0, /* these four give the score's place, which is never beyond the lengths */
  ANYATTN_MASK_HEAD = 1,
  ANYATTN_MASK_QUERY = 2,
  ANYATTN_MASK_KEY = 3,
  ANYATTN_MASK_CONSTANT = 4, /* `integer`, or `real` in a floating-point type */
  /* a as an index along an axis of size `integer`; a negative one counts from the end */
  ANYATTN_MASK_INDEX = 5,
  ANYATTN_MASK_LOAD = 6, /* one of the `integer` elements at `data`, by the index a, read as above and in 64 bits */
  ANYATTN_MASK_CONVERT = 7,
  ANYATTN_MASK_FLOOR = 8, /* these four in floating point only */
  ANYATTN_MASK_SQRT = 9,
  ANYATTN_MASK_EXP = 10,
  ANYATTN_MASK_LOG2 = 11,
  ANYATTN_MASK_ADD = 12,
  ANYATTN_MASK_SUBTRACT = 13,
  ANYATTN_MASK_MULTIPLY = 14,
  ANYATTN_MASK_DIVIDE = 15,  /* integers round towards zero */
  ANYATTN_MASK_MINIMUM = 16, /* these two pass on a NaN */
  ANYATTN_MASK_MAXIMUM = 17,
  ANYATTN_MASK_LESS = 18,
  ANYATTN_MASK_LESS_EQUAL = 19,
  ANYATTN_MASK_EQUAL = 20,
  ANYATTN_MASK_FLOOR_DIVIDE = 21, /* these six in integers and bools only */
  ANYATTN_MASK_AND = 22,
  ANYATTN_MASK_OR = 23,
  ANYATTN_MASK_XOR = 24,
  ANYATTN_MASK_SHIFT_LEFT = 25, /* a count out of range shifts all bits out */
  ANYATTN_MASK_SHIFT_RIGHT = 26,
  ANYATTN_MASK_SELECT = 27 /* a if c, read as a bool, is true; else b */
} anyattn_mask_operation;

typedef enum anyattn_mask_type {
  ANYATTN_MASK_BOOL = 0,
  ANYATTN_MASK_UINT8 = 1,
  ANYATTN_MASK_INT8 = 2,
  ANYATTN_MASK_INT16 = 3,
  ANYATTN_MASK_INT32 = 4,
  ANYATTN_MASK_INT64 = 5,
  ANYATTN_MASK_FLOAT16 = 6, /* these two are loaded as they are, and computed in float32 */
  ANYATTN_MASK_BFLOAT16 = 7,
  ANYATTN_MASK_FLOAT32 = 8,
  ANYATTN_MASK_FLOAT64 = 9
} anyattn_mask_type;

typedef struct anyattn_mask_step {
  int32_t operation;   /* anyattn_mask_operation */
  int32_t type;        /* anyattn_mask_type */
  int32_t operands[3]; /* the places of earlier steps, as far as the operation has operands */
  int64_t integer;
  double real;
  const void* data;
} anyattn_mask_step;

/* All arrays but `steps` are in the device's memory. */
typedef struct anyattn_mask_program {
  size_t size;
  const anyattn_mask_step* steps; /* the query sees the key if the last gives anything but 0 */
  int32_t step_count;
  int32_t device_type; /* anyattn_device_type */
  int32_t device_index;
  int64_t queries, keys; /* L and S */
  /* These as in anyattn_problem. A list's tiles are made for its own sample and head, so lists may share a tile only if
   * the program does not tell them apart. */
  int64_t block_queries, block_keys;
  anyattn_block_lists partial_blocks;
  const int32_t* first_tiles;
  uint32_t* tiles;
  int64_t tile_count;
} anyattn_mask_program;

/* Writes the bit tiles of the listed blocks, and no others. It needs no workspace. An index out of range and an integer
 * division by 0 are refused on the CPU. On a GPU, where a check would wait, the first is clamped and the second gives
 * 0. There a kernel is compiled for each sequence of operations, types and operands, while numbers and addresses may
 * change freely, and more than 384 steps or 64 loads give ANYATTN_UNSUPPORTED. The second function is as
 * anyattn_compile, and reads only the steps and `block_keys`. */
ANYATTN_API anyattn_status anyattn_make_tiles(const anyattn_mask_program* program, const anyattn_context* context);
ANYATTN_API anyattn_status anyattn_make_tiles_compile(const anyattn_mask_program* program, int32_t architecture,
                                                      const char** report);

/* The row-wise operators, which work on each token alone. They run on CUDA devices, compute in float32, and give the
 * same bits in every run. */
typedef enum anyattn_operation {
  /* output = rotate(norm(x) * (weight + weight_offset)). The weight is (1, H or 1, 1, D). cos and sin broadcast to
   * (B, H, L, R / 2), and the first R channels rotate. With D in place of R / 2, each channel has a value of its own.
   */
  ANYATTN_NORM_ROPE = 1,
  /* sum = x + gate * y, and output = (norm(sum) * weight + bias) * (1 + scale) + shift. H is 1. Without y, the norm is
   * of x. Either result may be left out. The five other operands are (B or 1, 1, L or 1, D). */
  ANYATTN_MODULATE = 2,
  ANYATTN_ACTIVATE = 3, /* output = activation(x) * y. H is 1. */
  /* output = activation(norm(x + y) * weight + bias), with a layer norm over L and D together. So H counts the groups,
   * L a group's channels, and D the positions. y is (B, H, L, 1), and the weight and the bias are (1, H, L, 1). */
  ANYATTN_GROUP_NORM = 4
} anyattn_operation;

typedef enum anyattn_norm {
  ANYATTN_NO_NORM = 0,
  ANYATTN_LAYER_NORM = 1,    /* ANYATTN_MODULATE only */
  ANYATTN_RMS_NORM = 2,      /* over the channels of each head */
  ANYATTN_TOKEN_RMS_NORM = 3 /* over all heads of a token; ANYATTN_NORM_ROPE only */
} anyattn_norm;

typedef enum anyattn_activation {
  ANYATTN_IDENTITY = 0,
  ANYATTN_GELU = 1,
  ANYATTN_GELU_TANH = 2,
  ANYATTN_SILU = 3
} anyattn_activation;

/* A forward ignores the gradient. A backward reads those of the results, and overwrites those of the inputs that are
 * present. Each has its value's dtype and shape. */
typedef struct anyattn_operand {
  anyattn_tensor value, gradient;
} anyattn_operand;

/* x is (B, H, L, D), and so are the results and, but in a group norm, y. Inputs other than x are optional, and dtypes
 * may differ. A backward takes the forward's struct, with gradients added. It needs no value of the output or of shift,
 * that of y only for the gate's gradient, and those of x and sum only with the output's. */
typedef struct anyattn_rowwise {
  size_t size;
  int32_t operation;  /* anyattn_operation */
  int32_t backward;   /* nonzero for the backward */
  int32_t norm;       /* anyattn_norm */
  int32_t activation; /* anyattn_activation */
  int32_t halves;     /* if nonzero, channel i turns with i + R / 2; else 2i with 2i + 1 */
  double eps, weight_offset;
  anyattn_operand x, y, gate, weight, bias, scale, shift, cos, sin;
  anyattn_operand sum, output; /* the results */
} anyattn_rowwise;

/* A group norm needs a workspace, and so does a backward that sums a gradient over tokens. */
ANYATTN_API anyattn_status anyattn_rowwise_workspace(const anyattn_rowwise* call, size_t* bytes);
ANYATTN_API anyattn_status anyattn_rowwise_run(const anyattn_rowwise* call, const anyattn_context* context);

/* As anyattn_compile, for this one pass. */
ANYATTN_API anyattn_status anyattn_rowwise_compile(const anyattn_rowwise* call, int32_t architecture,
                                                   const char** report);

/* Names the NVRTC library to load when a kernel is first needed. The variable ANYATTN_NVRTC overrides it; with
 * neither, the system's library path is searched. */
ANYATTN_API anyattn_status anyattn_set_nvrtc_path(const char* path);

/* Describes the CUDA driver, each card, NVRTC and the kernel cache, as lines of "name: value". A part that cannot be
 * used has a value that starts with "error: " and says how to mend it. */
ANYATTN_API anyattn_status anyattn_cuda_status(const char** text);

/* Where `anyattn tune` stores a card's results, and how many calls this process has read from there. The path is empty
 * if there is no such card or no cache folder. */
ANYATTN_API anyattn_status anyattn_cuda_tuning_file(int32_t device_index, const char** path, int64_t* calls);

/* The instruction sets that the CPU back end can use on this machine, best first, separated by spaces. */
ANYATTN_API const char* anyattn_cpu_targets(void);

#ifdef __cplusplus
}
#endif

#endif /* ANYATTN_ANYATTN_H_ */
