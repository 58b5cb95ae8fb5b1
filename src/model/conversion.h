#pragma once

#include "format/description.h"
#include "runtime/call.h"

namespace fusee {

/// If an input has integers or bools of another dtype than its port, this points it at a converted copy, which it
/// returns. Throws BadInput if a value does not fit. Any other input stays as it is.
std::shared_ptr<void> convert_integers(const Port& port, TensorView& input);

}  // namespace fusee
