#pragma once

#include "runtime/pages.h"
#include "runtime/program.h"

namespace fusee {

/// Maps code so that it can run, and tells `perf` its functions' names if FUSEE_PERF_MAP is set.
Pages load_code(const Code& code);

}  // namespace fusee
