#include "core/process.hpp"

#include <algorithm>
#include <cstdlib>
#include <thread>

#if defined(_WIN32)
#include <windows.h>

#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "core/paths.hpp"
#else
#include <sched.h>
#include <unistd.h>
#endif

namespace anyattn {

#if defined(_WIN32)

int process_id() { return int(GetCurrentProcessId()); }

// getenv would give a local code page, and miss what a host with another C runtime has set.
std::string_view environment(const char* name) {
  const std::wstring wide_name(name, name + std::strlen(name));
  std::wstring value;
  DWORD length = 0;
  while ((length = GetEnvironmentVariableW(wide_name.c_str(), value.data(), DWORD(value.size()))) > value.size()) {
    value.resize(length);
  }
  if (length == 0) return "";
  value.resize(length);

  struct Seen {
    std::mutex mutex;
    std::set<std::string> values;
  };
  Seen& seen = per_process<Seen>();
  const std::lock_guard lock(seen.mutex);
  return *seen.values.insert(to_utf8(value)).first;
}

#else

int process_id() { return getpid(); }

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

#endif

int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#elif defined(_WIN32)
  // A mask covers one group of 64 processors, so only one that was narrowed counts.
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) && allowed != 0 && allowed != present) {
    return std::popcount(allowed);
  }
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

}  // namespace anyattn
