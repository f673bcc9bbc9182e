#include "core/tensor.hpp"

#include <algorithm>
#include <limits>
#include <ostream>

#include "core/error.hpp"

namespace anyattn {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::absent: return stream << "absent";
    case DType::float32: return stream << "float32";
    case DType::float16: return stream << "float16";
    case DType::bfloat16: return stream << "bfloat16";
    case DType::float64: return stream << "float64";
    case DType::boolean: return stream << "bool";
  }
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Device& device) {
  switch (device.type) {
    case DeviceType::cpu: return stream << "cpu";
    case DeviceType::cuda: return stream << "cuda:" << device.index;
    case DeviceType::other: return stream << "a device that is neither cpu nor cuda";
  }
  return stream;
}

std::string text(const Extents& shape) {
  return concat("(", shape[0], ", ", shape[1], ", ", shape[2], ", ", shape[3], ")");
}

Tensor read_tensor(const char* name, const anyattn_tensor& raw) {
  if (raw.dtype == ANYATTN_ABSENT) fail(name, " is missing: its dtype is ANYATTN_ABSENT");
  if (raw.dtype < 0 || raw.dtype > ANYATTN_BOOL) fail(name, " has the unknown dtype ", raw.dtype);
  if (raw.device_type < 0 || raw.device_type > ANYATTN_DEVICE_OTHER) {
    fail(name, " has the unknown device type ", raw.device_type);
  }
  Tensor tensor{raw.data, DType(raw.dtype), {DeviceType(raw.device_type), raw.device_index}};
  if (tensor.device.type == DeviceType::cpu) tensor.device.index = 0;
  std::copy_n(raw.shape, 4, tensor.shape.begin());
  std::copy_n(raw.strides, 4, tensor.strides.begin());
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > std::numeric_limits<int32_t>::max()) {
      fail(name, " has shape ", text(tensor.shape), ", but every size must be at least 0 and below 2^31");
    }
  }
  return tensor;
}

void check_data(const char* name, const Tensor& tensor) {
  const int64_t element_bytes = size_of(tensor.dtype);  // 0 if the tensor is absent
  if (element_bytes == 0 || tensor.empty()) return;
  if (tensor.data == nullptr) fail(name, " has shape ", text(tensor.shape), " but its data pointer is null");
  if (reinterpret_cast<uintptr_t>(tensor.data) % element_bytes != 0) {
    fail(name, "'s address ", tensor.data, " is not a multiple of the size of ", tensor.dtype);
  }
}

void check_writable(const char* name, const Tensor& tensor) {
  for (size_t axis = 0; axis < 4; ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1 && !tensor.empty()) {
      fail(name, " is written to, so it cannot have stride 0 on axis ", axis, " of size ", tensor.shape[axis]);
    }
  }
}

bool has_aligned_rows(const Tensor& tensor, int alignment) {
  for (size_t axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] * size_of(tensor.dtype) % alignment != 0) return false;
  }
  return tensor.strides[3] == 1 && tensor.shape[3] % 8 == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
}

}  // namespace anyattn
