// Empty on other processors, where the linter still reads it.
#if defined(__aarch64__) || defined(_M_ARM64)

#include "cpu/runtime/simd/neon_bf16.hpp"
#include "cpu/attention/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kNeonBf16Kernels = make_kernels<NeonPairs<Target>, 64, 128>("bf16 products with float32 sums");

}  // namespace anyattn::cpu

#endif
