#include "cpu/attention/kernels/multiply_bytes.hpp"
#include "cpu/runtime/simd/avx2.hpp"
#include "cpu/runtime/simd/vnni.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
using Integers = int32_t __attribute__((vector_size(32)));
}  // namespace

constinit const ByteKernels kAvx2ByteKernels =
    make_byte_kernels<VnniQuads<Avx2<Target>, Integers>, kAvx2Kernels>("AVX-VNNI");

}  // namespace anyattn::cpu
