// Operators whose behaviour in eager depends on their operand's strides. Most give either its storage or a copy, which
// shows once one of them is written.
#pragma once

#include "dispatch/alias.h"
#include "dispatch/registry.h"
#include "import/scope.h"

namespace fusee::pt2 {

/// `to`, `type_as`, `contiguous` and the like.
bool is_conversion(std::string_view name);

/// `reshape`, `flatten` and the like.
bool is_reshape(std::string_view name);

/// Makes and remembers those operators' choices. A size of 1 can turn a copy into a view, which matters only after a
/// write.
class SharingChoices {
 public:
  /// `sizes` stand for the signature's.
  SharingChoices(const Signature& signature, const Shape& sizes) : signature_(signature), sizes_(sizes) {}

  /// Learns the value of PyTorch's symbol, if `declared` is one for a number from data.
  void note_size(const Size& declared, const Sym& value);
  /// The result of such a node: `view`, which shares the storage of its operand, or a copy of that.
  Tensor choose(const Node& node, Scope& scope, const Tensor& view);
  /// Guards the sizes behind each choice that a write has followed.
  void guard() const;

 private:
  struct Choice {
    Tensor operand;
    Tensor result;
    int writes;
  };

  Shape evaluate(const std::vector<Size>& sizes) const;

  const Signature& signature_;
  const Shape& sizes_;
  /// By the names of PyTorch's symbols.
  std::unordered_map<std::string, Sym> from_data_;
  std::vector<Choice> choices_;
};

/// The operator to call for a node, given the layout of its first operand in eager. Null if there is none.
const Operator* operator_for(const Node& node, Scope& scope);

}  // namespace fusee::pt2
