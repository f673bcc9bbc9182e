#include "cpu/runtime/simd/avx512_bf16.hpp"
#include "cpu/attention/kernels/table.hpp"

namespace anyattn::cpu {
namespace {
struct Target;  // makes every instantiation private to this file
}  // namespace

constinit const Kernels kAvx512Bf16Kernels =
    make_kernels<Bf16Pairs<Target>, 64, 128>("bf16 products with float32 sums");

}  // namespace anyattn::cpu
