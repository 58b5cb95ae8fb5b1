#pragma once

#include "import/exported.h"

namespace fusee::pt2 {

/// Removes what PyTorch asserts about strides and offsets that depend on data. They are those of eager's memory, so a
/// program neither has nor needs them.
void drop_layout_assertions(Graph& graph);

}  // namespace fusee::pt2
