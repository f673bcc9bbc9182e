#include "cpu/backend.hpp"
#include "cuda/nvrtc.hpp"
namespace anyattn::cpu {
struct None : Backend {
  std::optional<std::string> refusal(const Problem&, int) const override { return "it is not built"; }
  std::string describe(const Problem&, int) const override { return {}; }
  size_t workspace(const Problem&, const ForwardTensors&, const Context&) const override { return 0; }
  size_t workspace(const Problem&, const BackwardTensors&, const Context&) const override { return 0; }
  void run(const Problem&, const ForwardTensors&, const Context&) const override {}
  void run(const Problem&, const BackwardTensors&, const Context&) const override {}
};
const Backend& backend() { static None none; return none; }
std::string target_names() { return ""; }
}
