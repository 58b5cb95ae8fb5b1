#pragma once

#include <functional>

#include "format/description.h"
#include "tensor_files/tensor_files.h"

namespace fusee {

/// One call of a model, for calibration.
struct Example {
  /// What errors call it.
  std::string name;
  /// Gives the tensors, named as the interface's inputs are.
  std::function<NamedTensors(const Interface&)> read;
};

}  // namespace fusee
