// A slice of the outputs is pushed back through each node that treats the positions of that dimension independently.
// Where it cannot pass, the node stays whole and the slice is taken of it, so that the result is right for any graph.

#include "passes/freeze/slice_recipe.h"

#include <algorithm>
#include <map>

#include "dispatch/trace.h"
#include "graph/along_dims.h"
#include "graph/windows.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Whether each element of an index is its own position along `dim`.
bool is_position_along(const Node& index, int dim) {
  const Node* placed = index.op == Prim::expand ? index.operands[0] : &index;
  const Node* line = placed->op == Prim::reshape ? placed->operands[0] : placed;
  return line->op == Prim::iota && line->sizes()[0] == index.sizes()[dim] && placed->sizes()[dim] == line->sizes()[0];
}

class Slicer {
 public:
  Slicer(const Graph& recipe, Graph& sliced, int64_t usual_count)
      : graph_(sliced),
        extent_(recipe.outputs.at(0)->sizes().at(0).constant()),
        first_(sliced.add_size(0, 0)),
        count_(sliced.add_size(1, usual_count)) {
    sliced.guards.push_back({extent_ - first_ - count_});
    for (const Node* input : recipe.inputs()) whole(input);
  }

  /// The share of a node along `dim`, whose size is a multiple of the outputs' first.
  Node* part(const Node* node, int dim) {
    if (const auto known = parts_.find({node, dim}); known != parts_.end()) return known->second;
    Node* made = from_parts(*node, dim);
    if (made == nullptr) {
      const int64_t unit = node->sizes()[dim].constant() / extent_;
      made = graph_.add(Prim::slice, {whole(node)}, {Sym(dim), unit * first_, unit * count_, Sym(1)});
      // With several readers, a concatenation or a padding would be stored whole.
      if (!viewed(node)->is(Family::source)) made = graph_.copy(made);
    }
    return parts_[{node, dim}] = made;
  }

 private:
  Node* whole(const Node* node) {
    if (const auto known = wholes_.find(node); known != wholes_.end()) return known->second;
    std::vector<Node*> operands;
    for (const Node* operand : node->operands) operands.push_back(whole(operand));
    return wholes_[node] = graph_.add(node->op, std::move(operands), node->attributes);
  }

  Shape sizes_of_part(const Node& node, int dim) const {
    return with_size(node.sizes(), dim, node.sizes()[dim].constant() / extent_ * count_);
  }

  Node* on_parts(const Node& node, int dim) {
    std::vector<Node*> operands;
    for (const Node* operand : node.operands) operands.push_back(part(operand, dim));
    return graph_.add(node.op, std::move(operands), node.attributes);
  }

  /// Null if the slice cannot pass this node.
  Node* from_parts(const Node& node, int dim) {
    if (works_along_dims(node)) return contains(node.dims(), dim) ? nullptr : on_parts(node, dim);
    switch (node.op) {
      case Prim::full:
        return graph_.add(Prim::full, {}, {node.type.dtype, sizes_of_part(node, dim), node.value()});
      case Prim::permute:
        return on_parts(node, node.dims()[dim]);
      case Prim::reshape:
        return reshaped_part(node, dim);
      case Prim::expand: {
        const Node* source = node.operands[0];
        return graph_.add(Prim::expand, {source->sizes()[dim] == 1 ? whole(source) : part(source, dim)},
                          {sizes_of_part(node, dim)});
      }
      case Prim::copy: {
        const Shape strides = strides_in_order(sizes_of_part(node, dim), dims_by_stride(node.strides()));
        return graph_.add(Prim::copy, {part(node.operands[0], dim)}, {strides});
      }
      case Prim::slice:
      case Prim::slice_scatter:
      case Prim::concat:
        return node.dim() == dim ? nullptr : on_parts(node, dim);
      case Prim::repack:
        return dim == node.rank() - 1 ? nullptr : on_parts(node, dim);
      case Prim::matmul:
        if (dim < node.rank() - 2) return on_parts(node, dim);
        return dim == node.rank() - 2
                   ? graph_.add(Prim::matmul, {part(node.operands[0], dim), whole(node.operands[1])})
                   : graph_.add(Prim::matmul, {whole(node.operands[0]), part(node.operands[1], dim)});
      case Prim::gather:
        return gathered_part(node, dim);
      default:
        return node.is(Family::elementwise) ? on_parts(node, dim) : nullptr;
    }
  }

  /// The source needs a dimension with as many elements before it, and which divides into as many shares.
  Node* reshaped_part(const Node& node, int dim) {
    const Node* source = node.operands[0];
    const Sym before = product(std::span(node.sizes()).first(dim));
    for (int own = 0; own < source->rank(); ++own)
      if (product(std::span(source->sizes()).first(own)) == before && source->sizes()[own].constant() % extent_ == 0)
        return graph_.add(Prim::reshape, {part(source, own)}, {sizes_of_part(node, dim)});
    return nullptr;
  }

  /// The table is sliced too if it is read position by position along `dim`, as when the best of some trials is picked.
  Node* gathered_part(const Node& node, int dim) {
    const Node* table = node.operands[0];
    std::vector<Node*> operands{nullptr};
    for (int own = 0; own < table->rank(); ++own) {
      const Node* index = node.operands[own + 1];
      if (operands[0] == nullptr && table->sizes()[own] == node.sizes()[dim] && is_position_along(*index, dim)) {
        operands[0] = part(table, own);
        operands.push_back(positions(sizes_of_part(node, dim), dim).node);
      } else {
        operands.push_back(part(index, dim));
      }
    }
    if (operands[0] == nullptr) operands[0] = whole(table);
    return graph_.add(Prim::gather, std::move(operands));
  }

  Graph& graph_;
  const int64_t extent_;
  const Sym first_;
  const Sym count_;
  std::unordered_map<const Node*, Node*> wholes_;
  std::map<std::pair<const Node*, int>, Node*> parts_;
};

}  // namespace

Graph slice_recipe(const Graph& recipe, int64_t usual_count) {
  Graph sliced;
  {
    const TraceScope trace(sliced);
    Slicer slicer(recipe, sliced, usual_count);
    for (const Node* output : recipe.outputs)
      sliced.outputs.push_back(sliced.copy(slicer.part(output->operands[0], 0)));
  }
  return sliced;
}

}  // namespace fusee
