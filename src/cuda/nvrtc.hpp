#pragma once
#include <string>
namespace anyattn::cuda { void set_nvrtc_path(const std::string& path); }
