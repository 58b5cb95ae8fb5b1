#pragma once

#include <nanobind/nanobind.h>

namespace fusee {

/// The list of outputs of a `Runner` whose program has no call-outs. None if the program does not fit the arguments,
/// or if the call needs Python: to pack weights, or to show in PyTorch's profiler.
nanobind::object run_alone(nanobind::handle runner, const nanobind::tuple& arguments);

}  // namespace fusee
