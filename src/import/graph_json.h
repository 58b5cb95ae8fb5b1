#pragma once

#include "import/exported.h"
#include "tensor_files/json.h"

namespace fusee::pt2 {

Graph read_graph(const Json& graph, int depth = 0);
TensorMeta read_tensor_meta(const Json& meta);

/// The one member of what the schema calls a union.
const Json::object_t::value_type& choice_in(const Json& value);

}  // namespace fusee::pt2
