#include "core/tensor.hpp"

#include <ostream>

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

}  // namespace anyattn
