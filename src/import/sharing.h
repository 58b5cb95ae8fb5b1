// Operators that give their operand's storage in eager, or else a copy, as its dtype and strides have it. That shows
// once either is written.
#pragma once

#include "import/scope.h"

namespace fusee::pt2 {

/// `to`, `type_as`, `contiguous` and the like.
bool is_conversion(std::string_view name);
bool conversion_copies(const Node& node, Scope& scope);

/// False for any operator that is not `reshape` or one like it.
bool reshape_copies(const Node& node, Scope& scope);

}  // namespace fusee::pt2
