#pragma once

#include <map>
#include <string>

#include "passes/freeze/calibrated_weight.h"

namespace fusee {

/// What example calls have shown about a model. It holds for all of the model's graphs.
struct Calibration {
  /// By the weights' names.
  std::map<std::string, CalibratedWeight> weights;
  /// What quantising still changes in the worst result, relative to its norm, if that was measured.
  std::optional<double> error;
};

/// The names of each of a graph's inputs. It has several if it is tied, or if several layers share the graph.
using InputNames = std::map<size_t, std::vector<std::string>>;

/// As `Freezing::calibrated` takes it.
std::map<size_t, CalibratedWeight> by_input(const Calibration& calibration, const InputNames& names);

}  // namespace fusee
