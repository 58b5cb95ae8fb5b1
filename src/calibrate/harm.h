// What quantising each layer does to a model's results. Harm is the squared relative error, which adds up over layers.
#pragma once

#include "calibrate/probe_program.h"
#include "core/function_ref.h"

namespace fusee {

/// That of the worst of the results. Elements that are not finite in `exact`, such as masked scores, do not count.
double harm_between(const Results& exact, const Results& rounded);

/// Each layer's harm, from at most `most_trials` calls of `trial`, which quantises only the layers from `first` up to
/// `end`. It halves the most harmful range each time, and stops at those below `least_harm`. The layers of a range
/// share its harm evenly.
std::vector<double> bisect_harm(size_t layers, int most_trials, double least_harm,
                                FunctionRef<double(size_t first, size_t end)> trial);

/// Under `int8`, the few layers that do so much of the harm that they should stay exact. `work` has their flops.
std::vector<size_t> worst_layers(const std::vector<double>& harms, const std::vector<double>& work);

/// An error of 2% is not worth any speed.
inline constexpr double tolerable_harm = 0.02 * 0.02;
/// A layer that does less than this share of the harm is not among the worst.
inline constexpr double least_share_of_harm = 1.0 / 8;

}  // namespace fusee
