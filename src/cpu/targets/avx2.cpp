#include "cpu/simd/avx2.hpp"
#include "cpu/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kAvx2Kernels = make_kernels<Floats<Avx2<Target>>, 96, 128>("float32 products");

}  // namespace anyattn::cpu
