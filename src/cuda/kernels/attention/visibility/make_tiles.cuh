// Runs a mask program on the listed blocks, into bit tiles. The compiler unrolls its steps, which are constants.
//
// A warp takes a patch of 32 queries by 32 keys. Lane i first runs the steps that depend only on query i or only on key
// i. For each query in turn, the warp then fetches that lane's results, runs the other steps, and votes.
#pragma once

#include "attention/mask_steps.hpp"
#include "attention/visibility/params.hpp"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels::tiles {

using namespace anyattn::program;

/// The compiler keeps only the member that is used.
struct Register {
  i64 integer;
  float single;
  double real;

  template <class T>
  DEVICE auto& of() {
    if constexpr (!kIsReal<T>) {
      return integer;
    } else if constexpr (sizeof(T) == 4) {
      return single;
    } else {
      return real;
    }
  }
};

template <Type Kind>
DEVICE Number<Kind> element(const void* array, i64 position) {
  if constexpr (Kind == Type::float16 || Kind == Type::bfloat16) {
    constexpr DType kStored = Kind == Type::float16 ? DType::float16 : DType::bfloat16;
    return ptx::widen<kStored>(static_cast<const u16*>(array)[position], 0);
  } else {
    return Number<Kind>(
        static_cast<const Either<Kind == Type::boolean, unsigned char, Number<Kind>>*>(array)[position]);
  }
}

template <class Config>
struct Patch {
  static constexpr int kFields = 7;  // of a Step, which `Config::table` has in their order
  static constexpr int kSteps = sizeof(Config::table) / sizeof(int) / kFields;

  template <int I, int At = I* kFields>
  static constexpr Step kStep{Operation(Config::table[At]), Type(Config::table[At + 1]), Config::table[At + 2],
                              Config::table[At + 3],        Config::table[At + 4],       Config::table[At + 5],
                              Config::table[At + 6] != 0};
  template <int I>
  using Result = Number<kStep<I>.result()>;

  const MakeTilesParams& params;
  int place[4];  // this lane's sample, head, query and key
  Register own[kSteps], fetched[kSteps];

  template <class T, int I, bool ForScore>
  DEVICE T read() {
    return converted<T>(Result<I>((ForScore && kStep<I>.is_shared ? fetched : own)[I].template of<Result<I>>()));
  }

  template <int I, bool ForScore>
  DEVICE Result<I> compute() {
    constexpr Step kOwn = kStep<I>;
    constexpr Operation kWhich = kOwn.operation;
    using T = Number<kOwn.type>;
    if constexpr (kWhich < Operation::constant) {
      return T(place[int(kWhich)]);
    } else if constexpr (kWhich == Operation::constant) {
      return kIsReal<T> ? T(__longlong_as_double(params.numbers[I])) : T(params.numbers[I]);
    } else if constexpr (kWhich == Operation::index) {
      return T(clamped_index(read<i64, kOwn.a, ForScore>(), params.numbers[I]));
    } else if constexpr (kWhich == Operation::load) {
      return element<kOwn.type>(params.arrays[kOwn.b], clamped_index(read<i64, kOwn.a, ForScore>(), params.numbers[I]));
    } else {
      const T a = read<T, kOwn.a, ForScore>(), b = read<T, kOwn.b, ForScore>();
      if constexpr (kWhich == Operation::convert) return a;
      if constexpr (kWhich == Operation::floor) return floor(a);
      if constexpr (kWhich == Operation::sqrt) return sqrt(a);
      if constexpr (kWhich == Operation::exp) return exp(a);
      if constexpr (kWhich == Operation::log2) return log2(a);
      if constexpr (kWhich == Operation::select) return read<bool, kOwn.c, ForScore>() ? a : b;
      // Torch rounds a product before it adds to it.
      if constexpr (kWhich == Operation::multiply && kIsReal<T>)
        return sizeof(T) == 4 ? __fmul_rn(a, b) : __dmul_rn(a, b);
      return combined<kWhich>(a, b);
    }
  }

  /// Runs the steps that depend on both positions for the query of lane `row`, or else all others.
  template <bool ForScore, int First = 0, int End = kSteps>
  DEVICE void run(int row) {
    if constexpr (End - First > 1) {
      run<ForScore, First, (First + End) / 2>(row);
      run<ForScore, (First + End) / 2, End>(row);
    } else if constexpr ((kStep<First>.varies == kByScore) == ForScore) {
      own[First].template of<Result<First>>() = compute<First, ForScore>();
    } else if constexpr (ForScore && kStep<First>.is_shared) {
      const auto value = +read<Result<First>, First, false>();
      fetched[First].template of<Result<First>>() = __shfl_sync(kAllLanes, value, row);
    }
  }

  /// The bits of this lane's query.
  DEVICE u32 word() {
    run<false>(0);
    u32 bits = 0;
#pragma unroll 4
    for (int row = 0; row < 32; ++row) {
      run<true>(row);
      const u32 votes = __ballot_sync(kAllLanes, read<bool, kSteps - 1, true>());
      if (row == lane()) bits = votes;
    }
    return bits;
  }
};

/// The warps of a list's blocks share out the patches of its entries.
extern "C" __global__ void __launch_bounds__(32 * kMakeTilesWarps)
    anyattn_make_tiles(const __grid_constant__ MakeTilesParams params) {
  ptx::follow_previous_kernel();
  const BlockListView& lists = params.lists;
  const int list = int(blockIdx.x / params.blocks_per_list), row = list % params.rows, matrix = list / params.rows;
  const i64 first = params.first_tiles[i64(list) * lists.count_stride];
  const i64 words = (params.block_keys + 31LL) / 32, patches = (params.block_queries + 31LL) / 32 * words;
  const i64 end = min(lists.counts[i64(list) * lists.count_stride], lists.width) * patches;
  const int warp = uniform(int(blockIdx.x % params.blocks_per_list * kMakeTilesWarps + threadIdx.x / 32));
  for (i64 item = warp; item < end; item += params.blocks_per_list * kMakeTilesWarps) {
    const i64 entry = item / patches, column = lists.indices[i64(list) * lists.index_stride + entry];
    const i64 tile = first >= 0 ? first + entry : ~first + column;
    if (column < 0 || column >= params.columns || tile >= params.tile_count) continue;
    const i64 line = item % patches / words * 32 + lane(), word = item % patches % words;
    const int own_query = int(min(i64(row) * params.block_queries + line, params.queries - 1LL));
    const int own_key = int(min(column * params.block_keys + 32 * word + lane(), params.keys - 1LL));
    Patch<Config> patch{params, {matrix / params.heads, matrix % params.heads, own_query, own_key}};
    const u32 bits = patch.word();
    if (line < params.block_queries) params.tiles[(tile * params.block_queries + line) * words + word] = bits;
  }
}

}  // namespace anyattn::kernels::tiles
