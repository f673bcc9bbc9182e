// How every planned call gets its workspace and starts.
#pragma once

#include "attention/problem.hpp"
#include "core/context.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

/// Lays a `Call` out once to measure its workspace, and again in that memory to enqueue it. Gives the bytes.
template <class Call, class Plan, class Tensors>
size_t measure_and_enqueue(const Problem& problem, const Tensors& tensors, const Plan& plan, const Card& card,
                           const Context& context) {
  Workspace measured;
  const Call layout(problem, tensors, plan, measured);
  if (auto workspace = context.workspace(measured.bytes())) {
    Launcher launcher(problem.device().index, card.architecture, context.stream);
    Call(problem, tensors, plan, *workspace).enqueue(launcher);
  }
  return measured.bytes();
}

}  // namespace anyattn::cuda
