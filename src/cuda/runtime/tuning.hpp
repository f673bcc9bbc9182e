// How a tuning comes to differ from the one that the rules give.
#pragma once

#include <charconv>
#include <type_traits>

#include "core/error.hpp"
#include "core/process.hpp"

namespace anyattn::cuda {

/// Applies `variable`'s value, a list such as "warpgroups=3,keys=128". `Tuning` is made by ANYATTN_CONFIG.
template <class Tuning>
void apply_overrides(const char* variable, std::string_view list, Tuning& tuning) {
  while (!list.empty()) {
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

template <class Tuning>
void apply_overrides(const char* variable, Tuning& tuning) {
  apply_overrides(variable, environment(variable), tuning);
}

/// Picks one of the tunings that a back end offers, which are numbered from 1. Any other number keeps the rules' own,
/// so no stored number can lead to a tuning that the back end would not run.
class Choice {
 public:
  /// The variable goes before `stored`. It holds a number, or a list for `apply_overrides`.
  Choice(const char* variable, int stored) : variable_(variable), overrides_(environment(variable)), number_(stored) {
    if (overrides_.empty()) return;
    const char* end = overrides_.data() + overrides_.size();
    is_trial_ = std::from_chars(overrides_.data(), end, number_).ptr == end;
    if (is_trial_)
      overrides_ = {};
    else
      number_ = 0;
  }

  /// Whether the variable holds the number.
  bool is_trial() const { return is_trial_; }
  /// Whether nothing asks for another tuning than the rules give.
  bool is_usual() const { return number_ == 0 && overrides_.empty(); }
  int offers() const { return offers_; }
  int taken() const { return number_ > 0 && number_ <= offers_ ? number_ : 0; }

  /// Offers the `tuning` of each of the rules that `suits`, and gives the one that is picked.
  template <class Tuning, class Rules, class Suits>
  Tuning pick(Tuning usual, const Rules& rules, const Suits& suits) {
    if (number_ == 0 && !is_trial_) return usual;
    offers_ = 0;
    for (const auto& rule : rules) {
      if (suits(rule) && ++offers_ == number_) usual = rule.tuning;
    }
    return usual;
  }

  template <class Tuning>
  void apply_overrides(Tuning& tuning) const {
    cuda::apply_overrides(variable_, overrides_, tuning);
  }

 private:
  const char* variable_;
  std::string_view overrides_;
  int number_, offers_ = 0;
  bool is_trial_ = false;
};

}  // namespace anyattn::cuda
