#pragma once

#include "backend/cpu/targets.h"
#include "compile/planning.h"
#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// The steps and machine code for a graph that has been through the passes. Identical kernels are generated once.
Program cpu_program(const Graph& graph, const cpu::InstructionSet& set, const Planning& planning);

}  // namespace fusee
