#pragma once

#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// The steps and machine code for a graph that has been through the passes. Identical kernels are generated once.
/// An empty `instruction_set` is the best that the host has and FUSEE_CPU allows.
Program cpu_program(const Graph& graph, const std::string& instruction_set);

}  // namespace fusee
