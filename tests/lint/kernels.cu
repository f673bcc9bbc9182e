// Lets clang-tidy read the kernels, which only NVRTC compiles: declares NVRTC's built-ins, and gives each kernel a
// Config. NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __forceinline__ inline
#define __grid_constant__
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#pragma clang force_cuda_host_device begin

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
extern __device__ const uint4 threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T min(T, T);
template <class T>
T max(T, T);
template <class T>
T atomicAdd(T*, T);
template <class T>
T __shfl_sync(unsigned, T, int, int = 32);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
template <class T>
T __ldg(const T*);
template <class T>
T __ldcs(const T*);
int __any_sync(unsigned, bool);
unsigned __ballot_sync(unsigned, bool);
int __syncthreads_or(int), __syncthreads_count(int), __float_as_int(float);
unsigned __byte_perm(unsigned, unsigned, unsigned), __vminu2(unsigned, unsigned);
int __float2int_rn(float);
int __popc(unsigned), __clz(int), atomicMax(int*, int);
void __syncwarp(), __threadfence();
unsigned long __cvta_generic_to_shared(const void*);
void* __cvta_shared_to_generic(unsigned long);
float __int_as_float(int), __uint_as_float(unsigned);
unsigned __float_as_uint(float);
float erff(float), rsqrtf(float), fabsf(float), sqrtf(float), tanhf(float), logf(float), __logf(float);
float fmaxf(float, float), fminf(float, float), __fadd_rn(float, float), __fmul_rn(float, float),
    __fdividef(float, float);
float fmaf(float, float, float), __fmaf_rn(float, float, float);
bool isnan(float);
double floor(double), sqrt(double), exp(double), log2(double), __dmul_rn(double, double),
    __longlong_as_double(long long);
// NOLINTEND(bugprone-reserved-identifier)

#define ANYATTN_ARCHITECTURE 90
#include "attention/decoding_params.hpp"
#include "attention/hopper/params.hpp"
#include "attention/jvp_params.hpp"
#include "attention/mma/jvp_params.hpp"
#include "attention/mma/params.hpp"
#include "ptx/base.cuh"
#include "rowwise/params.hpp"

namespace anyattn::kernels {

#define FIELD(type, name, example) static constexpr type name = example;
struct Config {
  ANYATTN_HEAD_FIELDS(FIELD)
  ANYATTN_MASK_FIELDS(FIELD)
  ANYATTN_SCORE_FIELDS(FIELD)
  ANYATTN_PRECISION_FIELDS(FIELD)
  ANYATTN_VALUE_RANGE_FIELDS(FIELD)
  ANYATTN_TILE_FIELDS(FIELD)
  ANYATTN_BACKWARD_FIELDS(FIELD)
  ANYATTN_CENTRING_FIELDS(FIELD)
  ANYATTN_RESIDUAL_FIELDS(FIELD)
  ANYATTN_FORWARD_FIELDS(FIELD)
  static constexpr bool grad_weights = true;
};
struct HopperForwardConfig : Config {
  ANYATTN_HOPPER_FORWARD_FIELDS(FIELD)
};
struct HopperInt8Config : HopperForwardConfig {
  static constexpr bool int8 = true, float8 = true, residual = false, dropout = false, softcap = false;
};
struct HopperBackwardConfig : Config {
  ANYATTN_HOPPER_BACKWARD_FIELDS(FIELD)
};
struct MmaConfig : Config {
  ANYATTN_MMA_TUNING_FIELDS(FIELD)
  ANYATTN_MMA_LAYOUT_FIELDS(FIELD)
};
struct MmaForwardConfig : MmaConfig {
  static constexpr int shared_bytes = 46080;
};
struct MmaInt8Config : MmaConfig {
  static constexpr bool int8 = true, half_sums = true;
  static constexpr int tile_keys = 64, shared_bytes = 24832;
};
struct MmaWideConfig : MmaConfig {
  static constexpr DType element = DType::float32;
  static constexpr bool residual = false;
};
struct MmaBackwardConfig : MmaConfig {
  static constexpr int shared_bytes = 74784;
};
struct DecodingConfig : Config {
  ANYATTN_DECODING_FIELDS(FIELD)
};
struct JvpConfig : Config {
  ANYATTN_JVP_FIELDS(FIELD)
  static constexpr DType element = DType::float16;
  static constexpr int tile_keys = 64;
};
struct HopperJvpConfig : JvpConfig {
  ANYATTN_HOPPER_JVP_FIELDS(FIELD)
};
struct MmaJvpConfig : JvpConfig {
  ANYATTN_MMA_JVP_FIELDS(FIELD)
};
struct TilesConfig {
  ANYATTN_MAKE_TILES_FIELDS(FIELD)
};
struct RowConfig {
  ANYATTN_ROW_LAYOUT_FIELDS(FIELD)
  ANYATTN_ROW_FIELDS(FIELD)
  ANYATTN_Y_FIELDS(FIELD)
  ANYATTN_WEIGHT_FIELDS(FIELD)
  ANYATTN_BIAS_FIELDS(FIELD)
  ANYATTN_MODULATION_FIELDS(FIELD)
  ANYATTN_ROPE_FIELDS(FIELD)
  ANYATTN_ACTIVATION_FIELDS(FIELD)
  static constexpr int phase = kResults;
};

}  // namespace anyattn::kernels

