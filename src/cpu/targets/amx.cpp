#include "cpu/kernels/multiply_amx.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/simd/avx512_bf16.hpp"
#include "cpu/simd/avx512_halves.hpp"

namespace anyattn::cpu {
namespace {

struct Target;  // makes every instantiation private to this file
using Tiles = Amx<Target>;

template <class Words>
struct InTiles : Words {
  static constexpr int kDepthStep = Tiles::kSide;
};

template <class Format>
constexpr Kernels make_amx_kernels(const char* arithmetic) {
  Kernels kernels =
      make_kernels<Format, 64, 128, multiply_tiles<Format, Tiles>, column_dots_in_tiles<Format, Tiles>>(arithmetic);
  kernels.enter = Tiles::configure;
  kernels.leave = Tiles::release;
  return kernels;
}

}  // namespace

constinit const Kernels kAmxKernels =
    make_amx_kernels<InTiles<Bf16Pairs<Target>>>("bf16 tile products with float32 sums");
constinit const Kernels kAmxHalvesKernels =
    make_amx_kernels<InTiles<Bf16Halves<Target>>>("tile products of two bf16 values a number, with float32 sums");

}  // namespace anyattn::cpu
