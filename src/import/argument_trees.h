#pragma once

#include "import/exported.h"
#include "tensor_files/json.h"

namespace fusee::pt2 {

/// A graph's flat arguments or results, and where each one's name goes.
using Leaves = std::vector<std::pair<const Argument*, std::string*>>;

/// Names each leaf by its way through the containers of `forward`'s arguments and results, as in "batch.images.0".
/// Returns the `structure` of an Interface, which docs/format.md describes.
std::string name_leaves(const Json& module, const Leaves& arguments, const Leaves& results);

}  // namespace fusee::pt2
