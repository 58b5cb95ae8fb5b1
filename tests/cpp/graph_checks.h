#pragma once

#include <string>
#include <vector>

#include "compile/compile.h"
#include "core/function_ref.h"
#include "runtime/executable.h"

namespace fusee {

using PassFunction = int (*)(Graph&);

/// The message of the Error that `action` throws, or nothing.
std::string error_of(FunctionRef<void()> action);

/// Parses a graph, and gives each output the `copy` that a compiled graph needs.
Graph runnable_graph(const std::string& text);

/// Has `run` make a call on seeded inputs, in which sizes that are not given are their hints. Gives the elements of
/// each output, and then of each input.
std::vector<std::vector<double>> run_seeded(const Graph& graph, std::vector<int64_t> sizes,
                                            FunctionRef<void(const Call&)> run);

/// The same for the compiled graph.
std::vector<std::vector<double>> run_graph(Graph graph, const CompileOptions& options = {});

/// Every pass that can be switched off is.
CompileOptions without_passes();

/// Expects both graphs to leave the same values in their outputs and inputs, within `tolerance` of the largest.
void expect_same_values(const std::vector<std::vector<double>>& actual,
                        const std::vector<std::vector<double>>& expected, double tolerance);

/// Expects the pass to turn `before` into `after`, dead code aside, and both to compute the same values.
void expect_rewrite(PassFunction pass, const std::string& before, const std::string& after, double tolerance = 0);

void expect_unchanged(PassFunction pass, const std::string& text);

}  // namespace fusee
