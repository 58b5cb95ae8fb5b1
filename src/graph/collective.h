#pragma once

#include "graph/graph.h"

namespace fusee {

/// One of the host's process groups, and this process's place in it.
struct ProcessGroup {
  std::string name;
  int rank = 0;
  int ranks = 1;

  bool operator==(const ProcessGroup&) const = default;
};

/// The attributes of a `collective` node. docs/graph.md says what they mean.
struct Collective {
  std::string kind;
  std::string how;
  ProcessGroup group;
  Shape counts;

  bool is_sum(std::string_view of_kind) const { return kind == of_kind && how == "sum"; }
};

/// For a `collective` node, or for its `wait`.
Collective collective_of(const Node& node);

/// Adds a copy of `value` to send, the start and the wait, and returns the wait.
Node* add_collective(Graph& graph, Node* value, const Collective& collective);

/// What a `collective` node, or its `wait`, was given to send.
Node* sent_by(const Node& node);

/// Removes the collectives of these waits, which nothing may read any more. They are never dead code by themselves.
void erase_collectives(Graph& graph, const std::vector<const Node*>& waits);

}  // namespace fusee
