#pragma once

#include "dispatch/guesses.h"
#include "dispatch/schema.h"
#include "import/archive.h"
#include "import/signature.h"

namespace fusee::pt2 {

/// An exported program, as the dispatcher records it. All its inputs and outputs are row-major.
struct Recorded {
  /// Its inputs are the interface's, and then the stored tensors.
  fusee::Graph graph;
  /// For each of the graph's inputs.
  std::vector<bool> is_written;
  std::vector<Port> outputs;
  /// For each of the graph's guards, the operator and the user's line that needed it.
  std::vector<std::string> guard_origins;
  /// Numbers that the data might give, and that the graph's checks refuse.
  std::vector<Guesses> other_guesses;
};

/// Users' operators, which become call-outs. Several recordings may share them.
struct CustomOperators {
  /// An archive lacks these. Without one, a call must be by position, and the kernel does not get the defaults.
  std::vector<Schema> schemas;
  /// By the call-outs' ids. Recording adds to them.
  std::vector<std::string> names;
};

/// It lists all the operators that would need PyTorch.
struct MissingOperators : Unsupported {
  MissingOperators(const std::string& message, std::string first_reason)
      : Unsupported(message), first_reason(std::move(first_reason)) {}

  std::string first_reason;
};

/// The graph holds for sizes like `examples`, as its guards say. `read` gives a small constant's elements.
Recorded record(const Program& program, FunctionRef<std::string(const StoredTensor&)> read, const Signature& signature,
                std::span<const int64_t> examples, CustomOperators& custom, const Guesses& guesses = {});

}  // namespace fusee::pt2
