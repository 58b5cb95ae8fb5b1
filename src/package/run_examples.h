#pragma once

#include "calibrate/calibration.h"
#include "package/examples.h"
#include "package/variants.h"
#include "package/weights.h"

namespace fusee {

/// Calibrates an exported model, whose stored tensors are `stored`. Each example starts from the exported state.
Calibration run_examples(const std::vector<Example>& examples, const Variants& variants,
                         const std::vector<Weights::Elements>& stored, const CompileOptions& options,
                         const InputNames& names);

}  // namespace fusee
