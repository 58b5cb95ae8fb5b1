#include "passes/analysis/rows.h"

namespace fusee {

Sym row_count(const Node& node) { return product(std::span(node.sizes()).first(node.rank() - 1)); }

Shape with_width(Shape sizes, const Sym& width) {
  sizes.back() = width;
  return sizes;
}

bool is_harmless_elementwise(const Node& node) {
  const bool divides_integers = (node.op == Prim::div || node.op == Prim::rem) && !is_float(node.type.dtype);
  return node.is(Family::elementwise) && node.op != Prim::check_index && !divides_integers;
}

bool regroups_rows(const Node& node) {
  return node.op == Prim::reshape && node.rank() > 0 && node.operands[0]->rank() > 0 &&
         node.sizes().back() == node.operands[0]->sizes().back();
}

bool has_equal_rows(const Node& node) {
  if (node.op == Prim::full || row_count(node) == 1) return true;
  return (node.op == Prim::expand || regroups_rows(node)) && has_equal_rows(*node.operands[0]);
}

Node* with_rows_repeated(Graph& graph, const Node& node, const Shape& sizes) {
  if (node.op == Prim::full) return graph.add(Prim::full, {}, {node.type.dtype, sizes, node.value()});
  if (row_count(node) != 1) {
    Node* source = with_rows_repeated(graph, *node.operands[0], with_width(sizes, node.operands[0]->sizes().back()));
    return graph.add(Prim::expand, {source}, {sizes});
  }
  Node* row = graph.reshape(const_cast<Node*>(&node), with_width(Shape(sizes.size(), 1), sizes.back()));
  return graph.add(Prim::expand, {row}, {sizes});
}

}  // namespace fusee
