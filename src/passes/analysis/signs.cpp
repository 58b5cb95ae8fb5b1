#include "passes/analysis/signs.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace fusee {
namespace {

constexpr int most_steps = 32;

/// The sign of an f32 is the top bit of its last byte.
bool has_no_signs(const std::string& bytes) {
  for (size_t last = sizeof(float) - 1; last < bytes.size(); last += sizeof(float))
    if (static_cast<signed char>(bytes[last]) < 0) return false;
  return true;
}

/// For a value that is not negative.
bool is_positive(const Node& node) {
  const auto is_above_zero = [](const Node* x) { return x->number() > 0.0; };
  return is_above_zero(&node) || (node.op == Prim::add && std::ranges::any_of(node.operands, is_above_zero) &&
                                  std::ranges::count(node.operands, Prim::exp, &Node::op) > 0);
}

/// Max pooling pads with minus infinity. A window of nothing else is not finite, in cells of either kind.
const Node* without_padding(const Node* node) {
  while (node->is(Family::view) || (node->op == Prim::slice_scatter && node->operands[0]->number() == -INFINITY))
    node = node->operands.back();
  return node;
}

class Proof {
 public:
  bool holds(const Node* node, int steps = 0) {
    if (const auto found = known_.find(node); found != known_.end()) return found->second;
    return known_[node] = steps < most_steps && is_float(node->type.dtype) && follows(*node, steps + 1);
  }

 private:
  bool follows(const Node& node, int steps) {
    const auto of = [&](const Node* operand) { return holds(operand, steps); };
    switch (node.op) {
      case Prim::full:
        return node.number() >= 0.0;
      case Prim::constant:
        return node.type.dtype == DType::f32 && has_no_signs(node.bytes());
      case Prim::exp:
      case Prim::abs:
        return true;
      case Prim::maximum:
        return std::ranges::any_of(node.operands, of);
      case Prim::div:
        // Over -0, a quotient would be minus infinity.
        return of(node.operands[0]) && of(node.operands[1]) && is_positive(*node.operands[1]);
      case Prim::add:
      case Prim::mul:
      case Prim::minimum:
      case Prim::cast:
      case Prim::copy:
      case Prim::concat:
      case Prim::slice_scatter:
        return std::ranges::all_of(node.operands, of);
      case Prim::reduce:
        return of(node.kind() == "max" ? without_padding(node.operands[0]) : node.operands[0]);
      default:
        return (node.is(Family::view) || node.op == Prim::gather) && of(node.operands[0]);
    }
  }

  std::unordered_map<const Node*, bool> known_;
};

}  // namespace

bool is_never_negative(const Node& node) { return Proof().holds(&node); }

}  // namespace fusee
