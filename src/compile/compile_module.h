#pragma once

#include "compile/compile.h"
#include "runtime/module.h"

namespace fusee {

/// For a graph with control flow: compiles its parts, equal ones once, and links them.
Program compile_module(const Graph& graph, const CompileOptions& options);

/// The options for the part that a step calls, given those for the whole graph.
CompileOptions options_for(const CallStep& step, CompileOptions options);

/// Visits the graphs that the passes would get: the parts of one with control flow, or else the graph itself.
void for_each_part(const Graph& graph, const CompileOptions& options,
                   FunctionRef<void(const Graph&, const CompileOptions&)> visit);

}  // namespace fusee
