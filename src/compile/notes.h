#pragma once

#include <unordered_set>

#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// Describes the kernel that stores `root`, or the call-out that `root` is.
Note note_for(const Node& root, const std::unordered_set<const Node*>& stored);

/// For the kernel that gives all of these.
Note note_for(const std::vector<const Node*>& roots, const std::unordered_set<const Node*>& stored);

}  // namespace fusee
