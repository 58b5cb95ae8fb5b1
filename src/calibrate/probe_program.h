#pragma once

#include "compile/recipes.h"
#include "runtime/executable.h"

namespace fusee {

/// One call of a graph, in the host's memory.
struct GraphCall {
  std::vector<int64_t> sizes;
  std::vector<void*> inputs;
  Team team;
  std::function<void(const CallOut&)> call_out;
};

using Results = std::vector<std::vector<float>>;

/// A graph of `probes.h`, compiled for this host.
class ProbeProgram {
 public:
  ProbeProgram(Graph graph, const CompileOptions& options);

  /// It works on copies of the inputs that the graph writes. A weight must keep its values while it keeps its address.
  Results run(const GraphCall& call);

 private:
  std::vector<std::string>& packed(size_t number, const GraphCall& call);

  Executable executable_;
  std::vector<Recipe> recipes_;
  /// By the packing's number, and the addresses of its sources.
  std::map<std::pair<size_t, std::vector<void*>>, std::vector<std::string>> packed_;
};

}  // namespace fusee
