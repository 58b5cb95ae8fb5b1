#pragma once

#include "compile/compile.h"
#include "tune/search.h"

namespace fusee::tune {

/// A site, ready to be searched.
struct Tunable {
  std::string key;
  std::string name;
  /// An estimate of the time of all its uses, in any unit.
  double cost = 0;
  CandidateBuilder build;
};

struct Tunables {
  /// Operators that the passes can lower in several ways. Those choices decide what the kernels are.
  std::vector<Tunable> algorithms;
  std::vector<Tunable> kernels;
  /// Of the whole graph.
  double cost = 0;
};

/// The graph's sites under the options' schedules, the dearest first.
Tunables find_tunables(const Graph& graph, const CompileOptions& options);

}  // namespace fusee::tune
