#pragma once

#include <functional>

#include "graph/graph.h"

namespace fusee {

/// A description of a piece of graph. A Pattern that occurs twice in a rule must match the same node both times, and
/// `Match` tells which. Operands of commutative primitives match in either order.
class Pattern {
 public:
  struct Form;

  /// Any value.
  Pattern();
  /// A tensor filled with this number, give or take the rounding of a constant that was written out by hand.
  Pattern(double number);
  Pattern(Prim op, std::vector<Pattern> operands);

  /// The same, but only for nodes that pass the test.
  Pattern when(std::function<bool(const Node&)> test) const;
  friend Pattern either(std::vector<Pattern> choices);

  const Form* form() const { return form_.get(); }

 private:
  explicit Pattern(Form form);
  std::shared_ptr<const Form> form_;
};

Pattern either(std::vector<Pattern> choices);
/// A tensor filled with any one number.
Pattern any_number();
inline Pattern operator+(const Pattern& a, const Pattern& b) { return {Prim::add, {a, b}}; }
inline Pattern operator-(const Pattern& a, const Pattern& b) { return {Prim::sub, {a, b}}; }
inline Pattern operator*(const Pattern& a, const Pattern& b) { return {Prim::mul, {a, b}}; }
inline Pattern operator/(const Pattern& a, const Pattern& b) { return {Prim::div, {a, b}}; }
/// Three factors, grouped in any way.
inline Pattern product(const Pattern& a, const Pattern& b, const Pattern& c) {
  return either({a * b * c, a * c * b, b * c * a});
}

class Match {
 public:
  /// The node that the pattern matched, or null if it was in a choice that was not taken.
  Node* operator[](const Pattern& pattern) const;

  std::vector<std::pair<const Pattern::Form*, Node*>> bound;
};

/// Replaces the nodes that match `outputs`. Further outputs must share a value with the first one, and come after it.
/// `replace` returns a node for each output, or none to decline.
struct Rule {
  std::vector<Pattern> outputs;
  std::function<std::vector<Node*>(const Match&)> replace;
};

/// A rule with one output. `replace` returns null to decline.
Rule rule(const Pattern& output, std::function<Node*(const Match&)> replace);

/// Tries the rules on each node, first to last. Returns the number of nodes replaced.
int apply_rules(Graph& graph, const std::vector<Rule>& rules);

}  // namespace fusee
