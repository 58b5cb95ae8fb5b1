#pragma once

#include <functional>
#include <string>

namespace fusee {

/// The items' texts, separated by commas.
template <class Range, class Spell = std::identity>
std::string join(const Range& items, Spell spell = {}) {
  std::string text;
  const char* separator = "";
  for (const auto& item : items) {
    text += separator;
    text += std::invoke(spell, item);
    separator = ", ";
  }
  return text;
}

}  // namespace fusee
