#include "cpu/attention/kernels/multiply_bytes.hpp"
#include "cpu/runtime/simd/avx512.hpp"
#include "cpu/runtime/simd/vnni.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
using Integers = int32_t __attribute__((vector_size(64)));
}  // namespace

constinit const ByteKernels kAvx512ByteKernels =
    make_byte_kernels<VnniQuads<Avx512<Target>, Integers>, kAvx512Kernels>("AVX-512 VNNI");

}  // namespace anyattn::cpu
