// The plan of a CUDA call: a pure function of the problem, the card and a back end's choice of tiles.
#pragma once

#include "cuda/attention/configs.hpp"
#include "cuda/kernels/attention/hopper/params.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

/// What a back end decides about its main kernel.
struct Tiling {
  Kernel kernel;  // with the back end's own part of its Config
  int tile_queries, tile_keys;
  int threads, shared_bytes;
  int blocks_per_multiprocessor = 1;
  int splits = 1;                       // blocks for each work tile of a persistent forward's last wave
  bool persistent = false;              // a block takes one work tile after another
  double tile_microseconds = 0;         // of a work tile, for every 1,024 keys; 0 if the back end has no estimates
  double microseconds = 0;              // of the whole kernel
  int head_splits = 1;                  // blocks for each work tile
  int group_blocks = 1;                 // of those, how many share their scores; see mma/cooperative_group.cuh
  int group_bytes = 0;                  // of global memory, for a group
  int order_counters = 1;               // see ordered_add.cuh
  bool can_centre_keys = false;         // for dQ's product; else centring takes the sums of dS's rows
  int tma_swizzle = 0;                  // bytes in a row of a TMA box; 0 if the kernel takes no tensor maps
  bool streams_sectors = false;         // whether the inputs that it loops over need rows on the cache's sectors
  bool stages_biases = false;           // of an additive dense mask, in shared memory
  bool quantises_queries = false;       // in 8 bits: whether a forward reads the caller's; see quantise_queries.cuh
  bool half_sums = false;               // in 8 bits: whether a forward sums P V in float16; see kLargestNarrowValue
  bool quantises_grad_weights = false;  // in 8 bits: whether a backward makes V dO^T in int8 too
};

/// A row of a back end's table of tunings.
template <class Tuning>
struct Rule {
  int64_t max_width;
  Tuning tuning;
  double microseconds = 1;  // where the back end estimates times: of a work tile, for every 1,024 keys
};

inline int resident_blocks(const Tiling& tiling, const Card& card) {
  return card.multiprocessors * tiling.blocks_per_multiprocessor;
}

/// In both plans, `tiling.kernel` has its whole Config.
struct ForwardPlan {
  Tiling tiling;
  Geometry geometry;
  int64_t query_tiles;
  kernels::TileScheduler scheduler;
  int key_splits;  // unless it is 0, all of the above is for `with_packed_heads`; see split_keys.hpp
  Kernel combine;
  kernels::CausalOrder causal_order;
  bool writes_packed_heads = false;  // then it is for those too, and needs no `combine`
};

struct BackwardPlan {
  Tiling tiling;
  Kernel prepare, finish;
  Geometry geometry;
  kernels::BackwardSchedule schedule;
  bool sums_rows;     // of dS
  bool one_key_tile;  // then the queries' gradient needs no float32 sums
  int query_copies;   // of those sums
  bool ordered;       // whether work tiles add to them in order; see ordered_add.cuh
  int64_t groups = 0, group_places = 0;
};

/// What a plan needs to know of a pass's own tensors.
struct Given {
  bool aligned;   // whether those to write have rows aligned to 8 bytes
  bool residual;  // of the output
  bool grad_lse = false;
};

ForwardPlan plan_forward(const Problem& problem, const Card& card, Tiling tiling, const Given& given,
                         int key_splits = 0);
BackwardPlan plan_backward(const Problem& problem, const Card& card, Tiling tiling, const Given& given);

}  // namespace anyattn::cuda
