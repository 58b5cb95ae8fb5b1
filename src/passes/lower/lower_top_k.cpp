#include "passes/lower/lower_top_k.h"

#include <bit>
#include <cmath>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Shorter chunks would not repay the second sort.
constexpr int64_t shortest_chunk = 4;

Tensor picked(const Tensor& x, int dim, const Tensor& order) { return gather(x, indices_along(dim, order)); }

Tensor first_of_order(const Tensor& x, int dim, bool descending, const Sym& count) {
  return slice(call_primitive(Prim::argsort, {x}, {Shape{dim}, descending}), dim, 0, count);
}

/// The element that sorts first. NaN sorts last in ascending order, but would win a minimum.
Tensor best_of(const Tensor& x, int dim, bool largest) {
  if (largest || !is_float(x.dtype())) return reduce(x, {dim}, largest ? "max" : "min");
  return where(reduce(is_nan(x), {dim}, "min"), NAN, reduce(where(is_nan(x), infinity, x), {dim}, "min"));
}

/// The best `count` elements lie in the `count` chunks with the best extremes, or after the last whole chunk.
Tensor candidates(const Tensor& x, int dim, bool largest, const Sym& count, int64_t chunk) {
  const Sym chunks = x.size(dim) / chunk;
  const auto in_chunks = [&](const Sym& number) {
    Shape sizes = with_size(x.sizes(), dim, chunk);
    sizes.insert(sizes.begin() + dim, number);
    return sizes;
  };
  const Tensor extremes = best_of(reshape(slice(x, dim, 0, chunks * chunk), in_chunks(chunks)), dim + 1, largest);
  const Tensor inside =
      first_of_order(extremes, dim, largest, count) * Sym(chunk) + positions(in_chunks(count), dim + 1);
  Tensors parts{reshape(inside, with_size(x.sizes(), dim, count * chunk))};
  if (const Sym rest = x.size(dim) - chunks * chunk; rest != 0)
    parts.push_back(positions(with_size(x.sizes(), dim, rest), dim) + chunks * chunk);
  return concat(parts, dim);
}

Tensor best_positions(const Tensor& x, int dim, bool largest, const Sym& count) {
  if (x.size(dim).is_constant() && count.is_constant() && count != 0) {
    // This length makes the two sorts about equally long.
    const double root = std::sqrt(x.size(dim).constant() / count.constant());
    if (const auto chunk = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(root))); chunk >= shortest_chunk) {
      const Tensor few = candidates(x, dim, largest, count, chunk);
      return picked(few, dim, first_of_order(picked(x, dim, few), dim, largest, count));
    }
  }
  return first_of_order(x, dim, largest, count);
}

}  // namespace

int lower_top_k(Graph& graph) {
  const TraceScope trace(graph);
  const int rewrites = rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::top_k) return nullptr;
    const int dim = node.dims()[0];
    return best_positions(traced_tensor(node.operands[0]), dim, node.is_descending(), node.sizes()[dim]).node;
  });
  std::erase_if(graph.nodes, [](const auto& node) { return node->op == Prim::top_k; });
  return rewrites;
}

}  // namespace fusee
