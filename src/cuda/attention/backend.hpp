// What the CUDA back ends share: they differ only in their main kernels and how they tile them.
#pragma once

#include "attention/backend.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/runtime/tuning.hpp"

namespace anyattn::cuda {

class CudaBackend : public Backend {
 public:
  struct Limits {
    const char* name;
    bool takes_float32;
    int64_t max_head_size;
    int first_architecture, last_architecture;
    int first_fp8_nvrtc;  // 1204 for 12.4
  };

  std::optional<std::string> refusal(const Problem& problem, int architecture) const final;
  bool has_fp8(const Problem& problem, int architecture) const final;
  std::optional<std::string> drawback(const Problem& problem, int architecture) const final;

  std::string describe(const Problem& problem, int architecture) const final;
  std::string compile(const Problem& problem, int architecture) const final;
  size_t run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const final;
  size_t run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const final;

 protected:
  explicit CudaBackend(const Limits& limits) : limits_(limits) {}

  /// The drawback where `anyattn tune` has not measured it.
  virtual std::optional<std::string> usual_drawback(const Problem& problem, int architecture) const = 0;
  /// These offer `choice` the other tunings that can run the problem, in an order that its lengths do not change.
  virtual Tiling tile_forward(const Problem& problem, const Card& card, Choice& choice) const = 0;
  virtual Tiling tile_backward(const Problem& problem, const Card& card, Choice& choice) const = 0;

 private:
  ForwardPlan choose_forward(const Problem& problem, const Card& card, const Given& given, Choice& choice) const;

  /// The plans for results as a framework allocates them.
  ForwardPlan usual_forward(const Problem& problem, const Card& card, Choice& choice) const;
  BackwardPlan usual_backward(const Problem& problem, const Card& card, Choice& choice) const;

  Limits limits_;
};

}  // namespace anyattn::cuda
