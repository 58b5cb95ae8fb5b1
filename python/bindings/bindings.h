#pragma once

#include <nanobind/nanobind.h>

namespace fusee {

void bind_devices(nanobind::module_& module);
void bind_explaining(nanobind::module_& module);
void bind_library(nanobind::module_& module);
void bind_recording(nanobind::module_& module);
void bind_rewrites(nanobind::module_& module);
void bind_runner(nanobind::module_& module);

}  // namespace fusee
