#include "attention/planner.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace anyattn {
namespace {

const char* name_of(Precision precision) {
  return precision == Precision::exact ? "exact" : precision == Precision::int8 ? "int8" : "int8_fp8";
}

/// Tries the back ends in order, and on each the precisions from the lowest allowed upwards.
class Planner {
 public:
  Planner(Problem& problem, int requested, int architecture, std::string* reasons)
      : problem_(problem),
        allowed_(problem.precision),
        requested_(requested),
        architecture_(architecture),
        reasons_(reasons) {}

  BackendChoice run(std::span<const Candidate> candidates) {
    for (const Candidate& candidate : candidates) {
      const bool on_device = candidate.device == problem_.device().type;
      if (forced() ? candidate.id != requested_ : !on_device) continue;
      if (!on_device) refuse(candidate.name, concat("the tensors are on ", problem_.device()));
      if (accepts(candidate)) return {candidate.id, &candidate.backend()};
    }
    problem_.precision = allowed_;
    if (forced() && allowed_ != Precision::exact) refuse("sliced", "it has no 8-bit kernels");
    note(forced() ? "sliced was asked for" : "no fused back end takes this call, so it runs in slices");
    problem_.precision = Precision::exact;
    return {ANYATTN_BACKEND_SLICED, nullptr};
  }

 private:
  bool forced() const { return requested_ != ANYATTN_BACKEND_AUTO; }

  bool accepts(const Candidate& candidate) {
    const Backend& backend = candidate.backend();
    problem_.precision = allowed_;
    if (allowed_ == Precision::int8_fp8 && !backend.has_fp8(problem_, architecture_)) {
      note(candidate.name, " has no FP8 here, so int8_fp8 means int8");
      problem_.precision = Precision::int8;
    } else if (allowed_ == Precision::int8_fp8 && problem_.needs_backward && !forced()) {
      note("a backward will follow, which FP8 would make rough, so int8_fp8 means int8");
      problem_.precision = Precision::int8;
    }
    for (;; problem_.precision = Precision(int(problem_.precision) - 1)) {
      const bool exact = problem_.precision == Precision::exact;
      auto objection = backend.refusal(problem_, architecture_);
      if (objection && forced()) refuse(candidate.name, *objection);
      if (!objection && !forced() && !exact) objection = backend.drawback(problem_, architecture_);
      if (!objection) break;
      note("not ", candidate.name, exact ? "" : " in ", exact ? "" : name_of(problem_.precision), ": ", *objection);
      if (exact) return false;
    }
    if (reasons_ != nullptr) note(backend.describe(problem_, architecture_));
    return true;
  }

  [[noreturn]] void refuse(const char* name, const std::string& why) const {
    const bool exact = problem_.precision == Precision::exact;
    fail<Unsupported>("backend \"", name, "\" cannot run this call", exact ? "" : " in precision ",
                      exact ? "" : name_of(problem_.precision), ": ", why, ". Leave backend unset to use one that can");
  }

  template <class... Parts>
  void note(const Parts&... parts) const {
    if (reasons_ != nullptr) *reasons_ += concat(reasons_->empty() ? "" : "\n", parts...);
  }

  Problem& problem_;
  Precision allowed_;
  int requested_, architecture_;
  std::string* reasons_;
};

}  // namespace

BackendChoice choose_backend(std::span<const Candidate> candidates, Problem& problem, int requested, int architecture,
                             std::string* reasons) {
  if (requested != ANYATTN_BACKEND_AUTO && requested != ANYATTN_BACKEND_SLICED &&
      std::none_of(candidates.begin(), candidates.end(), [&](const Candidate& each) { return each.id == requested; })) {
    fail("backend ", requested, " is unknown");
  }
  return Planner(problem, requested, architecture, reasons).run(candidates);
}

}  // namespace anyattn
