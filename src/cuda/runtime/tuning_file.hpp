// What `anyattn tune` measured on a card: a text file beside the kernel cache, which a process reads once.
//
// Its first line is the checksum of the rest, the second is the file's own name, and each further one is a TunedCall.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace anyattn::cuda {

struct TunedCall {
  std::string kind;              // all but the sizes
  std::array<int64_t, 3> sizes;  // batch times heads, queries, keys
  int forward, backward;         // for Choice
  bool pays;                     // whether its precision beat every higher one
  std::string faster_torch;      // the version of torch whose attention beat it, or "-"
};

struct TuningFile {
  std::filesystem::path path;  // empty if the user has no cache folder
  int architecture;            // the one planned for
  std::vector<TunedCall> calls;
  std::string fault;  // a line that says why it is ignored
};

/// The first use reads every card's file, and prints the faults.
const TuningFile& tuning_file(int device_index);

/// A line of "name: value" for each card.
std::string describe_tuning_files();

}  // namespace anyattn::cuda
