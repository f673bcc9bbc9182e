// The disk cache of compiled kernels: one checksummed file each. It never fails a call: an entry that cannot be read
// is a miss, and one that cannot be written is dropped. It keeps the 256 MiB that were used last.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cuda/runtime/nvrtc.hpp"

namespace anyattn::cuda {

/// Empty if the user has none.
std::filesystem::path cache_folder();

/// FNV-1a, in hexadecimal.
std::string checksum(std::string_view bytes);

/// No reader ever sees a part of the file. False if it cannot be written.
bool write_whole(const std::filesystem::path& path, std::string_view bytes);

/// `key` holds everything that decides the kernel.
std::optional<Compiled> read_cached(const std::string& key);
void write_cached(const std::string& key, const Compiled& kernel);

/// The folder. Throws, with the remedy, if nothing can be written there.
std::string describe_cache();

}  // namespace anyattn::cuda
