#pragma once

#include <string>

namespace fusee {

/// Whether a pattern of `keep_exact`, with a shell's wildcards, matches a weight's dotted name or its last
/// parts. So it does not matter how many modules wrap the model.
bool matches_name(const std::string& pattern, const std::string& name);

/// Tells the user of a pattern that matches nothing. `example` is a parameter's name, or empty if there is none.
std::string describe_unmatched(const std::string& pattern, const std::string& example);

}  // namespace fusee
