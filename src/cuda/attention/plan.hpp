// The plan of a CUDA call: a pure function of the problem, the card and a back end's choice of tiles.
#pragma once

#include "attention/problem.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

enum class Pass { forward, backward };

inline bool uses_int8(const Problem& problem) { return problem.precision != Precision::exact; }
inline bool uses_float8(const Problem& problem, Pass pass) {
  return problem.precision == Precision::int8_fp8 && pass == Pass::forward;
}
/// Whether the backward centres the keys by summing the rows of dS; see finish_backward.cuh.
inline bool sums_rows(const Problem& problem) { return problem.centre_keys && !uses_int8(problem); }

/// Adds the dtype and the two head sizes to a Config.
Kernel& define_heads(Kernel& kernel, const Problem& problem);

/// What a back end decides about its main kernel.
struct Tiling {
  Kernel kernel;  // with the back end's own part of its Config
  int tile_queries, tile_keys;
  int threads, shared_bytes;
  int blocks_per_multiprocessor = 1;
  int shares = 1;           // blocks for each job of a persistent forward's last wave
  bool persistent = false;  // a block takes one job after another
  int slices = 1;           // blocks for each job
  int team = 1;             // of those, how many share their scores; see mma/team.cuh
  int team_bytes = 0;       // of global memory, for a team
  int ordered_parts = 1;    // see ordering.cuh
  int tma_swizzle = 0;      // bytes in a row of a TMA box; 0 if the kernel takes no tensor maps
};

inline int resident_blocks(const Tiling& tiling, const Card& card) {
  return card.multiprocessors * tiling.blocks_per_multiprocessor;
}

/// In both plans, `tiling.kernel` has its whole Config. That holds sizes of heads and tiles and which options are on,
/// but never a length or a batch size.
struct ForwardPlan {
  Tiling tiling;
  Geometry geometry;
  int64_t query_tiles;
  kernels::Tickets tickets;
};

struct BackwardPlan {
  Tiling tiling;
  Kernel prepare, finish;
  Geometry geometry;
  kernels::BackwardSchedule schedule;
  bool one_key_tile;  // then the queries' gradient needs no float32 sums
  int query_copies;   // of those sums
  bool ordered;       // whether jobs take turns at adding to them; see ordering.cuh
  int64_t teams = 0, team_places = 0;
};

/// `aligned`: whether the tensors to write have rows aligned to 8 bytes.
ForwardPlan plan_forward(const Problem& problem, const Card& card, Tiling tiling, bool aligned);
BackwardPlan plan_backward(const Problem& problem, const Card& card, Tiling tiling, bool aligned);

}  // namespace anyattn::cuda
