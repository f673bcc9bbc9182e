#include "cuda/hopper/plan.hpp"

#include <algorithm>
#include <charconv>
#include <span>
#include <type_traits>

#include "core/error.hpp"
#include "core/process.hpp"

namespace anyattn::hopper {
namespace {

template <class Tuning>
struct Rule {
  int64_t max_width;  // the larger of the head size and the value size
  Tuning tuning;
  double pace = 1;  // where a width has several rules: a job's microseconds for every 1,024 keys
};

constexpr int kBackwardWarpgroups = 4;

// clang-format off
constexpr Rule<ForwardTuning> kForwardRules[] = {
    // width  warpgroups  keys  swizzle  query stages  in registers  turns  early    pace
    {48,     {4,          80,   128,     2,            false,        true,  8},      12.5},
    {48,     {2,          128,  128,     2,            true,         true,  4},      8.1},
    {64,     {3,          128,  128,     2,            false,        true,  4},      10.9},
    {64,     {3,          80,   128,     2,            false,        true,  4},      11.8},
    {64,     {2,          128,  128,     2,            true,         true,  2},      8.6},
    {72,     {4,          64,   64,      2,            false,        true,  8},      15.9},
    {72,     {2,          128,  128,     2,            true,         true,  4},      11.0},
    {80,     {3,          80,   128,     2,            false,        true,  4},      13.0},
    {80,     {2,          128,  128,     2,            true,         true,  4},      9.7},
    {128,    {2,          128,  128,     2,            true,         true,  4},      12.0},
    {128,    {1,          64,   128,     2,            true,         false, 4},      9.5},
    {160,    {2,          96,   64,      2,            false,        true,  8},      16.0},
    {160,    {1,          64,   64,      2,            false,        false, 8},      11.5},
    {192,    {2,          96,   128,     1,            false,        true,  8}},
    {256,    {2,          80,   128,     1,            false,        true,  8}},
};

constexpr Rule<BackwardTuning> kBackwardRules[] = {
    // width  keys  swizzle  job stages  keys, values in registers  lean
    {48,     {128,  128,     2,          true,  true,               false}},
    {64,     {128,  128,     2,          true,  false,              false}},
    {80,     {128,  64,      2,          true,  true,               true}},
    {96,     {128,  64,      1,          true,  false,              true}},
    {128,    {128,  128,     1,          false, false,              true}},
    {160,    {64,   64,      1,          true,  false,              true}},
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

/// The rules of the narrowest width that holds the problem.
template <class Tuning, size_t Count>
std::span<const Rule<Tuning>> rules_for(const Rule<Tuning> (&rules)[Count], const Problem& problem) {
  const auto from_width = [&](int64_t width) {
    return std::find_if(rules, rules + Count, [&](const auto& rule) { return rule.max_width >= width; });
  };
  const auto* first = from_width(std::max(problem.head_size, problem.value_size));
  return {first, from_width(first->max_width + 1)};
}

/// Taller jobs share each tile of keys among more queries, but leave more of the last wave idle.
ForwardTuning fastest_forward(const Problem& problem, const cuda::Card& card) {
  constexpr int64_t kJobCostInKeys = 250;
  const auto time = [&](const Rule<ForwardTuning>& rule) {
    const int64_t jobs =
        problem.batch * problem.heads * ceil_div(problem.queries, int64_t{64} * rule.tuning.warpgroups);
    const int64_t keys = round_up(problem.keys, rule.tuning.tile_keys) + kJobCostInKeys;
    return double(ceil_div(jobs, card.multiprocessors) * keys) * rule.pace;
  };
  const auto rules = rules_for(kForwardRules, problem);
  return std::min_element(rules.begin(), rules.end(), [&](auto& a, auto& b) { return time(a) < time(b); })->tuning;
}

Specialisation specialise(const Problem& problem) {
  return {problem.dtype(), int(problem.head_size), int(problem.value_size), !problem.band.open(),
          problem.mask.present()};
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
  ForwardTuning tuning = fastest_forward(problem, card);
  apply_overrides("ANYATTN_HOPPER_FORWARD", tuning);
  const int64_t query_tiles = ceil_div(problem.queries, int64_t{64} * tuning.warpgroups);
  const int64_t jobs = problem.batch * problem.heads * query_tiles;
  return {{specialise(problem), tuning, aligned}, persistent(jobs, tuning.warpgroups + 1, card), query_tiles};
}

BackwardPlan plan_backward(const Problem& problem, const cuda::Card& card, bool aligned) {
  BackwardTuning tuning = rules_for(kBackwardRules, problem).front().tuning;
  apply_overrides("ANYATTN_HOPPER_BACKWARD", tuning);
  const kernels::BackwardSchedule schedule = schedule_backward(problem, tuning, card.multiprocessors);
  const int64_t jobs = schedule.whole_units + int64_t{schedule.units - schedule.whole_units} * schedule.parts;
  return {{specialise(problem), tuning, schedule.key_tiles == 1, aligned},
          persistent(jobs, kBackwardWarpgroups, card),
          schedule};
}

}  // namespace anyattn::hopper
