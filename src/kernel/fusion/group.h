#pragma once

#include <unordered_set>

#include "graph/graph.h"
#include "graph/sites.h"

namespace fusee::kernel {

/// The work of one kernel, as a graph of its own. Two groups with the same text need the same code.
struct Group {
  /// Ends in a `copy` or an `update`. Its inputs are the kernel's buffers, and a `copy` writes to one more.
  Graph graph;
  /// The stored node that each input stands for.
  std::vector<const Node*> sources;
  const Node* anchor = nullptr;
  /// The inputs that no step of the program writes, such as weights. Only a GPU is told of them.
  std::unordered_set<const Node*> settled;

  /// It may have several outputs, whose buffers follow the inputs', and no anchor but statistics: see `row_parts.h`.
  bool is_fused = false;
  /// Whether its largest input, such as a matmul's weights, is likely to stay in level 2 from one use to the next.
  bool has_cached_weights = false;
  /// Whether a `matmul` must add its terms in an order that no size but the depth changes.
  bool sums_in_order = false;
  Knobs knobs;

  const Node& root() const { return *graph.nodes.back(); }
  /// The `to_cells` that gives its result, or null. Templates store that through `store_cells`.
  const Node* cells() const { return root().operands[0]->op == Prim::to_cells ? root().operands[0] : nullptr; }
};

Group extract_group(const Graph& graph, const Node& root, const std::unordered_set<const Node*>& stored);

/// The group that writes some `parts` of a concat along `dim` into the storage of `root`, from position `start` on.
Group extract_parts(const Graph& graph, const Node& root, std::span<Node* const> parts, int dim, const Sym& start,
                    const std::unordered_set<const Node*>& stored);

/// The group that gives all of `roots` from `inputs`.
Group extract_fused(const Graph& graph, const std::vector<const Node*>& roots,
                    const std::unordered_set<const Node*>& inputs);

/// What a profile shows: the main operation and its sizes.
std::string name_for(const Group& group);

}  // namespace fusee::kernel
