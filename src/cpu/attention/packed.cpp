// Packed sequences. Each is a region of its own, so no tile holds tokens of two.
#include <vector>

#include "cpu/attention/passes.hpp"

namespace anyattn::cpu {
namespace {

/// Every token lies in exactly one region. Tokens of no sequence make regions without keys or without queries, which
/// get zeros.
std::vector<Region> find_regions(const Problem& problem, const Packing& packing) {
  std::vector<Region> regions;
  int64_t query = 0;
  int64_t key = 0;
  const auto advance = [&](int64_t query_end, int64_t key_end) {
    const int64_t queries = query_end - query;
    const int64_t keys = key_end - key;
    if (queries > 0 || keys > 0) regions.push_back({0, problem.kv_heads, query, queries, key, keys});
    query += queries;
    key += keys;
  };
  advance(packing.query_starts[0], key);
  advance(query, packing.key_starts[0]);
  for (int64_t i = 1; i <= packing.count; ++i) advance(packing.query_starts[i], packing.key_starts[i]);
  advance(problem.queries, key);
  advance(query, problem.keys);
  return regions;
}

/// The time that one KV group takes, roughly. Moving a token costs as much as some scores.
double cost(const Region& region) {
  constexpr double kScoresPerToken = 16;
  return (double(region.queries) + kScoresPerToken) * (double(region.keys) + kScoresPerToken);
}

}  // namespace

// All threads share each long sequence in turn. Then they take the KV groups of the others one by one, longest first.
template <class Tensors>
size_t run_packed(const CpuTiling& tiling, const Tensors& tensors, const Executor& executor, Workspace workspace,
                  bool measure_only) {
  const Problem& problem = tiling.problem;
  std::vector<Region> regions = find_regions(problem, *problem.visibility.packing);
  std::stable_sort(regions.begin(), regions.end(), [](const Region& a, const Region& b) { return cost(a) > cost(b); });
  constexpr double kGroupsPerThread = 4;
  double fair_cost = 0;
  for (const Region& region : regions) fair_cost += cost(region);
  fair_cost *= double(tiling.kv_groups) / kGroupsPerThread / tiling.threads;

  size_t shared_bytes = 0;
  size_t first_short = 0;
  for (; first_short < regions.size() && cost(regions[first_short]) > fair_cost; ++first_short) {
    const CpuTiling shared{problem, tiling.target, tiling.threads, regions[first_short]};
    shared_bytes = std::max(shared_bytes, run_pass(shared, tensors, executor, workspace, measure_only));
  }

  const Executor alone(anyattn_executor{.threads = 1});
  const auto run_kv_group = [&](Region region, int64_t kv_group, Workspace own, bool measure) {
    region.first_kv_group = kv_group;
    region.kv_groups = 1;
    return int64_t(run_pass(CpuTiling{problem, tiling.target, 1, region}, tensors, alone, own, measure));
  };
  int64_t own_bytes = 0;
  for (size_t i = first_short; i < regions.size(); ++i) {
    own_bytes = std::max(own_bytes, run_kv_group(regions[i], 0, Workspace(), true));
  }
  const int64_t items = int64_t(regions.size() - first_short) * tiling.kv_groups;
  std::byte* memory = workspace.take<std::byte>(own_bytes * std::min<int64_t>(items, tiling.threads));
  if (!measure_only) {
    executor.for_each(items, [&](int64_t item, int worker) {
      run_kv_group(regions[first_short + item / tiling.kv_groups], item % tiling.kv_groups,
                   Workspace(memory + worker * own_bytes), false);
    });
  }
  return std::max(shared_bytes, workspace.bytes());
}

template size_t run_packed(const CpuTiling&, const ForwardTensors&, const Executor&, Workspace, bool);
template size_t run_packed(const CpuTiling&, const BackwardTensors&, const Executor&, Workspace, bool);

}  // namespace anyattn::cpu
