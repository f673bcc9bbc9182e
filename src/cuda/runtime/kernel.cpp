#include "cuda/runtime/kernel.hpp"

#include <map>
#include <mutex>
#include <tuple>

#include "core/error.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/sources.hpp"

namespace anyattn::cuda {
namespace {

Compiled obtain(const std::string& source, int architecture) {
  const std::string key = concat(compiler_identity(architecture), "\n", kernel_sources_digest(), "\n", source);
  if (auto cached = read_cached(key)) return *std::move(cached);
  Compiled kernel = compile(source, architecture);
  write_cached(key, kernel);
  return kernel;
}

}  // namespace

std::string Kernel::source(int architecture) const {
  std::string text = concat("#define ANYATTN_ARCHITECTURE ", architecture,
                            "\n#include \"ptx/base.cuh\"\nnamespace anyattn::kernels {\nstruct Config {\n");
  for (size_t i = 0; i < count_; ++i) {
    const int value = values_[i];
    text += concat("  static constexpr auto ", names_[i], " = ");
    switch (types_[i]) {
      case Type::integer: text += concat(value); break;
      case Type::boolean: text += concat(std::boolalpha, value != 0); break;
      case Type::dtype:
        text += DType(value) == DType::boolean ? "DType::boolean" : concat("DType::", DType(value));
        break;
    }
    text += ";\n";
  }
  return concat(text, "};\n}\n#include \"", file_->path, "\"\n");
}

std::string Kernel::compile(const Target& target) const {
  return obtain(source(target.planned), target.compiled).report;
}

Launcher::Launcher(int device_index, void* stream)
    : context_(device_index),
      target_{find_card(device_index, 0).architecture, real_architecture(device_index)},
      stream_(stream) {}

void* Launcher::function(const Kernel& kernel, const Geometry& geometry) const {
  using Key = std::tuple<uint64_t, int, const KernelFile*, decltype(kernel.values_)>;
  struct Loaded {
    std::mutex mutex;
    std::map<Key, void*> functions;
  };
  static Loaded& loaded = *new Loaded;  // outlives every thread that may still launch at exit

  const Key key{context_.id(), target_.planned, kernel.file_, kernel.values_};
  std::unique_lock lock(loaded.mutex);
  if (const auto found = loaded.functions.find(key); found != loaded.functions.end()) return found->second;

  // Other threads keep launching, and compiling, while this one compiles.
  lock.unlock();
  const Compiled compiled = obtain(kernel.source(target_.planned), target_.compiled);
  lock.lock();
  if (!loaded.functions.contains(key)) {
    loaded.functions.emplace(key, load_function(compiled.cubin, kernel.file_->entry, geometry.shared_bytes));
  }
  return loaded.functions.at(key);
}

}  // namespace anyattn::cuda
