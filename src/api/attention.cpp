// Attention's part of the C ABI.
#include <type_traits>

#include "api/abi.hpp"
#include "attention/planner.hpp"
#include "attention/validate.hpp"
#include "cpu/attention/backend.hpp"
#include "cuda/attention/hopper/backend.hpp"
#include "cuda/attention/mma/backend.hpp"

namespace anyattn {

template <>
constexpr size_t kFirstSize<anyattn_forward_tensors> = offsetof(anyattn_forward_tensors, output_residual);
template <>
constexpr size_t kFirstSize<anyattn_backward_tensors> = offsetof(anyattn_backward_tensors, output_residual);

namespace {

// Every fused back end, in order of preference.
constexpr Candidate kCandidates[] = {
    {ANYATTN_BACKEND_HOPPER, "hopper", DeviceType::cuda, hopper::backend},
    {ANYATTN_BACKEND_MMA, "mma", DeviceType::cuda, mma::backend},
    {ANYATTN_BACKEND_CPU, "cpu", DeviceType::cpu, cpu::backend},
};

void write_plan(anyattn_plan* out, const BackendChoice& plan, const Problem& problem) {
  const anyattn_plan value{checked_size("plan", out), plan.id, int32_t(problem.precision)};
  std::memcpy(out, &value, std::min(value.size, sizeof value));
}

void plan_into(const anyattn_problem* raw, int architecture, anyattn_plan* result, std::string* reasons) {
  Problem problem = validate(read_struct("problem", raw));
  write_plan(result, choose_backend(kCandidates, problem, raw->backend, architecture, reasons), problem);
}

const Backend& fused_backend(Problem& problem, int requested, int architecture, anyattn_plan* result = nullptr) {
  const BackendChoice plan = choose_backend(kCandidates, problem, requested, architecture);
  if (result != nullptr) write_plan(result, plan, problem);
  if (plan.backend != nullptr) return *plan.backend;
  std::string reasons;
  choose_backend(kCandidates, problem, requested, architecture, &reasons);
  fail<Unsupported>("this call has no fused kernel, and only the Python package runs the sliced back end:\n", reasons);
}

/// Validates a forward or backward call. Writes its workspace size to `bytes` if that is given, else runs it.
template <class RawTensors>
void measure_or_run(const anyattn_problem* raw, const RawTensors* raw_tensors, const anyattn_context* raw_context,
                    size_t* bytes) {
  Problem problem = validate(read_struct("problem", raw));
  problem.needs_backward |= std::is_same_v<RawTensors, anyattn_backward_tensors>;
  const Context context{read_struct("context", raw_context), bytes != nullptr};
  const Backend& backend = fused_backend(problem, raw->backend, 0, context.given.plan);
  const size_t needed = backend.run(problem, validate(problem, read_struct("tensors", raw_tensors)), context);
  if (bytes != nullptr) *bytes = needed;
}

}  // namespace
}  // namespace anyattn

using namespace anyattn;

anyattn_status anyattn_make_plan(const anyattn_problem* problem, anyattn_plan* plan) {
  return guarded([&] { plan_into(problem, 0, plan, nullptr); });
}

anyattn_status anyattn_explain(const anyattn_problem* problem, int32_t architecture, anyattn_plan* plan,
                               const char** reasons) {
  return guarded([&] {
    last_text.clear();
    plan_into(problem, architecture, plan, &last_text);
    required("reasons", reasons) = last_text.c_str();
  });
}

anyattn_status anyattn_compile(const anyattn_problem* problem, int32_t architecture, const char** report) {
  return guarded([&] {
    Problem checked = validate(read_struct("problem", problem));
    const Backend& backend = fused_backend(checked, problem->backend, architecture);
    last_text = backend.compile(checked, architecture);
    required("report", report) = last_text.c_str();
  });
}

anyattn_status anyattn_forward_workspace(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                                         const anyattn_context* context, size_t* bytes) {
  return guarded([&] { measure_or_run(problem, tensors, context, &required("bytes", bytes)); });
}

anyattn_status anyattn_backward_workspace(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                          const anyattn_context* context, size_t* bytes) {
  return guarded([&] { measure_or_run(problem, tensors, context, &required("bytes", bytes)); });
}

anyattn_status anyattn_forward(const anyattn_problem* problem, const anyattn_forward_tensors* tensors,
                               const anyattn_context* context) {
  return guarded([&] { measure_or_run(problem, tensors, context, nullptr); });
}

anyattn_status anyattn_backward(const anyattn_problem* problem, const anyattn_backward_tensors* tensors,
                                const anyattn_context* context) {
  return guarded([&] { measure_or_run(problem, tensors, context, nullptr); });
}
