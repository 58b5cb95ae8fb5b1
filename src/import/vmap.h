#pragma once

#include "import/scope.h"

namespace fusee::pt2 {

/// An exported graph brackets `torch.vmap` with calls into `torch._functorch.predispatch`, and between them has the
/// operators for one row. If `nodes` begin with such a bracket, this gives the nodes up to its end, and otherwise none.
std::span<const Node> leading_vmap(std::span<const Node> nodes);

/// Records those nodes, and binds their results. It hands runs of the nodes in between to `record`.
void record_vmap(std::span<const Node> nodes, Scope& scope, FunctionRef<void(std::span<const Node>)> record);

}  // namespace fusee::pt2
