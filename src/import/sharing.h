// Operators whose behaviour in eager depends on their operand's strides. Most give either its storage or a copy, which
// shows once one of them is written.
#pragma once

#include "dispatch/registry.h"
#include "import/scope.h"

namespace fusee::pt2 {

/// `to`, `type_as`, `contiguous` and the like.
bool is_conversion(std::string_view name);
bool conversion_copies(const Node& node, Scope& scope);

/// False for any operator that is not `reshape` or one like it.
bool reshape_copies(const Node& node, Scope& scope);

/// The operator to call for a node, given the layout of its first operand in eager. Null if there is none.
const Operator* operator_for(const Node& node, Scope& scope);

}  // namespace fusee::pt2
