#pragma once

#include <set>

#include "core/handle.h"
#include "graph/graph.h"

namespace fusee {

struct UserPass {
  std::string name;
  /// Returns its number of rewrites. Empty for a pattern, which is applied while recording and only has its name here.
  std::function<int(Graph&)> run;
};

/// Has every later compile run the pass, after the graph is first simplified and before anything is recognised in it.
/// Its name gets a counter and a switch. Throws if the name is taken. Several threads may run a pass at once.
Handle add_pass(std::string name, std::function<int(Graph&)> run);

/// Those in force, in the order in which they were added.
std::vector<std::shared_ptr<const UserPass>> user_passes();

/// Those that were removed too, since the options of a model that compiles again may still name them.
std::set<std::string> user_pass_names();

}  // namespace fusee
