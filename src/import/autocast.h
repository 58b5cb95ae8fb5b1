#pragma once

#include "dispatch/schema.h"
#include "import/scope.h"

namespace fusee::pt2 {

/// Makes the casts that autocast made of an operator's operands, which an exported graph does not show. Autocast's
/// rules differ between devices and releases, but the dtype that the archive declares for the result tells which one
/// applied. Without autocast, this changes no result.
void cast_as_autocast_did(const Node& node, const Scope& scope, const Schema& schema, Value& argument);

}  // namespace fusee::pt2
