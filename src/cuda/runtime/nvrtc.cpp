#include "cuda/runtime/nvrtc.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"
#include "cuda/runtime/shared_library.hpp"
#include "cuda/runtime/sources.hpp"

namespace anyattn::cuda {
namespace {

constexpr const char* kRemedy =
    "anyattn compiles its CUDA kernels with NVRTC 12.1 or newer. Install the one that matches torch.version.cuda "
    "(pip install nvidia-cuda-nvrtc-cu12 for CUDA 12, pip install nvidia-cuda-nvrtc for CUDA 13), or set "
    "ANYATTN_NVRTC to the path of the library";

std::mutex path_mutex;
std::string given_path;

std::vector<std::string> candidates() {
  if (const auto forced = environment("ANYATTN_NVRTC"); !forced.empty()) return {std::string(forced)};
#if defined(_WIN32)
  std::vector<std::string> names{"nvrtc64_130_0.dll", "nvrtc64_120_0.dll"};
#else
  std::vector<std::string> names{"libnvrtc.so.13", "libnvrtc.so.12"};
#endif
  const std::lock_guard lock(path_mutex);
  if (!given_path.empty()) names.insert(names.begin(), given_path);
  return names;
}

struct Nvrtc {
  int major = 0, minor = 0;
  std::string file;
  std::vector<int> architectures;
  int (*create)(void**, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*destroy)(void**) = nullptr;
  int (*compile)(void*, int, const char* const*) = nullptr;
  int (*log_size)(void*, size_t*) = nullptr;
  int (*log)(void*, char*) = nullptr;
  int (*cubin_size)(void*, size_t*) = nullptr;
  int (*cubin)(void*, char*) = nullptr;
  const char* (*error_string)(int) = nullptr;

  explicit Nvrtc(const std::vector<std::string>& names) {
    std::string errors;
    for (const std::string& name : names) {
      const SharedLibrary library(name);
      if (library.loaded()) {
        bind(library, name);
        return;
      }
      errors += (errors.empty() ? "" : "; ") + library.error();
    }
    fail<std::runtime_error>("cannot load NVRTC (", errors, "). ", kRemedy);
  }

  int version() const { return 100 * major + minor; }

  /// 0 if there is none. A card runs the code of earlier ones of its major version, but for that of Tegra chips.
  int target_for(int card) const {
    int best = 0;
    for (const int known : architectures) {
      const bool tegra = known == 87 || known == 101;
      if (known == card || (known / 10 == card / 10 && known < card && !tegra)) best = std::max(best, known);
    }
    return best;
  }

