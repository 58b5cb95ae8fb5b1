#include "passes/lower/split_reductions.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "graph/windows.h"
#include "ops/arithmetic.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

constexpr int64_t elements_per_chunk = 16384;
/// With this many results, there are tasks enough without splitting.
constexpr int64_t many_results = 512;
/// A band has so many rows at least, so that its results are few beside its elements.
constexpr int64_t fewest_rows_per_band = 32;

Node* identity_for(Graph& graph, const std::string& kind, const Type& type) {
  const TraceScope trace(graph);
  return full(type, identity_of(kind, type.dtype)).node;
}

int64_t elements_along(const Node& node, const Dims& dims) { return product(pick(node.sizes(), dims)).hint(); }

/// An operand as it lies in memory: rows that end in a dimension which is kept.
struct Rows {
  /// The combined dimensions that lie outside the innermost kept one, and those inside it.
  Dims outer;
  Dims inner;
  /// The elements from one position along `outer` to the next.
  int64_t width = 1;

  explicit Rows(const Node& anchor) {
    const Dims dims = anchor.dims();
    const Shape& sizes = anchor.operands[0]->sizes();
    bool has_kept = false;
    for (const Dims order = anchor.memory_order(); int dim : std::views::reverse(order)) {
      if (sizes[dim] == 1) continue;
      has_kept |= !contains(dims, dim);
      if (contains(dims, dim)) (has_kept ? outer : inner).push_back(dim);
      if (outer.empty()) width *= std::max<int64_t>(sizes[dim].hint(), 1);
    }
    std::ranges::sort(outer);
    std::ranges::sort(inner);
  }
};

/// Whether as many elements as `x` has lie in memory somewhere. Windows and broadcasts may stand for far more, and the
/// results of their bands would then be the largest tensor around.
bool reads_own_size(const Node& x, std::unordered_set<const Node*>& seen) {
  if (x.op == Prim::input || x.is(Family::anchor) || x.is(Family::storage)) return true;
  const bool repeats = x.op == Prim::window || x.op == Prim::expand || x.op == Prim::gather;
  return !repeats && seen.insert(&x).second &&
         std::ranges::any_of(x.operands, [&](const Node* operand) { return reads_own_size(*operand, seen); });
}

/// How many of the elements that `reduce` combines go into a chunk, or 0 if it stays whole.
int64_t chunk_length(const Node& reduce, const Target& target) {
  const Node& x = *reduce.operands[0];
  const int64_t length = elements_along(x, reduce.dims());
  const int64_t results = product(reduce.sizes()).hint();
  if (reduce.kind().starts_with("arg") || length * results < 4 * elements_per_chunk) return 0;
  std::unordered_set<const Node*> seen;
  if (const Rows rows(reduce); !target.is_gpu() && rows.inner.empty() && reads_own_size(x, seen)) {
    const int64_t band = std::max(elements_per_chunk / rows.width, fewest_rows_per_band);
    return length >= 4 * band ? band : 0;
  }
  return length >= 4 * elements_per_chunk && results < many_results ? elements_per_chunk : 0;
}

/// A length near `wanted` that divides `size`, so that no chunk needs padding; or else `wanted`.
int64_t even_chunk(const Sym& size, int64_t wanted) {
  for (int64_t chunk = wanted; size.is_constant() && 4 * chunk > 3 * wanted; --chunk)
    if (size.constant() % chunk == 0) return chunk;
  return wanted;
}

Node* laid_out(Node* node, Dims order) {
  node->layout = {std::move(order)};
  return node;
}

