#include "cuda/hopper/plan.hpp"

#include <algorithm>
#include <charconv>
#include <type_traits>

#include "core/error.hpp"
#include "core/process.hpp"

namespace anyattn::hopper {
namespace {

template <class Tuning>
struct Rule {
  int64_t max_width;  // the larger of the head size and the value size
  Tuning tuning;
};

constexpr int kBackwardWarpgroups = 4;

// clang-format off
constexpr Rule<ForwardTuning> kForwardRules[] = {
    // width  warpgroups  keys  swizzle  query stages  in registers  turns  polynomial  early
    {48,     {4,          64,   128,     2,            false,        true,  0,          4}},
    {64,     {2,          128,  128,     2,            true,         true,  0,          4}},
    {72,     {4,          64,   64,      2,            false,        true,  0,          4}},
    {96,     {2,          128,  64,      2,            false,        true,  0,          4}},
    {128,    {2,          128,  128,     2,            false,        true,  0,          8}},
    {160,    {2,          96,   64,      2,            false,        true,  0,          8}},
    {192,    {2,          96,   128,     1,            false,        true,  0,          8}},
    {256,    {2,          80,   128,     1,            false,        true,  0,          8}},
};

constexpr Rule<BackwardTuning> kBackwardRules[] = {
    // width  keys  swizzle  job stages  keys, values in registers  lean
    {48,     {128,  128,     2,          true,  true,               false}},
    {64,     {128,  128,     2,          true,  false,              false}},
    {80,     {128,  64,      2,          false, false,              false}},
    {96,     {128,  64,      1,          true,  false,              true}},
    {128,    {128,  128,     1,          false, false,              true}},
    {160,    {64,   64,      1,          false, false,              false}},
    {256,    {64,   128,     1,          false, false,              true}},
};
// clang-format on

/// Applies a list such as "warpgroups=3,tile_keys=128" from the environment, with which tools/tune.py tries tunings.
template <class Tuning>
void apply_overrides(const char* variable, Tuning& tuning) {
  for (std::string_view list = environment(variable); !list.empty();) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(item.size() + 1, list.size()));
    const std::string_view name = item.substr(0, item.find('='));
    const char* end = item.data() + item.size();
    int value = -1;
    const bool parsed = name != item && std::from_chars(item.data() + name.size() + 1, end, value).ptr == end;
    bool known = false;
    tuning.visit([&](const char* field_name, auto& field) {
      if (name != field_name) return;
      field = std::remove_reference_t<decltype(field)>(value);
      known = true;
    });
    if (!parsed || !known || value < 0) fail(variable, " holds \"", item, "\", which is no field=number of the tuning");
  }
}

template <class Tuning, size_t Count>
Tuning look_up(const Rule<Tuning> (&rules)[Count], const Problem& problem) {
  const int64_t width = std::max(problem.head_size, problem.value_size);
  return std::find_if(rules, rules + Count, [&](const auto& rule) { return width <= rule.max_width; })->tuning;
}

Specialisation specialise(const Problem& problem) {
  return {problem.dtype(), int(problem.head_size), int(problem.value_size), !problem.band.open(), problem.mask.present()};
}

/// Cuts the units of the last wave along the queries if that fills the card enough to pay for summing their parts.
/// With grouped heads every unit adds into sums anyway.
kernels::BackwardSchedule schedule_backward(const Problem& problem, const BackwardTuning& tuning, int multiprocessors) {
  // Costs are in steps of one query tile.
  constexpr double kStartCost = 1.5, kSumCost = 2.5, kConvertCost = 2;
  constexpr int64_t kMaxParts = 64;

  const int64_t key_tiles = ceil_div(problem.keys, tuning.tile_keys);
  const int64_t query_tiles = ceil_div(problem.queries, kernels::kBackwardQueries);
  const int64_t units = problem.batch * problem.heads * key_tiles;
  const bool grouped = problem.group() > 1;
  const int64_t rest = grouped ? units : units % multiprocessors;
  const auto cost = [&](int64_t parts) {
    const double steps = double(ceil_div(query_tiles, parts)) + kStartCost;
    if (parts == 1 && !grouped) return steps;
    return double(ceil_div(rest * parts, multiprocessors)) * (steps + kSumCost) + kConvertCost;
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(query_tiles, kMaxParts) && rest > 0; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  const int64_t whole_units = best == 1 && !grouped ? units : units - rest;
  return {int(key_tiles), int(query_tiles), int(units), int(whole_units), int(best)};
}

cuda::Geometry persistent(int64_t jobs, int warpgroups, const cuda::Card& card) {
  return {std::min<int64_t>(jobs, card.multiprocessors), 128 * warpgroups, kernels::kHopperSharedBytes};
}

}  // namespace

ForwardPlan plan_forward(const Problem& problem, const cuda::Card& card, bool aligned) {
  ForwardTuning tuning = look_up(kForwardRules, problem);
  apply_overrides("ANYATTN_HOPPER_FORWARD", tuning);
  const int64_t query_tiles = ceil_div(problem.queries, int64_t{64} * tuning.warpgroups);
  const int64_t jobs = problem.batch * problem.heads * query_tiles;
  return {{specialise(problem), tuning, aligned}, persistent(jobs, tuning.warpgroups + 1, card), query_tiles};
}

BackwardPlan plan_backward(const Problem& problem, const cuda::Card& card, bool aligned) {
  BackwardTuning tuning = look_up(kBackwardRules, problem);
  apply_overrides("ANYATTN_HOPPER_BACKWARD", tuning);
  const kernels::BackwardSchedule schedule = schedule_backward(problem, tuning, card.multiprocessors);
  const int64_t jobs = schedule.whole_units + int64_t{schedule.units - schedule.whole_units} * schedule.parts;
  return {{specialise(problem), tuning, schedule.key_tiles == 1, aligned},
          persistent(jobs, kBackwardWarpgroups, card),
          schedule};
}

}  // namespace anyattn::hopper
