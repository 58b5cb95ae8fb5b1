// Holds a call's inputs against what a model takes. Errors are BadInput.
#pragma once

#include "format/description.h"
#include "runtime/call.h"

namespace fusee {

/// Where the one of this name is among them. `role` is "input" or "output".
size_t position_of(const std::vector<Port>& ports, std::string_view name, std::string_view role);

/// The values of the interface's sizes, from one tensor for each input. Those that are missing are listed all at once.
std::vector<int64_t> sizes_for(const Interface& interface, std::span<const std::optional<TensorView>> inputs);

/// As in "f32[x.shape[0], 384]".
std::string describe_type(const Type& type, const Interface& interface);

}  // namespace fusee
