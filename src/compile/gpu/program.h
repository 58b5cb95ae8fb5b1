#pragma once

#include "backend/gpu/targets.h"
#include "compile/planning.h"
#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// The steps and device functions for a graph that has been through the passes.
Program gpu_program(const Graph& graph, const gpu::DeviceTarget& device, const Planning& planning);

}  // namespace fusee
