#include "cpu/runtime/simd/avx512.hpp"
#include "cpu/attention/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kAvx512Kernels = make_kernels<Floats<Avx512<Target>>, 64, 128>("float32 products");

}  // namespace anyattn::cpu
