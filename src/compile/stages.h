// The two halves of `compile`, without its cache, for the tuner.
#pragma once

#include "compile/compile.h"
#include "compile/planning.h"

namespace fusee {

/// Runs the passes as the options' target needs them. `sites` may be null. Returns what `quantize` did.
std::vector<WeightNote> optimize(Graph& graph, const CompileOptions& options, Sites* sites);

Program generate_program(const Graph& graph, const CompileOptions& options, Planning planning);

/// Visits the graphs that `optimize` would get: the parts of a module, or else the graph itself.
void for_each_part(const Graph& graph, CompileOptions options,
                   FunctionRef<void(const Graph&, const CompileOptions&)> visit);

/// What a measurement holds for. The instruction sets of one vector width get the same schedules, and so share a name.
std::string describe_hardware(const CompileOptions& options);

}  // namespace fusee
