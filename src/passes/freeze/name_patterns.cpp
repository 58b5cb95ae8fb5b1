#include "passes/freeze/name_patterns.h"

#include <fmt/core.h>
#include <fnmatch.h>

namespace fusee {

bool matches_name(const std::string& pattern, const std::string& name) {
  // With the leading dot, "*.router.weight" also matches a router at the top of the model.
  const std::string dotted = '.' + name;
  return fnmatch(pattern.c_str(), dotted.c_str(), 0) == 0 || fnmatch(("*." + pattern).c_str(), dotted.c_str(), 0) == 0;
}

std::string describe_unmatched(const std::string& pattern, const std::string& example) {
  return fmt::format("the pattern '{}' of keep_exact matches no parameter{}", pattern,
                     example.empty() ? "" : fmt::format(". It must match to the end of a name, such as '{}'", example));
}

}  // namespace fusee
