#pragma once

#include <string>
#include <string_view>

namespace fusee {

/// For the nearest mode, eager's result depends on whether its input is channels-last, which a graph does not say.
/// This gives the operator to call in place of `name` for such an input, or nothing if the layout does not matter.
std::string channels_last_form(std::string_view name);

}  // namespace fusee
