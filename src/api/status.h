#pragma once

#include <string>

#include "core/error.h"
#include "fusee/fusee.h"

namespace fusee {

/// A mistake of the calling program, or on the command line.
struct Misuse : Error {
  using Error::Error;
};

struct Outcome {
  FuseeStatus status = FUSEE_OK;
  /// It begins with "fusee: ".
  std::string message;
};

/// Of the exception that is being handled.
Outcome current_failure();

}  // namespace fusee