 private:
  void bind(const SharedLibrary& library, const std::string& path) {
    int (*get_version)(int*, int*) = nullptr;
    library.bind(get_version, "nvrtcVersion", kRemedy);
    get_version(&major, &minor);
    file = path;
    if (version() < 1201) fail<std::runtime_error>(path, " is NVRTC ", major, ".", minor, ". ", kRemedy);
    library.bind(create, "nvrtcCreateProgram", kRemedy);
    library.bind(destroy, "nvrtcDestroyProgram", kRemedy);
    library.bind(compile, "nvrtcCompileProgram", kRemedy);
    library.bind(log_size, "nvrtcGetProgramLogSize", kRemedy);
    library.bind(log, "nvrtcGetProgramLog", kRemedy);
    library.bind(cubin_size, "nvrtcGetCUBINSize", kRemedy);
    library.bind(cubin, "nvrtcGetCUBIN", kRemedy);
    library.bind(error_string, "nvrtcGetErrorString", kRemedy);
    int (*count_architectures)(int*) = nullptr;
    int (*list_architectures)(int*) = nullptr;
    library.bind(count_architectures, "nvrtcGetNumSupportedArchs", kRemedy);
    library.bind(list_architectures, "nvrtcGetSupportedArchs", kRemedy);
    int count = 0;
    count_architectures(&count);
    architectures.resize(count);
    list_architectures(architectures.data());

    // NVRTC opens its builtins by name alone, and some releases do not look in their own folder.
    const std::string folder = path.substr(0, path.find_last_of("/\\") + 1);
#if defined(_WIN32)
    const SharedLibrary builtins(concat(folder, "nvrtc-builtins64_", major, minor, ".dll"));
#else
    const SharedLibrary builtins(concat(folder, "libnvrtc-builtins.so.", major, ".", minor));
#endif
  }
};

/// Null, with the error, if none can be loaded. Every plan asks, so the same names are not tried twice in a row.
const Nvrtc* try_nvrtc(std::string& error) {
  static std::atomic<const Nvrtc*> instance;
  if (const Nvrtc* loaded = instance) return loaded;

  static std::mutex mutex;
  static std::vector<std::string> failed_names;
  static std::string failure;
  const std::lock_guard lock(mutex);
  if (auto names = candidates(); instance == nullptr && names != failed_names) {
    try {
      instance = new Nvrtc(names);
    } catch (const std::runtime_error& thrown) {
      failed_names = std::move(names);
      failure = thrown.what();
    }
  }
  error = failure;
  return instance;
}

const Nvrtc& nvrtc() {
  std::string error;
  const Nvrtc* api = try_nvrtc(error);
  if (api == nullptr) fail<std::runtime_error>(error);
  return *api;
}

std::string lacks(int architecture) {
  return concat("NVRTC ", describe_nvrtc(), " cannot compile for sm_", architecture,
                ". Install a newer CUDA build of torch, or set ANYATTN_NVRTC to a newer NVRTC");
}

std::vector<std::string> flags(const CompileOptions& options) {
  const int architecture = options.architecture;
  std::vector<std::string> list{concat("-arch=sm_", architecture, architecture == 90 ? "a" : ""), "-std=c++20",
                                "-default-device", "-Xptxas=-v"};
  if (nvrtc().version() >= 1209) list.emplace_back("--no-cache");  // a hit in NVRTC's own cache has no report
  if (options.line_info) list.emplace_back("-lineinfo");
  return list;
}

}  // namespace

void set_nvrtc_path(const std::string& path) {
  const std::lock_guard lock(path_mutex);
  given_path = path;
}

std::optional<std::string> nvrtc_objection(int architecture, int driver_version) {
  std::string error;
  const Nvrtc* api = try_nvrtc(error);
  if (api == nullptr) return error;
  if (api->target_for(architecture) == 0) return lacks(architecture);
  if (api->major <= driver_version / 1000) return std::nullopt;
  return concat("a driver for CUDA ", driver_version / 1000, " cannot load the code of NVRTC ", describe_nvrtc(),
                ". Update the driver, or set ANYATTN_NVRTC to an older NVRTC");
}

int compiled_architecture(int architecture) {
  const int target = nvrtc().target_for(architecture);
  if (target == 0) fail<std::runtime_error>(lacks(architecture));
  return target;
}

bool nvrtc_is_older(int version, bool search) {
  if (const std::lock_guard lock(path_mutex); !search && given_path.empty() && environment("ANYATTN_NVRTC").empty())
    return false;
  std::string error;
  const Nvrtc* api = try_nvrtc(error);
  return api != nullptr && api->version() < version;
}

std::string describe_nvrtc() { return concat(nvrtc().major, ".", nvrtc().minor, " (", nvrtc().file, ")"); }

std::string compiler_identity(const CompileOptions& options) {
  std::string identity = concat("NVRTC ", nvrtc().major, ".", nvrtc().minor);
  for (const std::string& option : flags(options)) identity += " " + option;
  return identity;
}

Compiled compile(const std::string& source, const CompileOptions& options) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names, texts, arguments;
  for (const Source& file : kernel_sources()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  const std::vector<std::string> option_list = flags(options);
  arguments.reserve(option_list.size());
  for (const std::string& option : option_list) arguments.push_back(option.c_str());

  Compiled result;
  const auto check = [&](int status) {
    if (status == 0) return;
    fail<std::runtime_error>(compiler_identity(options), " failed with ", api.error_string(status), ":\n",
                             result.report, "\nThe source was:\n", source);
  };
  void* program = nullptr;
  check(api.create(&program, source.c_str(), "kernel.cu", int(names.size()), texts.data(), names.data()));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.destroy);
  const int status = api.compile(program, int(arguments.size()), arguments.data());

  const auto read = [&](auto get_size, auto get) {
    size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  };
  result.report = read(api.log_size, api.log);
  std::erase(result.report, '\0');
  check(status);
  result.cubin = read(api.cubin_size, api.cubin);
  return result;
}

}  // namespace anyattn::cuda
