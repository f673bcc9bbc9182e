// Runs a mask program on the listed blocks, into bit tiles. Each row of ANYATTN_TABLE is a step, and becomes a
// variable: in one array, those of a long program would not stay in registers.
//
// A warp takes a patch of 32 queries by `Config::words` runs of 32 keys. Lane i first runs the steps that depend only
// on query i or only on each run's key i. For each query in turn, the warp then fetches that lane's results, runs the
// other steps, and votes.
#pragma once

#include "attention/mask_steps.hpp"
#include "attention/visibility/params.hpp"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels::tiles {

using namespace anyattn::program;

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

struct Patch {
  const MakeTilesParams& params;
  int places[Config::words][4];  // this lane's sample, head, query and key in each run
  int turn = 0;                  // the lane whose query is being run
  bool visible[Config::words] = {};
};

/// The numbers that a lane holds of one step. `Array` is the place of a load's address.
template <int Place, Operation Which, Type Kind, int Array, int Varies, bool IsShared>
class Values {
  using T = Number<Kind>;
  using Result = Number<Step{Which, Kind}.result()>;
  static constexpr int kRuns = (Varies & kByKey) != 0 ? Config::words : 1;

 public:
  /// `ForScore` says whether it is the turn of the steps that depend on both positions, or of all others.
  template <bool ForScore, class... Operands>
  DEVICE void update(Patch& patch, const Operands&... operands) {
#pragma unroll
    for (int run = 0; run < ((Varies == kByScore) == ForScore ? kRuns : 0); ++run)
      own_[run] = compute(patch.params, patch.places[run], operands.template read<ForScore>(run)...);
    if constexpr (ForScore && IsShared) fetched_ = Result(__shfl_sync(kAllLanes, +own_[0], patch.turn));
#pragma unroll
    for (int run = 0; run < Config::words; ++run) patch.visible[run] = bool(read<ForScore>(run));  // the last counts
  }

  template <bool ForScore>
  DEVICE Result read(int run) const {
    return ForScore && IsShared ? fetched_ : own_[run % kRuns];
  }

 private:
  template <class A, class B>
  DEVICE static Result compute(const MakeTilesParams& params, const int (&place)[4], A first, B second, bool third) {
    const i64 number = params.numbers[Place];
    if constexpr (Which < Operation::constant) {
      return T(place[int(Which)]);
    } else if constexpr (Which == Operation::constant) {
      return kIsReal<T> ? T(__longlong_as_double(number)) : T(number);
    } else if constexpr (Which == Operation::index) {
      return T(clamped_index(converted<i64>(first), number));
    } else if constexpr (Which == Operation::load) {
      return element<Kind>(params.arrays[Array], clamped_index(converted<i64>(first), number));
    } else {
      const T a = converted<T>(first), b = converted<T>(second);
      if constexpr (Which == Operation::convert) return a;
      if constexpr (Which == Operation::floor) return floor(a);
      if constexpr (Which == Operation::sqrt) return sqrt(a);
      if constexpr (Which == Operation::exp) return exp(a);
      if constexpr (Which == Operation::log2) return log2(a);
      if constexpr (Which == Operation::select) return third ? a : b;
      // Torch rounds a product before it adds to it.
      if constexpr (Which == Operation::multiply && kIsReal<T>)
        return sizeof(T) == 4 ? __fmul_rn(a, b) : __dmul_rn(a, b);
      return combined<Which>(a, b);
    }
  }

  Result own_[kRuns] = {}, fetched_ = {};
};

/// The bits of this lane's query.
DEVICE void run_patch(Patch& patch, u32 (&bits)[Config::words]) {
#define ANYATTN_START(place, operation, type, a, b, c, array, varies, is_shared)                \
  Values<place, Operation(operation), Type(type), array, varies, (is_shared) != 0> step##place; \
  step##place.update<false>(patch, step##a, step##b, step##c);
#define ANYATTN_TAKE_TURN(place, operation, type, a, b, c, ...) \
  step##place.update<true>(patch, step##a, step##b, step##c);
  ANYATTN_TABLE(ANYATTN_START)
#pragma unroll 1
  for (patch.turn = 0; patch.turn < 32; ++patch.turn) {
    ANYATTN_TABLE(ANYATTN_TAKE_TURN)
#pragma unroll
    for (int run = 0; run < Config::words; ++run) {
      const u32 votes = __ballot_sync(kAllLanes, patch.visible[run]);
      if (patch.turn == lane()) bits[run] = votes;
    }
  }
}

/// The warps of a list's blocks share out the patches of its entries.
extern "C" __global__ void __launch_bounds__(32 * kMakeTilesWarps)
    anyattn_make_tiles(const __grid_constant__ MakeTilesParams params) {
  ptx::follow_previous_kernel();
  const BlockListView& lists = params.lists;
  const int list = int(blockIdx.x / params.blocks_per_list), row = list % params.rows, matrix = list / params.rows;
  const i64 first = params.first_tiles[i64(list) * lists.count_stride];
  const i64 words = (params.block_keys + 31LL) / 32, across = words / Config::words;
  const i64 patches = (params.block_queries + 31LL) / 32 * across;
  const i64 end = min(lists.counts[i64(list) * lists.count_stride], lists.width) * patches;
  const int warp = uniform(int(blockIdx.x % params.blocks_per_list * kMakeTilesWarps + threadIdx.x / 32));
  for (i64 item = warp; item < end; item += params.blocks_per_list * kMakeTilesWarps) {
    const i64 entry = item / patches, column = lists.indices[i64(list) * lists.index_stride + entry];
    const i64 tile = first >= 0 ? first + entry : ~first + column;
    if (column < 0 || column >= params.columns || tile >= params.tile_count) continue;
    const i64 line = item % patches / across * 32 + lane(), word = item % patches % across * Config::words;
    const int query = int(min(i64(row) * params.block_queries + line, params.queries - 1LL));
    Patch patch{params};
#pragma unroll
    for (int j = 0; j < Config::words; ++j) {
      patch.places[j][0] = matrix / params.heads;
      patch.places[j][1] = matrix % params.heads;
      patch.places[j][2] = query;
      patch.places[j][3] = int(min(column * params.block_keys + 32 * (word + j) + lane(), params.keys - 1LL));
    }
    u32 bits[Config::words] = {};
    run_patch(patch, bits);
#pragma unroll
    for (int j = 0; j < Config::words; ++j) {
      if (line < params.block_queries) params.tiles[(tile * params.block_queries + line) * words + word + j] = bits[j];
    }
  }
}

}  // namespace anyattn::kernels::tiles
