// Decides what a recorded graph's program takes and gives: its `Signature`, and its `OutputSources`.
#pragma once

#include <nanobind/nanobind.h>

namespace fusee::python {

void bind_program_interface(nanobind::module_& module);

}  // namespace fusee::python
