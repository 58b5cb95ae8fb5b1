#pragma once

#include "dispatch/recording.h"
#include "import/importer.h"
#include "import/scope.h"

namespace fusee::pt2 {

/// Whether the name is of a user's operator.
bool is_custom(std::string_view name);

/// Records a call-out to the kernel that the runtime will be given.
Tensors call_custom(const Node& node, Scope& scope, Recording& recording, CustomOperators& custom);

}  // namespace fusee::pt2
