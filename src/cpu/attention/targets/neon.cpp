// Empty on other processors, where the linter still reads it.
#if defined(__aarch64__) || defined(_M_ARM64)

#include "cpu/runtime/simd/neon.hpp"
#include "cpu/attention/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kNeonKernels = make_kernels<Floats<Neon<Target>>, 64, 128>("float32 products");

}  // namespace anyattn::cpu

#endif
