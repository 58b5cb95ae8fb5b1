#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Has what follows from frozen weights alone, such as a batch norm's factors, computed once, as new inputs. A value
/// that takes many more bytes than its sources stays where it is.
int fold_weights(Graph& graph, const Freezing& freezing);

}  // namespace fusee
