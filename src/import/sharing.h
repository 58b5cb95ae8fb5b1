// Operators whose behaviour in eager depends on their operand's strides. Most give either its storage or a copy, which
// shows once one of them is written.
#pragma once

#include "dispatch/alias.h"
#include "dispatch/registry.h"
#include "import/scope.h"

namespace fusee::pt2 {

/// `to`, `type_as`, `contiguous` and the like.
bool is_conversion(std::string_view name);
bool conversion_copies(const Node& node, Scope& scope);

/// `reshape`, `flatten` and the like.
bool is_reshape(std::string_view name);
bool reshape_copies(const Node& node, Scope& scope);

/// Remembers those operators' choices. A size of 1 can turn a copy into a view, which matters only after a write.
class SharingChoices {
 public:
  /// Returns `result`.
  Tensor note(const Tensor& operand, Tensor result);
  /// Guards the sizes behind each choice that a write has followed.
  void guard() const;

 private:
  struct Choice {
    Tensor operand;
    Tensor result;
    int writes;
  };

  std::vector<Choice> choices_;
};

/// The operator to call for a node, given the layout of its first operand in eager. Null if there is none.
const Operator* operator_for(const Node& node, Scope& scope);

}  // namespace fusee::pt2
