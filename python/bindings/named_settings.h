#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "generate/named_settings.h"

namespace fusee {

/// From pairs of a name and a list of numbers.
inline std::vector<generate::NamedSetting> named_settings_in(nanobind::handle pairs) {
  std::vector<generate::NamedSetting> settings;
  for (const nanobind::handle pair : pairs)
    settings.push_back({nanobind::cast<std::string>(pair[0]), nanobind::cast<std::vector<double>>(pair[1])});
  return settings;
}

}  // namespace fusee
