// Only bf16 takes the tiles. Splitting float32 or fp16 into bf16 parts costs as much as the tiles gain.
#include "cpu/attention/kernels/multiply_amx.hpp"
#include "cpu/attention/kernels/table.hpp"
#include "cpu/runtime/simd/avx512_bf16.hpp"

namespace anyattn::cpu {
namespace {

struct Target;  // makes every instantiation private to this file
using Tiles = Amx<Target>;

struct TilePairs : Bf16Pairs<Target> {
  static constexpr int kDepthStep = Tiles::kSide;
};

constexpr Kernels make_amx_kernels() {
  Kernels kernels = make_kernels<TilePairs, 64, 128>("bf16 tile products with float32 sums");
  kernels.enter = Tiles::configure;
  kernels.leave = Tiles::release;
  kernels.multiply = multiply_tiles<TilePairs, Tiles>;
  return kernels;
}

}  // namespace

constinit const Kernels kAmxKernels = make_amx_kernels();

}  // namespace anyattn::cpu
