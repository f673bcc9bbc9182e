#include "cuda/runtime/driver.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/shared_library.hpp"

namespace anyattn::cuda {
namespace {

// The few types and constants of the driver's ABI that are used here.
using Status = int;
constexpr int kMultiprocessorCount = 16, kComputeMajor = 75, kComputeMinor = 76, kMaxSharedBytes = 97;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kTensorMapUint16 = 1, kL2Promotion128 = 2;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct DeviceResource {
  static constexpr int kMultiprocessors = 1;
  int type;
  char padding[92];
  unsigned multiprocessors;
  char rest[412];  // more than any driver has written
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

class Driver {
 public:
  int version = 0, count = 0;
  Status (*current_context)(void**) = nullptr;
  Status (*context_device)(int*) = nullptr;
  Status (*context_id)(void*, unsigned long long*) = nullptr;
  Status (*retain_primary_context)(void**, int) = nullptr;
  Status (*push_context)(void*) = nullptr;
  Status (*pop_context)(void**) = nullptr;
  Status (*load_module)(void**, const void*) = nullptr;
  Status (*module_function)(void**, void*, const char*) = nullptr;
  Status (*set_function_attribute)(void*, int, int) = nullptr;
  Status (*launch)(const LaunchConfig*, void*, const void**, void**) = nullptr;
  Status (*encode_tiled)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                         const uint32_t*, int, int, int, int) = nullptr;

  // These three came with green contexts, and are null in earlier drivers.
  Status (*stream_green_context)(void*, void**) = nullptr;
  Status (*green_context_resource)(void*, DeviceResource*, int) = nullptr;
  Status (*context_resource)(void*, DeviceResource*, int) = nullptr;

  struct DeviceState {
    int handle = 0;
    Card card{};
    char name[128] = {};
    std::atomic<void*> primary_context{nullptr};
  };

  Driver() {
#if defined(_WIN32)
    const SharedLibrary library("nvcuda.dll");
#else
    const SharedLibrary library("libcuda.so.1");
#endif
    const char* remedy = "Install an NVIDIA driver of version 525 or newer";
    if (!library.loaded()) fail<std::runtime_error>("cannot load the CUDA driver (", library.error(), "). ", remedy);
    Status (*init)(unsigned) = nullptr;
    Status (*count_devices)(int*) = nullptr;
    Status (*get_device)(int*, int) = nullptr;
    Status (*device_attribute)(int*, int, int) = nullptr;
    Status (*device_name)(char*, int, int) = nullptr;
    Status (*get_version)(int*) = nullptr;
    library.bind(get_version, "cuDriverGetVersion", remedy);
    library.bind(init, "cuInit", remedy);
    library.bind(count_devices, "cuDeviceGetCount", remedy);
    library.bind(get_device, "cuDeviceGet", remedy);
    library.bind(device_attribute, "cuDeviceGetAttribute", remedy);
    library.bind(device_name, "cuDeviceGetName", remedy);
    library.bind(error_string_, "cuGetErrorString", remedy);
    library.bind(current_context, "cuCtxGetCurrent", remedy);
    library.bind(context_device, "cuCtxGetDevice", remedy);
    library.bind(context_id, "cuCtxGetId", remedy);
    library.bind(retain_primary_context, "cuDevicePrimaryCtxRetain", remedy);
    library.bind(push_context, "cuCtxPushCurrent_v2", remedy);
    library.bind(pop_context, "cuCtxPopCurrent_v2", remedy);
    library.bind(load_module, "cuModuleLoadData", remedy);
    library.bind(module_function, "cuModuleGetFunction", remedy);
    library.bind(set_function_attribute, "cuFuncSetAttribute", remedy);
    library.bind(launch, "cuLaunchKernelEx", remedy);
    library.bind(encode_tiled, "cuTensorMapEncodeTiled", remedy);

    check(get_version(&version), "give its version");
    if (version >= 12040) {
      library.bind(stream_green_context, "cuStreamGetGreenCtx", remedy);
      library.bind(green_context_resource, "cuGreenCtxGetDevResource", remedy);
      library.bind(context_resource, "cuCtxGetDevResource", remedy);
    }
    check(init(0), "start");
    check(count_devices(&count), "count its devices");
    devices_ = std::vector<DeviceState>(count);
    for (int index = 0; index < count; ++index) {
      DeviceState& state = devices_[index];
      check(get_device(&state.handle, index), "open a device");
      check(device_name(state.name, sizeof state.name - 1, state.handle), "name a device");
      const auto attribute = [&](int which) {
        int value = 0;
        check(device_attribute(&value, which, state.handle), "describe a device");
        return value;
      };
      state.card = {10 * attribute(kComputeMajor) + attribute(kComputeMinor), attribute(kMultiprocessorCount),
                    attribute(kMaxSharedBytes), std::string_view(state.name).find("GeForce") != std::string_view::npos};
    }
  }

  DeviceState& device(int index) {
    if (index < 0 || size_t(index) >= devices_.size()) {
      fail("the tensors are on cuda:", index, " but the driver sees ", devices_.size(), " devices");
    }
    return devices_[index];
  }

  void check(Status status, const char* action, const char* remedy = "") const {
    if (status == 0) return;
    const char* text = nullptr;
    error_string_(status, &text);
    fail<std::runtime_error>("the CUDA driver failed to ", action, ": ", text != nullptr ? text : "unknown error", " (",
                             status, ")", remedy);
  }

 private:
  Status (*error_string_)(Status, const char**) = nullptr;
  std::vector<DeviceState> devices_;
};

Driver& driver() {
  static Driver* const instance = new Driver;  // outlives every thread that may still launch at exit
  return *instance;
}

Card typical_card(std::string_view architecture, const char* source) {
  constexpr std::pair<std::string_view, Card> kCards[] = {
      {"75", {75, 40, 64 * 1024}},           // T4
      {"80", {80, 108, 163 * 1024}},         // A100
      {"86", {86, 28, 99 * 1024, true}},     // RTX 3060
      {"89", {89, 128, 99 * 1024, true}},    // RTX 4090
      {"90", {90, 132, 227 * 1024}},         // H100
      {"120", {120, 170, 99 * 1024, true}},  // RTX 5090
  };
  for (const auto& [name, card] : kCards) {
    if (name == architecture) return card;
  }
  fail(source, " is ", architecture, "; it must be 75, 80, 86, 89, 90 or 120");
}

}  // namespace

Card find_card(int device_index, int architecture) {
  if (architecture != 0) return typical_card(concat(architecture), "the architecture");
  const Card real = driver().device(device_index).card;
  const std::string_view emulated = environment("ANYATTN_EMULATE_ARCH");
  if (emulated.empty()) return real;
  const Card card = typical_card(emulated, "ANYATTN_EMULATE_ARCH");
  // The kernels for sm_120 use nothing that sm_90 lacks; those for sm_90 run on nothing else.
  const bool runs =
      card.architecture == 90 ? real.architecture == 90 : std::min(card.architecture, 90) <= real.architecture;
  if (!runs || card.shared_bytes > real.shared_bytes) {
    fail("ANYATTN_EMULATE_ARCH is ", emulated, ", but this sm_", real.architecture,
         " card lacks that one's instructions or shared memory; unset it");
  }
  return {card.architecture, real.multiprocessors, card.shared_bytes, card.slow_float_sums};
}

int real_architecture(int device_index) { return driver().device(device_index).card.architecture; }

std::string card_name(int device_index) { return driver().device(device_index).name; }

int device_count() try { return driver().count; } catch (const std::runtime_error&) {
  return 0;
}

std::optional<std::string> compiler_objection(int device_index) {
  return nvrtc_objection(real_architecture(device_index), driver().version);
}

int usable_multiprocessors(int device_index, void* stream) {
  Driver& cuda = driver();
  const int all = cuda.device(device_index).card.multiprocessors;
  if (cuda.context_resource == nullptr) return all;
  const ContextScope scope(device_index);
  void* context = nullptr;
  DeviceResource resource{};
  if (cuda.stream_green_context(stream, &context) == 0 && context != nullptr) {
    cuda.green_context_resource(context, &resource, DeviceResource::kMultiprocessors);
  } else if (cuda.current_context(&context) == 0) {
    cuda.context_resource(context, &resource, DeviceResource::kMultiprocessors);
  }
  return resource.multiprocessors > 0 ? int(resource.multiprocessors) : all;  // 0 where the card cannot be divided
}

std::string describe_driver() {
  std::string text = concat("CUDA ", driver().version / 1000, ".", driver().version % 1000 / 10);
  for (int index = 0; index < driver().count; ++index) {
    const Card card = find_card(index, 0);
    text += concat("\ncuda:", index, ": sm_", card.architecture,
                   card.architecture != real_architecture(index) ? " (emulated)" : "", ", ", card.multiprocessors,
                   " multiprocessors, ", card.shared_bytes / 1024, " KiB of shared memory");
  }
  return text;
}

ContextScope::ContextScope(int device_index) {
  Driver& cuda = driver();
  Driver::DeviceState& device = cuda.device(device_index);
  void* context = nullptr;
  int current_device = -1;
  cuda.check(cuda.current_context(&context), "name the current context");
  if (context != nullptr) cuda.check(cuda.context_device(&current_device), "name the current device");
  const bool switching = current_device != device.handle;
  if (switching) {
    context = device.primary_context;
    if (context == nullptr) cuda.check(cuda.retain_primary_context(&context, device.handle), "open a context");
    device.primary_context = context;
  }
  cuda.check(cuda.context_id(context, &id_), "identify the context");
  if (switching) cuda.check(cuda.push_context(context), "switch context");
  pushed_ = switching;
}

ContextScope::~ContextScope() {
  void* context = nullptr;
  if (pushed_) driver().pop_context(&context);
}

void* load_function(const std::string& cubin, const char* name, int shared_bytes) {
  Driver& cuda = driver();
  void* module = nullptr;
  void* function = nullptr;
  cuda.check(cuda.load_module(&module, cubin.data()), "load a kernel");
  cuda.check(cuda.module_function(&function, module, name), "find a kernel");
  cuda.check(cuda.set_function_attribute(function, kMaxDynamicSharedBytes, shared_bytes), "reserve shared memory");
  return function;
}

void launch_function(void* function, const Geometry& geometry, const void* params, void* stream, bool overlap) {
  LaunchAttribute attribute{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{.grid = {unsigned(geometry.blocks), 1, 1},
                            .block = {unsigned(geometry.threads), 1, 1},
                            .shared_bytes = unsigned(geometry.shared_bytes),
                            .stream = stream,
                            .attributes = &attribute,
                            .attribute_count = overlap ? 1U : 0U};
  driver().check(driver().launch(&config, function, &params, nullptr), "launch a kernel");
}

void encode_tensor_map(void* map, void* data, const std::array<uint64_t, 4>& sizes,
                       const std::array<uint64_t, 3>& byte_strides, int box_rows, int box_columns, int swizzle_bytes) {
  const uint32_t box[4] = {uint32_t(box_columns), uint32_t(box_rows), 1, 1};
  const uint32_t steps[4] = {1, 1, 1, 1};
  const int swizzle = swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
  driver().check(driver().encode_tiled(map, kTensorMapUint16, 4, data, sizes.data(), byte_strides.data(), box, steps,
                                       /*interleave=*/0, swizzle, kL2Promotion128, /*fill with zeros*/ 0),
                 "describe a tensor to TMA");
}

}  // namespace anyattn::cuda
