// Empty on other processors, where the linter still reads it.
#if defined(__aarch64__) || defined(_M_ARM64)

#include "cpu/runtime/simd/neon_dot.hpp"
#include "cpu/attention/kernels/multiply_bytes.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const ByteKernels kNeonByteKernels = make_byte_kernels<NeonQuads<Target>, kNeonKernels>("Arm DotProd");

}  // namespace anyattn::cpu

#endif
