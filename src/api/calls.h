// What the parts of the C interface share.
#pragma once

#include "api/status.h"
#include "core/function_ref.h"
#include "model/model.h"

struct FuseeModel {
  std::shared_ptr<const fusee::Model> model;
  /// Without data, and with -1 for a size that varies.
  std::vector<fusee::TensorView> inputs, outputs;
};

namespace fusee {

/// Runs `work` unless one of `needed` is null. A failure becomes this thread's last error.
FuseeStatus attempt(const char* function, std::initializer_list<const void*> needed, FunctionRef<void()> work);

}  // namespace fusee
