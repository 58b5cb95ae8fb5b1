#pragma once

#include "passes/rows/token_axes.h"

namespace fusee {

/// A use of only those rows of an operand that early values name: a product with a mask, a `where`, a slice along the
/// tokens or a gather.
struct Reader {
  Node* node;
  size_t operand;
};

/// Which values of a padded batch are needed only in the rows that masks and readers name.
struct NeededRows {
  std::unordered_set<const Node*> packed;
  /// The attentions whose keys are packed. Their queries are too, if they are among `packed` themselves.
  std::vector<Node*> attentions;
  /// Of packed values, by nodes that are not.
  std::vector<Reader> readers;
  /// The last use that needs every row of a value from an attention, or null.
  const Node* obstacle = nullptr;
};

/// Goes from the results backwards. A value is packed if it is row-wise, and none of its users needs a padded row.
NeededRows find_needed_rows(const Graph& graph, const TokenAxes& batch, const Masks& masks);

/// The rows that a reader needs, as a bool matrix of sequences and tokens. This and the next need a TraceScope.
Tensor rows_read_by(const Reader& reader, const TokenAxes& batch, Masks& masks);

/// The position along an axis that a gather's index for that axis's dimension names.
Tensor position_on(const Axis& axis, const Tensor& index, const Sym& dim_size);

}  // namespace fusee
