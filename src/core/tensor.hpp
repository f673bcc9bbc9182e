// Strided views of the caller's memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>

#include "anyattn/anyattn.h"

namespace anyattn {

enum class DType { absent, float32, float16, bfloat16, float64, boolean };
enum class DeviceType { cpu, cuda, other };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::float64: return 8;
    case DType::float32: return 4;
    case DType::float16:
    case DType::bfloat16: return 2;
    case DType::boolean: return 1;
    default: return 0;
  }
}

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;
  bool operator==(const Device&) const = default;
};

using Extents = std::array<int64_t, 4>;

/// A view with axes (batch, heads, tokens, channels). Strides count elements.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::absent;
  Device device;
  Extents shape{};
  Extents strides{};

  bool present() const { return dtype != DType::absent; }
  bool empty() const { return shape[0] == 0 || shape[1] == 0 || shape[2] == 0 || shape[3] == 0; }

  /// The address of a token's first channel.
  std::byte* row(int64_t batch, int64_t head, int64_t token) const {
    return static_cast<std::byte*>(data) +
           (batch * strides[0] + head * strides[1] + token * strides[2]) * size_of(dtype);
  }
};

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Device& device);
std::string text(const Extents& shape);

/// These three throw InvalidArgument, with the name.
Tensor read_tensor(const char* name, const anyattn_tensor& raw);
void check_data(const char* name, const Tensor& tensor);
void check_writable(const char* name, const Tensor& tensor);

/// Whether a tensor has adjacent channels, a multiple of 8 of them, and rows that start at
/// multiples of `alignment` bytes.
bool has_aligned_rows(const Tensor& tensor, int alignment);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace anyattn
