#pragma once

#include <nanobind/nanobind.h>

#include "dispatch/value.h"

namespace fusee::python {

/// One of Python's plain values, one of the native module's own, or a list of those, as an operator's argument.
Value from_python(nanobind::handle object);

}  // namespace fusee::python
