// What the CUDA runtime finds on this machine.
#pragma once

#include <string>

namespace anyattn::cuda {

/// Lines of "name: value", as anyattn_cuda_status documents.
std::string status();

}  // namespace anyattn::cuda
