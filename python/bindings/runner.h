#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace fusee {

class Device;
struct Recipe;

/// The list of outputs of a `Runner` whose program has no call-outs. None if the program does not fit the arguments,
/// or if the call needs Python: to pack weights, or to show in PyTorch's profiler.
nanobind::object run_alone(nanobind::handle runner, const nanobind::tuple& arguments);

/// Each use is a tuple of weights, and a tuple of tensors for its results. False if some weights are not laid out as
/// they were traced.
bool run_on_tensors(const Recipe& recipe, std::span<const std::pair<nanobind::tuple, nanobind::tuple>> uses,
                    const nanobind::list& dtypes, Device* device);

}  // namespace fusee
