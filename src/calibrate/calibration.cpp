#include "calibrate/calibration.h"

namespace fusee {

std::map<size_t, CalibratedWeight> by_input(const Calibration& calibration, const InputNames& names) {
  std::map<size_t, CalibratedWeight> found;
  for (const auto& [input, own] : names)
    for (const std::string& name : own)
      if (const auto weight = calibration.weights.find(name); weight != calibration.weights.end())
        found.try_emplace(input, weight->second);
  return found;
}

}  // namespace fusee
