// Divides the work among threads. No two items that run together write to the same place, and sums are added in a fixed
// order, so the result depends on the number of threads but not on their timing.
#pragma once

#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

/// An item is one chunk of query tiles against every kv_splits-th key tile.
struct ForwardSchedule {
  int slots;          // see `sweep`
  int64_t chunks;     // in each KV group
  int64_t kv_splits;  // split-KV; above 1 only where queries are too few to fill the threads
};

ForwardSchedule schedule_forward(const CpuTiling& tiling);

/// Cuts each of some KV groups into query_parts x key_parts blocks. A part is every n-th tile, which balances a causal
/// band. Every block adds to the gradients of both its queries and its keys, so the longer side gets one part for each
/// item, and the items share the shorter side in two ways: they take its `rounds` parts in turn, and where they
/// outnumber those parts they add to separate copies of its gradients.
struct BackwardSplit {
  int64_t first_kv_group = 0, kv_groups = 0;
  int64_t items = 1;  // for each KV group, in each round
  int64_t rounds = 1;
  bool by_queries = true;  // whether the queries are the longer side

  struct Part {
    int64_t index, copy;
  };
  struct Side {
    int64_t parts;
    int64_t copies;  // 0: one item computes a part's whole gradient, and stores it too
  };

  Side queries() const { return side(by_queries); }
  Side keys() const { return side(!by_queries); }
  Part query_part(int64_t item, int64_t round) const { return part(by_queries, item, round); }
  Part key_part(int64_t item, int64_t round) const { return part(!by_queries, item, round); }

 private:
  Side side(bool longer) const {
    if (longer) return {items, rounds > 1 ? 1 : 0};
    return {rounds, items > 1 ? ceil_div(items, rounds) : 0};
  }
  Part part(bool longer, int64_t item, int64_t round) const {
    return longer ? Part{item, 0} : Part{(item + round) % rounds, item / rounds};
  }
};

/// KV groups that a thread takes whole, then those left over, which are split so that no thread idles.
struct BackwardSchedule {
  int slots;
  BackwardSplit whole, rest;
};

BackwardSchedule schedule_backward(const CpuTiling& tiling);

}  // namespace anyattn::cpu
