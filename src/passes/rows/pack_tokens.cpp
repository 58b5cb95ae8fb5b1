// Each sequence keeps one span of positions: from the first row that is needed to the last. A row is needed if a reader
// takes it, or if a mask lets any query see it. The spans follow from the masks' values at each call, so any mask gives
// eager's result: holes within a span are computed, and attention still applies the mask at the original positions.

#include "passes/rows/pack_tokens.h"

#include <algorithm>
#include <set>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/rows/needed_rows.h"
#include "passes/rows/row_selector.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

Tensor any_token(const Tensor& flags) { return not_equal(reduce(cast(flags, DType::i32), {1}, "max"), 0); }

Tensor needed_tokens(const TokenAxes& batch, const NeededRows& rows, Masks& masks) {
  Tensor needed = full({DType::boolean, {batch.sequences, batch.tokens}}, false);
  for (const Reader& reader : rows.readers) needed = needed | rows_read_by(reader, batch, masks);
  std::vector<std::pair<bool, Masks::Sight>> sights;
  std::set<std::tuple<const Node*, bool, bool, double, bool>> ways_to_mask;
  for (const Node* node : rows.attentions) {
    const bool has_packed_queries = rows.packed.contains(node);
    const std::tuple way(node->operands[3], node->is_causal(), node->zeroes_masked_rows(), node->fill(),
                         has_packed_queries);
    if (!ways_to_mask.insert(way).second) continue;
    sights.emplace_back(has_packed_queries, masks.sight_of(*node, batch.attentions.at(node)));
    needed = needed | sights.back().second.keys;
  }
  // A needed query that attends to hidden keys needs them all. So does a NaN, which eager spreads to the other rows.
  Tensor all = needed;
  for (const auto& [has_packed_queries, sight] : sights) {
    const Tensor groping = has_packed_queries ? sight.groping_queries & needed : sight.groping_queries;
    all = all | any_token(groping | sight.blind_queries);
  }
  return all;
}

struct Spans {
  /// For each sequence: its first packed row, that row's position, and the number of rows.
  Tensor table;
  /// The first packed row of each sequence, and then the number of all rows.
  Tensor bounds;
  /// For each position of each sequence: whether it is in the span, and the nearest packed row.
  Tensor is_inside;
  Tensor row_of;
  Selection selection;
};

Spans find_spans(Graph& graph, const Tensor& needed) {
  const Shape& sizes = needed.sizes();
  const Tensor position = positions(sizes, 1);
  // A sequence of nothing but padding keeps one row, so that every position has a nearest one.
  const Tensor end = reduce(where(needed, position, 0), {1}, "max") + 1;
  const Tensor start = reduce(where(needed, position, end - 1), {1}, "min");
  const Tensor length = end - start;
  const Tensor totals = traced_tensor(graph.add(Prim::scan, {length.node}, {Shape{0}, std::string("sum")}));
  const Tensor first = totals - length;
  const Tensor nearest = minimum(maximum(position, start), end - 1);
  Spans spans{concat({first, start, length}, 1), pad(reshape(totals, {sizes[0]}), 0, 1, 0, 0), equal(nearest, position),
              first + (nearest - start)};

  const Sym count = graph.add_size(1, product(sizes).hint());
  graph.add(Prim::read, {reshape(slice(totals, 0, sizes[0] - 1, 1), {}).node}, {count});
  const auto by_row = [&](const Tensor& values) {
    return reshape(scatter(full({DType::i64, {count}}, 0), values, {spans.row_of}, replacing), {1, count}).node;
  };
  spans.selection = {.tokens = count, .sequence_of = by_row(positions(sizes, 0)), .position_of = by_row(nearest)};
  return spans;
}

class Packer {
 public:
  Packer(Graph& graph, const TokenAxes& batch, const NeededRows& rows, Spans spans)
      : graph_(graph),
        batch_(batch),
        rows_(rows),
        spans_(std::move(spans)),
        with_packed_keys_(rows.attentions.begin(), rows.attentions.end()),
        selector_(graph, spans_.selection, [this](const Node& node, const Axes& axes) {
          return rows_.packed.contains(&node) && batch_.axes.at(&node) == axes;
        }) {
    for (const Reader& reader : rows.readers) readers_.insert(reader.node);
  }

