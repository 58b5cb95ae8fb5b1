// A body is recorded for one row, as a loop. Each node that differs between rows is then recorded again with the batch
// as its first dimension, by a rule for each primitive, as in JAX. The loop is left as dead code.

#include "ops/batching.h"

#include <algorithm>
#include <unordered_map>

#include "dispatch/complex_tensors.h"
#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "graph/along_dims.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Shape preceded_by(const Sym& first, Shape rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

Shape shifted(Shape dims) {
  for (Sym& dim : dims) dim = dim + 1;
  return dims;
}

/// Joins dimension `dim` and the next.
Tensor joined(const Tensor& x, int dim) {
  Shape sizes = with_size(x.sizes(), dim + 1, x.size(dim) * x.size(dim + 1));
  sizes.erase(sizes.begin() + dim);
  return reshape(x, sizes);
}

class Batching {
 public:
  explicit Batching(Sym size) : size_(std::move(size)) {}

  /// Takes the loop's nodes in order.
  void add(const Node& node) {
    if (node.op == Prim::element) {
      batches_.emplace(&node, reshape(traced_tensor(node.operands[0]), preceded_by(size_, node.sizes())));
    } else if (std::ranges::any_of(node.operands, [&](const Node* operand) { return batches_.contains(operand); })) {
      batches_.emplace(&node, batched(node));
    }
  }

  Tensor batch_of(Node* row) const {
    const auto found = batches_.find(row);
    return found != batches_.end() ? found->second : broadcast_to(traced_tensor(row), preceded_by(size_, row->sizes()));
  }

 private:
  Tensor batched(const Node& node) const;
  Tensor convolution(const Node& node) const;

  Sym size_;
  /// Only the nodes that differ between rows.
  std::unordered_map<const Node*, Tensor> batches_;
};

Tensor Batching::batched(const Node& node) const {
  const auto is_shared = [&](size_t position) { return !batches_.contains(node.operands[position]); };
  const Shape sizes = preceded_by(size_, node.sizes());
  Tensors operands;
  for (Node* operand : node.operands) operands.push_back(batch_of(operand));
  Attributes attributes = node.attributes;
  if (works_along_dims(node)) attributes[0] = shifted(as_shape(node.dims()));
  switch (node.op) {
    case Prim::reshape:
    case Prim::expand:
      attributes[0] = sizes;
      break;
    case Prim::permute:
      attributes[0] = preceded_by(0, shifted(as_shape(node.dims())));
      break;
    case Prim::slice:
    case Prim::window:
    case Prim::concat:
    case Prim::slice_scatter:
    case Prim::fft:
      attributes[0] = Sym(node.dim() + 1);
      break;
    case Prim::gather:
      if (is_shared(0))
        operands[0] = traced_tensor(node.operands[0]);
      else
        operands.insert(operands.begin() + 1, positions(sizes, 0));
      break;
    case Prim::scatter:
    case Prim::scatter_reduce:
      operands.insert(operands.begin() + 2, positions(operands[1].sizes(), 0));
      break;
    case Prim::matmul:
      // With shared weights, the batch joins the rows or the columns of one product.
      if (node.rank() == 2 && is_shared(1))
        return reshape(call_primitive(node.op, {joined(operands[0], 0), traced_tensor(node.operands[1])}), sizes);
      if (node.rank() == 2 && is_shared(0)) {
        const Tensor product = call_primitive(
            node.op, {joined(transpose(operands[1], 1, 2), 0), transpose(traced_tensor(node.operands[0]), 0, 1)});
        return transpose(reshape(product, {size_, sizes[2], sizes[1]}), 1, 2);
      }
      break;
    case Prim::convolution:
      return convolution(node);
    case Prim::grouped_matmul: {
      const Tensor numbers = operands[2] + unsqueeze(iota(size_), 1) * operands[1].size(1);
      return reshape(call_primitive(node.op, {joined(operands[0], 0), joined(operands[1], 0), joined(numbers, 0)}),
                     sizes);
    }
    case Prim::segment_reduce: {
      // One more segment lies between each example's last and the next one's first.
      const Sym& rows = operands[0].size(1);
      const Tensor bounds = pad(joined(operands[1] + unsqueeze(iota(size_), 1) * rows, 0), 0, 0, 1, size_ * rows);
      const Tensor totals = call_primitive(node.op, {joined(operands[0], 0), bounds}, attributes);
      return slice(reshape(totals, with_size(sizes, 1, sizes[1] + 1)), 1, 0, sizes[1]);
    }
    case Prim::copy:
      return operands[0];
    default:
      // The others take any dimensions in front of their own.
      break;
  }
  return call_primitive(node.op, std::move(operands), std::move(attributes));
}

/// The batch joins that of the images, or the groups if each row has weights of its own.
Tensor Batching::convolution(const Node& node) const {
  const Shape sizes = preceded_by(size_, node.sizes());
  if (!batches_.contains(node.operands[1]))
    return reshape(call_primitive(node.op, {joined(batch_of(node.operands[0]), 0), traced_tensor(node.operands[1])},
                                  node.attributes),
                   sizes);
  Attributes attributes = node.attributes;
  attributes[2] = node.groups() * size_;
  const Tensor result = call_primitive(
      node.op, {joined(transpose(batch_of(node.operands[0]), 0, 1), 1), joined(batch_of(node.operands[1]), 0)},
      attributes);
  return transpose(reshape(result, with_size(with_size(sizes, 0, sizes[1]), 1, size_)), 0, 1);
}

bool has_rule(const Node* node) {
  return node->op == Prim::element || node->op == Prim::copy ||
         !(node->is(Family::control) || node->is(Family::storage));
}

}  // namespace

Tensors map_rows(const Sym& count, const Tensors& batches, FunctionRef<Tensors(const Tensors&)> body) {
  Graph& graph = traced_graph();
  const size_t before = graph.nodes.size();
  Tensors results = scan(count, {}, batches, false, [&](const Tensors&, const Tensors& rows) {
                      return ScanResults{.outputs = body(rows)};
                    }).outputs;
  std::vector<Node*> added;
  for (const auto& node : std::span(graph.nodes).subspan(before)) added.push_back(node.get());
  const auto loop = std::ranges::find(added, Prim::loop, &Node::op);
  const std::span inside(loop + 1, added.end() - std::ssize(results) - 1);
  if (!std::ranges::all_of(inside, has_rule)) return results;

  const KeyScope values({.excluded = {Key::functionalize}});
  const auto origin = graph.origin;
  Batching batching(count);
  for (const Node* node : inside) {
    graph.origin = node->origin;
    batching.add(*node);
  }
  graph.origin = origin;
  for (Tensor& result : results) result = from_pairs(batching.batch_of(result.node->operands[0]), result.dtype());
  // They are not erased, since views from outside the body may have been replayed in it.
  for (Node* node : added)
    if (node->is(Family::control)) *node = {Prim::full, {}, {node->type.dtype, node->sizes(), Sym(0)}, node->type};
  return results;
}

}  // namespace fusee
