// Chooses the tiles and the schedule of the Hopper kernels. A pure function of the problem and the card.
#pragma once

#include "core/problem.hpp"
#include "cuda/driver.hpp"

namespace anyattn::hopper {

constexpr int64_t kMaxHeadSize = 256;

/// What a kernel is specialised on: never a length or a batch size.
struct Specialisation {
  DType element;
  int head_size, value_size;
  bool causal, key_mask;

  template <class Visitor>
  void visit(const Visitor& f) {
    f("element", element);
    f("head_size", head_size);
    f("value_size", value_size);
    f("causal", causal);
    f("key_mask", key_mask);
  }
};

struct ForwardTuning {
  int warpgroups;  // of 64 queries each
  int tile_keys;
  int swizzle;  // bytes of a row in each chunk of a shared tile: 32, 64 or 128
  int query_stages;
  bool query_in_registers;
  bool turns;
  int early_eighths;  // the share of exponentials that run beside the last product with the values

  template <class Visitor>
  void visit(const Visitor& f) {
    f("warpgroups", warpgroups);
    f("tile_keys", tile_keys);
    f("swizzle", swizzle);
    f("query_stages", query_stages);
    f("query_in_registers", query_in_registers);
    f("turns", turns);
    f("early_eighths", early_eighths);
  }
};

struct BackwardTuning {
  int tile_keys;  // 128, or 64 where one warpgroup cannot hold both gradients
  int swizzle;
  int job_stages;
  bool keys_in_registers, values_in_registers;
  bool lean;  // hold one float32 tile of scores at a time, not two

  template <class Visitor>
  void visit(const Visitor& f) {
    f("tile_keys", tile_keys);
    f("swizzle", swizzle);
    f("job_stages", job_stages);
    f("keys_in_registers", keys_in_registers);
    f("values_in_registers", values_in_registers);
    f("lean", lean);
  }
};

struct ForwardConfig : Specialisation, ForwardTuning {
  bool aligned_output;

  template <class Visitor>
  void visit(const Visitor& f) {
    Specialisation::visit(f);
    ForwardTuning::visit(f);
    f("aligned_output", aligned_output);
  }
};

struct BackwardConfig : Specialisation, BackwardTuning {
  bool one_key_tile;  // then the queries' gradient needs no float32 sums
  bool aligned_gradients;

  template <class Visitor>
  void visit(const Visitor& f) {
    Specialisation::visit(f);
    BackwardTuning::visit(f);
    f("one_key_tile", one_key_tile);
    f("aligned_gradients", aligned_gradients);
  }
};

struct ForwardPlan {
  ForwardConfig config;
  cuda::Geometry geometry;
  int64_t query_tiles;
};

struct BackwardPlan {
  BackwardConfig config;
  cuda::Geometry geometry;
  kernels::BackwardSchedule schedule;
};

/// `aligned`: whether the tensors to write have rows aligned to 8 bytes.
ForwardPlan plan_forward(const Problem& problem, const cuda::Card& card, bool aligned);
BackwardPlan plan_backward(const Problem& problem, const cuda::Card& card, bool aligned);

}  // namespace anyattn::hopper
