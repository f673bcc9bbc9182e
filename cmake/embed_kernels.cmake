# Writes OUTPUT, a C++ file that holds every kernel source under KERNELS and the headers put in GENERATED here.
# Run with cmake -P.

# wgmma names each of its N / 2 result registers, which no C++ construct can spell out. For each N the list holds: N,
# the results' placeholders, the seven placeholders after them, and a macro that applies another to each index.
set(macros "")
set(operands "#define ANYATTN_FOR_EACH_WGMMA_WIDTH(X)")
foreach(width RANGE 8 256 8)
  math(EXPR count "${width} / 2")
  math(EXPR last "${count} - 1")
  math(EXPR last_input "${count} + 6")
  set(results "")
  set(constraints "")
  set(inputs "")
  foreach(i RANGE ${last})
    list(APPEND results "%${i}")
    list(APPEND constraints "F(${i})")
  endforeach()
  foreach(i RANGE ${count} ${last_input})
    string(APPEND inputs ", \"%${i}\"")
  endforeach()
  list(JOIN results "," results)
  list(JOIN constraints ", " constraints)
  string(APPEND macros "#define ANYATTN_EACH_OF_${count}(F) ${constraints}\n")
  string(APPEND operands " \\\n  X(${width}, \"${results}\"${inputs}, ANYATTN_EACH_OF_${count})")
endforeach()
file(WRITE "${GENERATED}/wgmma_operands.cuh" "${macros}${operands}\n")

file(COPY "${KERNELS}/../../attention/dropout.hpp" "${KERNELS}/../../attention/mask_steps.hpp"
     "${KERNELS}/../../attention/thresholds.hpp" DESTINATION "${GENERATED}/attention")

set(arrays "")
set(table "")
foreach(root IN ITEMS "${KERNELS}" "${GENERATED}")
  file(GLOB_RECURSE names RELATIVE "${root}" "${root}/*.cuh" "${root}/*.hpp")
  foreach(name IN LISTS names)
    file(READ "${root}/${name}" bytes HEX)
    # Characters, because MSVC limits a string literal's length, and a number over 127 is no signed char.
    string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
    string(MAKE_C_IDENTIFIER "${name}" identifier)
    string(APPEND arrays "const char ${identifier}[] = {${bytes}0};\n")
    string(APPEND table "{\"${name}\", ${identifier}},\n")
  endforeach()
endforeach()
string(SHA256 digest "${arrays}")

file(WRITE "${OUTPUT}" "#include \"cuda/runtime/sources.hpp\"
namespace anyattn::cuda {
namespace {
${arrays}const Source kSources[] = {
${table}};
}
std::span<const Source> kernel_sources() { return kSources; }
const char* kernel_sources_digest() { return \"${digest}\"; }
}
")