#include "attention/combine_splits.cuh"
#include "attention/finish_backward.cuh"
#include "attention/prepare_backward.cuh"
#include "attention/quantise/find_centres.cuh"
#include "attention/quantise/quantise_inputs.cuh"
#include "attention/quantise/requantise_values.cuh"
#include "attention/visibility/copy_finite.cuh"
#include "attention/visibility/find_row_tops.cuh"
#include "attention/visibility/find_spans.cuh"
#include "attention/visibility/map_blocks.cuh"
#include "attention/visibility/map_mask.cuh"
#include "attention/visibility/measure_norms.cuh"
#include "attention/visibility/scan_tiles.cuh"
#include "attention/visibility/tabulate_blocks.cuh"
#include "common/repack.cuh"

#define Config HopperForwardConfig
#include "attention/hopper/forward.cuh"
#undef Config
#define Config HopperInt8Config
#include "attention/hopper/int8_forward.cuh"
#undef Config
#define Config HopperBackwardConfig
#include "attention/hopper/backward.cuh"
#undef Config
#define Config MmaForwardConfig
#include "attention/mma/forward.cuh"
#undef Config
#define Config MmaInt8Config
#include "attention/mma/int8_forward.cuh"
#undef Config
#define Config MmaWideConfig
#include "attention/mma/wide_forward.cuh"
#undef Config
#define Config MmaBackwardConfig
#include "attention/mma/backward.cuh"
#undef Config
#define Config DecodingConfig
#include "attention/decoding.cuh"
#undef Config
#define Config HopperJvpConfig
#include "attention/hopper/jvp.cuh"
#undef Config
#define Config MmaJvpConfig
#include "attention/mma/jvp.cuh"
#undef Config
// query < key
#define ANYATTN_TABLE(X) X(0, 2, 5, 0, 0, 0, 0, 1, 1) X(1, 3, 5, 0, 0, 0, 0, 2, 0) X(2, 18, 5, 0, 1, 1, 0, 3, 0)
#define Config TilesConfig
#include "attention/visibility/make_tiles.cuh"
#undef Config
#define Config RowConfig
#include "rowwise/activate.cuh"
#include "rowwise/add_partials.cuh"
#include "rowwise/group_norm.cuh"
#include "rowwise/modulate_backward.cuh"
#include "rowwise/modulate_forward.cuh"
#include "rowwise/norm_rope.cuh"

#pragma clang force_cuda_host_device end
