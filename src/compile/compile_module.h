#pragma once

#include "compile/compile.h"
#include "runtime/module.h"

namespace fusee {

/// For a graph with control flow: compiles its parts, equal ones once, and links them.
Program compile_module(const Graph& graph, const CompileOptions& options, std::vector<PackedBatch> batches = {});

/// The options for the part that a step calls, given those for the whole graph.
CompileOptions options_for(const CallStep& step, CompileOptions options);

}  // namespace fusee