Node* split(Graph& graph, const Node& reduce, const Target& target) {
  const int64_t wanted = chunk_length(reduce, target);
  if (wanted == 0) return nullptr;
  Node* x = reduce.operands[0];
  const Dims dims = reduce.dims();
  const Sym length = product(pick(x->sizes(), dims));
  const std::string kind = reduce.kind() == "mean" ? "sum" : reduce.kind();

  // Outer dimensions are kept apart whole, until one has to be cut.
  Dims inner = dims;
  const auto rest = [&] { return elements_along(*x, inner) / x->sizes()[inner[0]].hint(); };
  while (rest() > wanted) inner.erase(inner.begin());
  const int cut = inner[0];
  const int64_t chunk = even_chunk(x->sizes()[cut], wanted / rest());
  Shape sizes = x->sizes();
  const Sym size = std::exchange(sizes[cut], round_up(sizes[cut], chunk));
  if (sizes[cut] != size)
    x = graph.add(Prim::slice_scatter, {identity_for(graph, kind, {x->type.dtype, sizes}), x},
                  {Sym(cut), Sym(0), Sym(1)});
  sizes[cut] = chunk;
  sizes.insert(sizes.begin() + cut, ceil_div(size, chunk));
  for (int& dim : inner) ++dim;

  const Dims order = reduce.memory_order();
  Dims with_chunks;
  for (int dim : order) {
    if (dim <= cut) with_chunks.push_back(dim);
    if (dim >= cut) with_chunks.push_back(dim + 1);
  }

  Node* partial = laid_out(graph.add(Prim::reduce, {graph.reshape(x, sizes)}, {as_shape(inner), kind}), with_chunks);
  sizes = partial->sizes();
  sizes.erase(sizes.begin() + cut + 1);
  Node* total = laid_out(graph.add(Prim::reduce, {graph.reshape(partial, sizes)}, {as_shape(dims), kind}), order);
  if (reduce.kind() != "mean") return total;
  Node* count = graph.add(Prim::full, {}, {total->type.dtype, total->sizes(), length});
  return laid_out(graph.add(Prim::div, {total, count}), order);
}

/// With the channels innermost, a group's elements lie in short runs all over the image. Statistics are then taken for
/// each channel first, in passes over whole pixels.
Node* split_group_norm(Graph& graph, const Node& norm, const Target& target) {
  Node* x = norm.operands[0];
  const Rows rows(norm);
  // Runs that fill less than half a vector would be gathered, which is slower than more kernels even for a small image.
  const bool is_gathered = !rows.inner.empty() && elements_along(*x, rows.inner) < target.lanes() / 2;
  if (norm.dims().size() < 2 || elements_along(*x, rows.outer) < (is_gathered ? 1 : 8) * fewest_rows_per_band ||
      product(x->sizes()).hint() < (is_gathered ? 1 : 8) * elements_per_chunk)
    return nullptr;
  const Dims order = norm.memory_order();
  const auto add = [&](Prim op, std::vector<Node*> operands, Attributes attributes = {}) {
    return laid_out(graph.add(op, std::move(operands), std::move(attributes)), order);
  };
  Shape channels = x->sizes();
  for (int dim : rows.outer) channels[dim] = 1;
  const auto mean_of = [&](Node* values) {
    for (const Dims& dims : {rows.outer, rows.inner})
      if (!dims.empty()) values = add(Prim::reduce, {values}, {as_shape(dims), std::string("mean")});
    return values;
  };
  // Stored for each channel, a statistic is read by plain vector loads.
  const auto for_each_element = [&](Node* statistic) {
    const Shape strides = strides_in_order(channels, order);
    if (!rows.inner.empty()) statistic = add(Prim::copy, {add(Prim::expand, {statistic}, {channels})}, {strides});
    return add(Prim::expand, {statistic}, {x->sizes()});
  };
  Node* mean = for_each_element(mean_of(x));
  Node* deviation = add(Prim::sub, {x, mean});
  Node* variance = mean_of(add(Prim::mul, {deviation, deviation}));
  Node* spread = add(Prim::sqrt, {add(Prim::add, {variance, graph.full(variance->type, norm.eps())})});
  Node* scale = for_each_element(add(Prim::div, {graph.full(variance->type, 1), spread}));
  // A second subtraction is quicker than storing the first.
  Node* result = add(Prim::mul, {add(Prim::sub, {x, mean}), scale});
  result->layout = norm.layout;
  return result;
}

}  // namespace

int split_reductions(Graph& graph, const Target& target) {
  const auto split_all = [&](Prim op, FunctionRef<Node*(const Node&)> rule) {
    const int rewrites = rewrite(graph, [&](Node& node) { return node.op == op ? rule(node) : nullptr; });
    if (rewrites > 0) remove_dead_code(graph);
    return rewrites;
  };
  const int norms = target.is_gpu() ? 0 : split_all(Prim::layer_norm, [&](const Node& norm) {
    return split_group_norm(graph, norm, target);
  });
  return norms + split_all(Prim::reduce, [&](const Node& reduce) { return split(graph, reduce, target); });
}

}  // namespace fusee
