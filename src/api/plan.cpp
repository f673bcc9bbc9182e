#include "api/plan.hpp"

#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/hopper/backend.hpp"
#include "cuda/mma/backend.hpp"

namespace anyattn {
namespace {

struct Candidate {
  anyattn_backend id;
  const char* name;
  DeviceType device;
  const Backend& (*backend)();
};

// In order of preference.
constexpr Candidate kCandidates[] = {
    {ANYATTN_BACKEND_HOPPER, "hopper", DeviceType::cuda, hopper::backend},
    {ANYATTN_BACKEND_MMA, "mma", DeviceType::cuda, mma::backend},
    {ANYATTN_BACKEND_CPU, "cpu", DeviceType::cpu, cpu::backend},
};

}  // namespace

Plan make_plan(const Problem& problem, int requested, int architecture, std::string* reasons) {
  if (requested < 0 || requested > ANYATTN_BACKEND_MMA) fail("backend ", requested, " is unknown");
  const bool forced = requested != ANYATTN_BACKEND_AUTO;
  const auto note = [&](const auto&... parts) {
    if (reasons != nullptr) *reasons += concat(reasons->empty() ? "" : "\n", parts...);
  };

  if (problem.precision != Precision::exact) {
    const char* name = problem.precision == Precision::int8 ? "int8" : "int8_fp8";
    if (forced) {
      fail<Unsupported>("precision \"", name, "\" cannot be forced, as no back end has 8-bit kernels; ",
                        "leave backend unset to run exactly");
    }
    note("precision ", name, " is allowed, but no back end has 8-bit kernels, so the call is exact");
  }

  for (const Candidate& candidate : kCandidates) {
    const bool on_device = candidate.device == problem.device().type;
    if (forced ? candidate.id != requested : !on_device) continue;
    const Backend& backend = candidate.backend();
    const auto refusal =
        on_device ? backend.refusal(problem, architecture) : concat("the tensors are on ", problem.device());
    if (!refusal) {
      if (reasons != nullptr) note(backend.describe(problem, architecture));
      return {candidate.id, &backend, Precision::exact};
    }
    if (forced) {
      fail<Unsupported>("backend \"", candidate.name, "\" cannot run this call: ", *refusal,
                        ". Leave backend unset to use one that can");
    }
    note("not ", candidate.name, ": ", *refusal);
  }
  note(forced ? "sliced was asked for" : "no fused back end takes this call, so it runs in slices");
  return {ANYATTN_BACKEND_SLICED, nullptr, Precision::exact};
}

}  // namespace anyattn
