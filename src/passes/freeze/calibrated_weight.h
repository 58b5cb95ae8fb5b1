#pragma once

#include <optional>
#include <vector>

namespace fusee {

/// What calibration has found for the layer that reads a weight.
struct CalibratedWeight {
  /// For each input channel: what its weights are multiplied by, and its activations divided by.
  std::vector<float> factors;
  /// The squared relative error that quantising this layer alone adds to the results, if that was measured.
  std::optional<double> harm;
  bool stays_exact = false;
};

}  // namespace fusee
