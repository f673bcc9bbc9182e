#include "cpu/attention/kernels/table.hpp"
#include "cpu/runtime/simd/portable.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kScalarKernels = make_kernels<Floats<Portable<Target>>, 64, 128>("float32 products");

}  // namespace anyattn::cpu
