#include "passes/lower/split_reductions.h"

#include <algorithm>
#include <cmath>

#include "graph/rewrite.h"

namespace fusee {
namespace {

constexpr int64_t elements_per_chunk = 16384;
/// With this many results, there are tasks enough without splitting.
constexpr int64_t many_results = 512;

Node* identity_for(Graph& graph, const std::string& kind, const Type& type) {
  if (kind == "sum" || kind == "prod") return graph.full(type, kind == "prod" ? 1 : 0);
  if (is_float(type.dtype)) return graph.full(type, kind == "min" ? INFINITY : -INFINITY);
  return graph.add(
      Prim::full, {},
      {type.dtype, type.sizes, Sym(kind == "min" ? highest_integer(type.dtype) : lowest_integer(type.dtype))});
}

Node* split(Graph& graph, const Node& reduce) {
  Node* x = reduce.operands[0];
  const Dims dims = reduce.dims();
  const Sym length = product(pick(x->sizes(), dims));
  if (reduce.kind().starts_with("arg") || length.hint() < 4 * elements_per_chunk ||
      product(reduce.sizes()).hint() >= many_results)
    return nullptr;
  const std::string kind = reduce.kind() == "mean" ? "sum" : reduce.kind();

  // Outer dimensions are kept apart whole, until one has to be cut.
  Dims inner = dims;
  const auto rest = [&] { return product(pick(x->sizes(), inner)).hint() / x->sizes()[inner[0]].hint(); };
  while (rest() > elements_per_chunk) inner.erase(inner.begin());
  const int cut = inner[0];
  const int64_t chunk = elements_per_chunk / rest();
  Shape sizes = x->sizes();
  const Sym size = std::exchange(sizes[cut], round_up(sizes[cut], chunk));
  if (sizes[cut] != size)
    x = graph.add(Prim::slice_scatter, {identity_for(graph, kind, {x->type.dtype, sizes}), x},
                  {Sym(cut), Sym(0), Sym(1)});
  sizes[cut] = chunk;
  sizes.insert(sizes.begin() + cut, ceil_div(size, chunk));
  for (int& dim : inner) ++dim;

  Node* partial = graph.add(Prim::reduce, {graph.reshape(x, sizes)}, {as_shape(inner), kind});
  sizes = partial->sizes();
  sizes.erase(sizes.begin() + cut + 1);
  Node* total = graph.add(Prim::reduce, {graph.reshape(partial, sizes)}, {as_shape(dims), kind});
  if (reduce.kind() != "mean") return total;
  return graph.add(Prim::div, {total, graph.add(Prim::full, {}, {total->type.dtype, total->sizes(), length})});
}

}  // namespace

int split_reductions(Graph& graph) {
  return rewrite(graph, [&](Node& node) { return node.op == Prim::reduce ? split(graph, node) : nullptr; });
}

}  // namespace fusee
