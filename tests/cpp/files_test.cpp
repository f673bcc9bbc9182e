// The kernel cache and the loading of libraries, in a folder whose name no single code page can spell.
#include <gtest/gtest.h>

#include <fstream>
#include <thread>

#include "call.hpp"
#include "core/paths.hpp"
#include "core/process.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/shared_library.hpp"
#include "system.hpp"

namespace anyattn::test {
namespace {

namespace fs = std::filesystem;
using testing::IsSubstring;

template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

class Files : public testing::Test {
 protected:
  Files() { fs::create_directories(folder); }
  ~Files() override {
    std::error_code ignored;  // Windows keeps the file of a loaded library
    fs::remove_all(folder, ignored);
  }

  /// Gives the copy's path.
  std::string copy_here(const fs::path& library, const fs::path& name) const {
    fs::copy_file(library, folder / name);
    return to_utf8(folder / name);
  }
  std::vector<fs::path> entries() const { return {fs::directory_iterator(cache), fs::directory_iterator()}; }

  const fs::path folder =
      fs::temp_directory_path() / to_path(concat("anyattn Zoë 注意 🙂 ", std::random_device()()));
  const fs::path cache = folder / "new" / "cache";
  const Variable chosen{"ANYATTN_CACHE_DIR", to_utf8(cache)};
};

TEST_F(Files, TheCacheIsInTheUsersFolderUnlessOneIsChosen) {
  EXPECT_EQ(cuda::describe_cache(), to_utf8(cache));
  EXPECT_TRUE(entries().empty());
  const Variable unchosen("ANYATTN_CACHE_DIR", "");
#if defined(_WIN32)
  const Variable local("LOCALAPPDATA", to_utf8(folder));
  EXPECT_EQ(cuda::describe_cache(), to_utf8(folder / "anyattn"));
#else
  const Variable home("HOME", folder);
  const Variable xdg("XDG_CACHE_HOME", folder);
  EXPECT_EQ(cuda::describe_cache(), folder / "anyattn");
  const Variable no_xdg("XDG_CACHE_HOME", "");
  EXPECT_EQ(cuda::describe_cache(), folder / ".cache" / "anyattn");
#endif
}

TEST_F(Files, AnEntryKeepsEveryByteAndCanBeReplaced) {
  std::string cubin = "\r\n";
  for (int byte = 0; byte < 256; ++byte) cubin += char(byte);
  EXPECT_FALSE(cuda::read_cached("key"));
  for (const char* report : {"first\n", "second\n"}) {
    cuda::write_cached("key", {cubin, report});
    const cuda::Compiled entry = cuda::read_cached("key").value();
    EXPECT_EQ(entry.cubin, cubin);
    EXPECT_EQ(entry.report, report);
  }
  EXPECT_FALSE(cuda::read_cached("other key"));
  EXPECT_EQ(entries().size(), 1U);
}

TEST_F(Files, ADamagedEntryIsAMiss) {
  cuda::write_cached("key", {"cubin", "report"});
  const fs::path entry = entries().at(0);
  for (const uintmax_t size : {fs::file_size(entry) - 1, uintmax_t{3}, uintmax_t{0}}) {
    fs::resize_file(entry, size);
    EXPECT_FALSE(cuda::read_cached("key")) << size;
  }
}

TEST_F(Files, RivalWritersLeaveOneWholeEntry) {
  std::vector<std::thread> rivals;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    rivals.emplace_back([letter] {
      for (int repeat = 0; repeat < 20; ++repeat) {
        cuda::write_cached("key", {std::string(50000, letter), std::string(1, letter)});
        EXPECT_NO_THROW(cuda::describe_cache());
        const auto entry = cuda::read_cached("key");
        EXPECT_TRUE(!entry || entry->cubin == std::string(50000, entry->report.at(0)));
      }
    });
  }
  for (std::thread& rival : rivals) rival.join();
  EXPECT_TRUE(cuda::read_cached("key"));
  EXPECT_EQ(entries().size(), 1U);
}

TEST_F(Files, ACacheThatCannotBeWrittenFailsOnlyItsDescription) {
  std::ofstream(cache.parent_path()) << "a file, where a folder should be";
  cuda::write_cached("key", {"cubin", "report"});
  EXPECT_FALSE(cuda::read_cached("key"));
  EXPECT_PRED_FORMAT2(IsSubstring, "cannot write to \"" + to_utf8(cache), error_of(cuda::describe_cache));
}

TEST_F(Files, ALibraryThatCannotBeLoadedIsNamed) {
  std::ofstream(folder / "text.dll") << "no library";
  for (const std::string& name : {to_utf8(folder / "text.dll"), to_utf8(folder / "absent.dll"), concat("absent.dll")}) {
    const cuda::SharedLibrary library(name);
    EXPECT_FALSE(library.loaded());
    EXPECT_PRED_FORMAT2(IsSubstring, name + ": ", library.error());
    EXPECT_EQ(library.error().find_first_of("\r\n%"), std::string::npos) << library.error();
  }
}

#if defined(_WIN32)
TEST_F(Files, ALibraryIsFoundOnThePathButNotInTheCurrentFolder) {
  copy_here(MOCK_NVRTC, "on_path.dll");
  const fs::path before = fs::current_path();
  fs::current_path(folder);
  EXPECT_FALSE(cuda::SharedLibrary("on_path.dll").loaded());
  fs::current_path(before);
  const Variable path("PATH", concat(environment("PATH"), ";", to_utf8(folder)));
  EXPECT_TRUE(cuda::SharedLibrary("on_path.dll").loaded());
}

TEST_F(Files, ALibraryLoadsByARelativePathWithForwardSlashes) {
  copy_here(MOCK_NVRTC, "relative.dll");
  const fs::path before = fs::current_path();
  fs::current_path(folder.parent_path());
  EXPECT_TRUE(cuda::SharedLibrary(to_utf8(folder.filename()) + "/relative.dll").loaded());
  fs::current_path(before);
}
#endif

// One test, because a process keeps the first NVRTC that loads.
TEST_F(Files, NvrtcLoadsWithItsBuiltinsAndFillsTheCache) {
  const TestCall call(ANYATTN_BFLOAT16, {.queries = 256, .keys = 256, .head_size = 64});
  anyattn_problem problem = call.problem();
  problem.query.device_type = problem.key.device_type = problem.value.device_type = ANYATTN_DEVICE_CUDA;
  const auto compile = [&] {
    const char* report = nullptr;
    return std::string(anyattn_compile(&problem, 86, &report) == ANYATTN_OK ? report : anyattn_last_error());
  };
  {
    const Variable absent("ANYATTN_NVRTC", to_utf8(folder / "absent"));
    EXPECT_PRED_FORMAT2(IsSubstring, "cannot load NVRTC (" + to_utf8(folder / "absent"), compile());
  }
  const std::string nvrtc = copy_here(MOCK_NVRTC, "nvrtc.dll");
  const std::string builtins = copy_here(MOCK_BUILTINS, fs::path(MOCK_BUILTINS).filename());
  const Variable unforced("ANYATTN_NVRTC", "");
  ASSERT_EQ(anyattn_set_nvrtc_path(nvrtc.c_str()), ANYATTN_OK);
  const std::string report = compile();
  EXPECT_PRED_FORMAT2(IsSubstring, "compilation 1", report);
  EXPECT_EQ(cuda::describe_nvrtc(), "12.8 (" + nvrtc + ")");
  EXPECT_EQ(compile(), report);
  fs::remove_all(cache);
  EXPECT_NE(compile(), report);

  const cuda::SharedLibrary library(builtins);
  int (*function)() = nullptr;
  library.bind(function, "answer", "");
  EXPECT_EQ(function(), 42);
  EXPECT_EQ(error_of([&] { library.bind(function, "question", "Ask"); }), builtins + " has no function question. Ask");
}

}  // namespace
}  // namespace anyattn::test