  /// Gives the replacement of a node that stays padded, or null.
  Node* visit(Node& node) {
    if (with_packed_keys_.contains(&node)) {
      Node* attention = attend(node.is_causal() ? *with_causal_rule_in_mask(graph_, node) : node, node);
      if (!rows_.packed.contains(&node)) return attention;
      const Axes& axes = batch_.axes.at(&node);
      selector_.set(&node, axes, graph_.reshape(attention, selector_.selected_sizes(node, axes)));
    } else if (rows_.packed.contains(&node)) {
      packed(&node);
    } else if (node.op == Prim::gather && rows_.packed.contains(node.operands[0])) {
      return gather_from_packed(node).node;
    } else if (readers_.contains(&node)) {
      return read_unpacked(node);
    } else if (node.op == Prim::reduce && node.kind() == "sum" && masked_.contains(node.operands[0])) {
      return sum_over_spans(node);
    }
    return nullptr;
  }

 private:
  Node* packed(Node* node) { return selector_.select(node, batch_.axes.at(node)); }

  Node* read_unpacked(const Node& reader) {
    std::vector<Node*> operands = reader.operands;
    const Axes* axes = nullptr;
    for (Node*& operand : operands) {
      if (!rows_.packed.contains(operand)) continue;
      axes = &batch_.axes.at(operand);
      operand = unpacked(operand, reader.op == Prim::mul || reader.op == Prim::matmul).node;
    }
    Node* result = graph_.add(reader.op, std::move(operands), reader.attributes);
    const auto is_zero = [](const Node* operand) { return operand->number() == 0.0; };
    if (reader.op == Prim::mul || (reader.op == Prim::where && std::ranges::any_of(reader.operands, is_zero)))
      masked_.emplace(result, std::pair(&reader, *axes));
    return result;
  }

  /// Mean pooling. It adds each sequence's own rows in order, so the padded length changes no bit.
  Node* sum_over_spans(const Node& sum) {
    const auto& [reader, axes] = masked_.at(sum.operands[0]);
    if (sum.dims() != Dims{axes.token->dim} || reader->sizes()[axes.token->dim] != batch_.tokens ||
        !is_float(sum.type.dtype))
      return nullptr;
    std::vector<Node*> operands = reader->operands;
    for (Node*& operand : operands) operand = selector_.select(operand, axes);
    const SplitShape split = split_shape(reader->sizes(), axes);
    Dims order = all_dims(static_cast<int>(split.sizes.size()));
    std::erase_if(order, [&](int dim) { return split.is_axis(dim); });
    const Sym width = product(pick(split.sizes, order));
    order.insert(order.begin(), {split.sequence, split.token});
    const Tensor terms = permute(with_split_axes(graph_.add(reader->op, operands), split), order);
    // In f32, a long sum would drift from eager's pairwise one.
    const Tensor rows = cast(reshape(terms, {spans_.selection.tokens, width}), DType::f64);
    Node* sums = graph_.add(Prim::segment_reduce, {rows.node, spans_.bounds.node}, {std::string("sum")});
    const Tensor by_sequence =
        reshape(cast(traced_tensor(sums), sum.type.dtype), with_size(pick(split.sizes, order), 1, 1));
    return reshape(permute(by_sequence, inverse_permutation(order)), sum.sizes()).node;
  }

