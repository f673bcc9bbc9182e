// Beside only 12 products a step, the loop's own instructions show.
#if defined(__GNUC__)
#define ANYATTN_UNROLL_PRODUCT _Pragma("GCC unroll 2")
#endif

#include "cpu/runtime/simd/avx2.hpp"
#include "cpu/attention/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kAvx2Kernels = make_kernels<Floats<Avx2<Target>>, 96, 128>("float32 products");

}  // namespace anyattn::cpu
