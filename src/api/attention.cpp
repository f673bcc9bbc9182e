// Attention's part of the C ABI.
#include "api/abi.hpp"
#include "attention/backward.hpp"
#include "attention/planner.hpp"
#include "attention/validate.hpp"
#include "cpu/attention/backend.hpp"
#include "cuda/attention/hopper/backend.hpp"
#include "cuda/attention/jvp.hpp"
#include "cuda/attention/mma/backend.hpp"

namespace anyattn {

template <>
constexpr size_t kFirstSize<anyattn_problem> = offsetof(anyattn_problem, block_queries);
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

size_t run(Problem& problem, int requested, const anyattn_forward_tensors& tensors, const Context& context) {
  const Backend& backend = fused_backend(problem, requested, 0, context.given.plan);
  return backend.run(problem, validate(problem, tensors), context);
}

size_t run(Problem& problem, int requested, const anyattn_backward_tensors& tensors, const Context& context) {
  Problem forward = problem;
  problem.needs_backward = true;
  const Backend& backend = fused_backend(problem, requested, 0, context.given.plan);
  // A forward that was not told of this backward may have taken FP8.
  if (forward.needs_backward || forward.precision != Precision::int8_fp8) {
    forward.precision = problem.precision;
  } else {
    choose_backend(kCandidates, forward, requested, 0);
  }
  return run_backward(backend, problem, validate(problem, tensors), context, forward.precision != problem.precision);
}

/// The derivative runs on the back end of its forward.
cuda::Jvp fused_jvp(Problem& problem, int requested, int architecture, anyattn_plan* result = nullptr) {
  if (problem.precision != Precision::exact) fail<Unsupported>("a jvp and its forward need ANYATTN_PRECISION_EXACT");
  const Backend& backend = fused_backend(problem, requested, architecture, result);
  const Candidate& chosen =
      *std::ranges::find_if(kCandidates, [&](const Candidate& each) { return &each.backend() == &backend; });
  const cuda::Jvp jvp(problem, chosen.id, architecture);
  const auto why = jvp.refusal();
  if (!why) return jvp;
  const bool forced = requested != ANYATTN_BACKEND_AUTO;
  if (!forced && result != nullptr) write_plan(result, {ANYATTN_BACKEND_SLICED, nullptr}, problem);
  fail<Unsupported>("backend \"", chosen.name, "\" cannot run this call: ", *why,
                    forced ? ". Leave backend unset to use one that can" : "");
}

size_t run(Problem& problem, int requested, const anyattn_jvp_tensors& tensors, const Context& context) {
  const JvpTensors checked = validate(problem, tensors);
  return fused_jvp(problem, requested, 0, context.given.plan).run(checked, context);
}

/// Validates a call of any pass. Writes its workspace size to `bytes` if that is given, else runs it.
template <class RawTensors>
void measure_or_run(const anyattn_problem* raw, const RawTensors* tensors, const anyattn_context* raw_context,
                    size_t* bytes) {
  Problem problem = validate(read_struct("problem", raw));
  check_offsets(problem);
  const Context context{read_struct("context", raw_context), bytes != nullptr};
  const size_t needed = run(problem, raw->backend, read_struct("tensors", tensors), context);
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
    last_text().clear();
    plan_into(problem, architecture, plan, &last_text());
    required("reasons", reasons) = last_text().c_str();
  });
}

anyattn_status anyattn_compile(const anyattn_problem* problem, int32_t architecture, const char** report) {
  return guarded([&] {
    Problem checked = validate(read_struct("problem", problem));
    const Backend& backend = fused_backend(checked, problem->backend, architecture);
    last_text() = backend.compile(checked, architecture);
    required("report", report) = last_text().c_str();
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

anyattn_status anyattn_jvp_workspace(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                                     const anyattn_context* context, size_t* bytes) {
  return guarded([&] { measure_or_run(problem, tensors, context, &required("bytes", bytes)); });
}

anyattn_status anyattn_jvp(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                           const anyattn_context* context) {
  return guarded([&] { measure_or_run(problem, tensors, context, nullptr); });
}

anyattn_status anyattn_jvp_compile(const anyattn_problem* problem, const anyattn_jvp_tensors* tensors,
                                   int32_t architecture, const char** report) {
  return guarded([&] {
    Problem checked = validate(read_struct("problem", problem));
    const Tangents tangents = read_tangents(checked, read_struct("tensors", tensors));
    last_text() = fused_jvp(checked, problem->backend, architecture).compile(tangents);
    required("report", report) = last_text().c_str();
  });
}