  Node* attend(const Node& attention, const Node& original) {
    const Axes axes = batch_.of_attention(original, original.rank() - 2);
    const Sym others = original.sizes()[0] / batch_.sequences;
    std::vector<Node*> operands = attention.operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_packed = i == 0 ? rows_.packed.contains(&original) : i < 3;
      if (is_packed) operands[i] = selector_.select(operands[i], axes);
      if (others == 1) continue;
      Shape sizes = with_size(operands[i]->sizes(), 0, others);
      sizes.insert(sizes.begin(), is_packed ? 1 : batch_.sequences);
      operands[i] = graph_.reshape(operands[i], sizes);
    }
    operands.push_back(spans_.table.node);
    return graph_.add(Prim::attention, std::move(operands), attention.attributes);
  }

  /// A packed value with its axes as dimensions of their own. `split` is that of the padded value.
  Tensor with_split_axes(Node* packed, const SplitShape& split) const {
    const Shape sizes = with_size(with_size(split.sizes, split.sequence, 1), split.token, spans_.selection.tokens);
    return reshape(traced_tensor(packed), sizes);
  }

  /// Outside the spans it has zeros, or else repeats the nearest row.
  Tensor unpacked(Node* node, bool has_zeros) {
    const SplitShape split = split_shape(node->sizes(), batch_.axes.at(node));
    Tensors indices = indices_along(split.token, spread(spans_.row_of, split));
    indices[split.sequence] = full({DType::i64, split.sizes}, 0);
    const Tensor rows = gather(with_split_axes(packed(node), split), indices);
    return reshape(has_zeros ? where(spread(spans_.is_inside, split), rows, 0) : rows, node->sizes());
  }

  Tensor gather_from_packed(const Node& node) {
    Node* source = node.operands[0];
    const Axes& axes = batch_.axes.at(source);
    const SplitShape split = split_shape(source->sizes(), axes);
    Tensors indices;
    for (const Axis& part : split.parts)
      indices.push_back(part.size == 1 ? full({DType::i64, node.sizes()}, 0) : position_in(node, part));
    // A gather of all rows in order needs no index for each of its elements.
    const std::optional<Axes> own = gathered_axes(node, axes);
    indices[split.token] = own ? reshape(spread(spans_.row_of, split_shape(node.sizes(), *own)), node.sizes())
                               : gather(spans_.row_of, {indices[split.sequence], indices[split.token]});
    indices[split.sequence] = full({DType::i64, node.sizes()}, 0);
    return gather(with_split_axes(packed(source), split), indices);
  }

  /// The position along one factor of a dimension of a gather's source. The result's own positions need no division.
  static Tensor position_in(const Node& gather, const Axis& part) {
    if (const std::optional<Axes> own = gathered_axes(gather, {.token = part})) {
      const SplitShape split = split_shape(gather.sizes(), *own);
      return reshape(positions(split.sizes, split.token), gather.sizes());
    }
    return position_on(part, traced_tensor(gather.operands[part.dim + 1]), gather.operands[0]->sizes()[part.dim]);
  }

  Graph& graph_;
  const TokenAxes& batch_;
  const NeededRows& rows_;
  const Spans spans_;
  const std::unordered_set<const Node*> with_packed_keys_;
  std::unordered_set<const Node*> readers_;
  /// New values that are zero outside the spans, each with the reader that it replaces and its axes.
  std::unordered_map<const Node*, std::pair<const Node*, Axes>> masked_;
  RowSelector selector_;
};

std::string describe(const Node* obstacle) {
  if (obstacle == nullptr) return "no layer's rows depend only on their own tokens";
  if (obstacle->op == Prim::copy)
    return "a result, such as a hidden state or a KV cache, has a row for every position; with skip_padding=True, "
           "those of padding would be zeros";
  return fmt::format("padded rows are used by {}", obstacle->origin ? *obstacle->origin : obstacle->traits().name);
}

bool pack_one_batch(Graph& graph, PaddingReport& report) {
  Masks masks(graph);
  const std::vector<TokenAxes> batches = find_token_axes(graph, masks);
  if (batches.empty() && report.batches.empty()) report.obstacle = why_no_batch(graph, masks);
  for (const TokenAxes& batch : batches) {
    const NeededRows rows = find_needed_rows(graph, batch, masks);
    const auto is_product = [](const Node* node) { return node->op == Prim::matmul; };
    if (rows.attentions.empty() || std::ranges::none_of(rows.packed, is_product)) {
      report.obstacle = describe(rows.obstacle);
      continue;
    }
    const TraceScope trace(graph);
    const size_t first = graph.nodes.size();
    graph.origin = rows.attentions.back()->origin;
    Packer packer(graph, batch, rows, find_spans(graph, needed_tokens(batch, rows, masks)));
    move_to_front(graph, first);
    rewrite(graph, [&](Node& node) { return packer.visit(node); });
    remove_dead_code(graph);
    report.batches.push_back({batch.sequences * batch.tokens, graph.sizes.back()});
    return true;
  }
  return false;
}

}  // namespace

int pack_tokens(Graph& graph, PaddingReport& report) {
  const auto is_collective = [](const auto& node) { return node->op == Prim::collective; };
  if (computes_after_updates(graph) || !graph.linked_kernels.empty() || std::ranges::any_of(graph.nodes, is_collective))
    return 0;
  while (pack_one_batch(graph, report)) report.obstacle.clear();
  return static_cast<int>(report.batches.size());
}

}  // namespace fusee
