// Typed parts of a kernel's Config.
#pragma once

#include <type_traits>

#include "core/tensor.hpp"

namespace anyattn::cuda {

struct ConfigField {
  enum class Type { integer, boolean, dtype };
  template <class T>
  static constexpr Type kTypeOf = std::is_same_v<T, DType>  ? Type::dtype
                                  : std::is_same_v<T, bool> ? Type::boolean
                                                            : Type::integer;

  const char* name;  // null after a part's last field
  Type type;
};

}  // namespace anyattn::cuda

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names
#define ANYATTN_DECLARE_FIELD(type, name, example) type name;
#define ANYATTN_DESCRIBE_FIELD(type, name, example) {#name, cuda::ConfigField::kTypeOf<type>},
#define ANYATTN_VISIT_FIELD(type, name, example) f(#name, name);

/// A struct with the fields of a list in a params.hpp. `visit(f)` calls f(name, field) for each.
#define ANYATTN_CONFIG(Name, FIELDS)                                                                    \
  struct Name {                                                                                         \
    FIELDS(ANYATTN_DECLARE_FIELD)                                                                       \
    [[maybe_unused]] static constexpr cuda::ConfigField kFields[] = {FIELDS(ANYATTN_DESCRIBE_FIELD){}}; \
    template <class Visitor>                                                                            \
    void visit(const Visitor& f) {                                                                      \
      FIELDS(ANYATTN_VISIT_FIELD)                                                                       \
    }                                                                                                   \
  }
// NOLINTEND(bugprone-macro-parentheses)
