#pragma once

#include <functional>
#include <map>

#include "kernel/fusion/group.h"
#include "kernel/ir/loops.h"

namespace fusee::kernel {

/// Values that an epilogue takes from elsewhere than its anchor, by the node that takes each and the operand's number.
using SideValues = std::map<std::pair<const Node*, size_t>, Value>;

/// Templates make a kernel's loops; this gives them any node's value at an index, and stores their results through the
/// epilogue, so that neighbours fuse in at both ends.
class Evaluator : public Loops {
 public:
  const Group& group;

  const Buffer& buffer_of(const Node* input) const { return buffers_.at(input); }
  Value evaluate(const Node* node, const Index& index);
  /// Computes and stores one element of a group that has no anchor.
  void store_root(const Index& index);
  /// The same for one output of a fused group.
  void store_output(const Node& root, const Index& index);
  /// Gives an element of a norm or softmax from its operand's element. That of a reduction ignores its argument.
  using Statistic = std::function<Value(Value)>;
  /// Those of the current row.
  std::unordered_map<const Node*, Statistic> statistics;
  struct Known {
    const Node* node;
    Index index;
    Value value;
  };
  /// Values that need not be computed where they are asked for at these indices.
  std::vector<Known> given;
  /// Tells `body` where that element goes. Lanes with a bad index are inactive there.
  void at_destination(const Node& root, const Index& index, FunctionRef<void(const Buffer&, const Sym& offset)> body);
  void at_destination(const Index& index, FunctionRef<void(const Buffer&, const Sym& offset)> body) {
    at_destination(group.root(), index, body);
  }
  /// Stores what follows from one element of the anchor.
  void store_anchor(const Index& index, Value value, const SideValues& ready = {});
  /// If the group's result is cells, `store_anchor` stores nothing, and this gives the value that is to be quantised.
  Value before_cells(const Index& index, Value value);
  /// Where that value lies in the group's result.
  Index root_index(Index anchor_index) const;
  /// Works out ahead of time what `store_anchor` will need for this element, so that the wait for memory overlaps
  /// other work: either the values that follow from settled inputs alone, or the others.
  void evaluate_sides(const Index& index, bool settled, SideValues& ready);
  /// Whether a node follows from settled inputs alone.
  bool is_settled(const Node* node) const { return settled_.contains(node); }
  /// The offset in the result of what follows from the anchor's element at `index`.
  Sym result_offset(const Index& index) const;

 protected:
  Evaluator(std::string name, const Group& group, const Target& target);

  /// Asks for the address of each input in order, and then for that of a result that is not one of them.
  void attach_buffers(FunctionRef<Value(int)> base);

  /// Where a fault is reported.
  Value fault_;

 private:
  class Evaluation;

  std::unordered_map<const Node*, Buffer> buffers_;
  /// The nodes after the anchor, in order. Its views are reshapes and permutes, and every path goes through each.
  std::vector<const Node*> epilogue_;
  std::unordered_set<const Node*> settled_;
};

}  // namespace fusee::kernel
