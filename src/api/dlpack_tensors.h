#pragma once

#include "fusee/fusee.h"
#include "runtime/call.h"

namespace fusee {

/// Throws BadInput, with the input's `name`, for a tensor that Fusee cannot read.
TensorView from_dlpack(const DLTensor& tensor, std::string_view name);
/// It points into `view`.
DLTensor to_dlpack(const TensorView& view);

}  // namespace fusee
