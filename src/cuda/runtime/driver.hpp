// The CUDA driver, loaded on first use, so that the library builds and loads without CUDA.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace anyattn::cuda {

/// All that planning knows about a card.
struct Card {
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;              // the most that one block may use
  bool slow_float_sums = false;  // whether its tensor cores sum in float32 at half the rate of float16
};

/// The card to plan for: a typical one of `architecture` if that is not 0; else the one at `device_index`, with the
/// instructions and shared memory of ANYATTN_EMULATE_ARCH if that is set.
Card find_card(int device_index, int architecture);

/// The architecture of the card that runs the kernels, whatever is emulated.
int real_architecture(int device_index);

/// Such as "NVIDIA GeForce RTX 4090".
std::string card_name(int device_index);

/// 0 without a driver.
int device_count();

/// Why no kernel can be compiled for the card.
std::optional<std::string> compiler_objection(int device_index);

/// Those that run the stream's kernels: fewer than the card's in a green context.
int usable_multiprocessors(int device_index, void* stream);

/// Its CUDA version, then a line for each card.
std::string describe_driver();

/// Makes a context of the device current while it lives: the thread's own if that is on the device, else the primary
/// one. Threads of an autograd engine may have none.
class ContextScope {
 public:
  explicit ContextScope(int device_index);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  /// Unique within the process, even after the context is destroyed.
  uint64_t id() const { return id_; }

 private:
  bool pushed_ = false;
  unsigned long long id_ = 0;
};

struct Geometry {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int most_shared_bytes = shared_bytes;  // in any launch of the same kernel
};

/// Loads a kernel into the current context, and returns its CUfunction.
void* load_function(const std::string& cubin, const char* name, int shared_bytes);

/// With `overlap`, the kernel may start before the stream's last one ends, and must wait for that one itself.
void launch_function(void* function, const Geometry& geometry, const void* params, void* stream, bool overlap);

/// Fills a CUtensorMap for 16-bit elements, innermost axis first. In shared memory, a box's rows are `swizzle_bytes`
/// apart.
void encode_tensor_map(void* map, void* data, const std::array<uint64_t, 4>& sizes,
                       const std::array<uint64_t, 3>& byte_strides, int box_rows, int box_columns, int swizzle_bytes);

}  // namespace anyattn::cuda
