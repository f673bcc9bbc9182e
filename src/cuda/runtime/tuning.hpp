// Lets the environment override a tuning, which is how tools/tune.py tries others.
#pragma once

#include <charconv>
#include <type_traits>

#include "core/error.hpp"
#include "core/process.hpp"

namespace anyattn::cuda {

/// Applies a list such as "warpgroups=3,keys=128". `Tuning` is made by ANYATTN_CONFIG.
template <class Tuning>
void apply_overrides(const char* variable, Tuning& tuning) {
  for (std::string_view list = environment(variable); !list.empty();) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(item.size() + 1, list.size()));
    const std::string_view name = item.substr(0, item.find('='));
    const char* end = item.data() + item.size();
    int value = -1;
    const bool parsed = name != item && std::from_chars(item.data() + name.size() + 1, end, value).ptr == end;
    bool known = false;
    tuning.visit([&](const char* field_name, auto& field) {
      if (name != field_name) return;
      field = std::remove_reference_t<decltype(field)>(value);
      known = true;
    });
    if (!parsed || !known || value < 0) fail(variable, " holds \"", item, "\", which is no field=number of the tuning");
  }
}

}  // namespace anyattn::cuda
