#include "passes/simplify/remove_noops.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "graph/index_values.h"
#include "graph/rewrite.h"
#include "passes/analysis/elements.h"
#include "passes/analysis/regions.h"

namespace fusee {
namespace {

/// The bits of precision of a floating-point type, or those that an integer's magnitude needs.
int64_t digits(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return 1;
    case DType::e5m2:
      return 3;
    case DType::e4m3:
      return 4;
    case DType::bf16:
      return 8;
    case DType::f16:
      return 11;
    case DType::f32:
      return 24;
    case DType::f64:
      return 53;
    default:
      return 8 * byte_size(dtype) - (is_signed_integer(dtype) ? 1 : 0);
  }
}

bool holds_every_value(DType wide, DType narrow) {
  if (is_float(narrow)) return wide == narrow || (is_float(wide) && byte_size(wide) > byte_size(narrow));
  return digits(wide) >= digits(narrow) && (is_float(wide) || lowest_integer(wide) <= lowest_integer(narrow));
}

bool is_filled_with(const Node* node, double value) {
  const std::optional<double> number = node->number();
  // Only floating point has two zeros.
  return number == value && (!is_float(node->type.dtype) || std::signbit(*number) == std::signbit(value));
}

/// The other operand of a binary node, if one is `neutral`.
Node* beside(const Node& node, double neutral) {
  if (is_filled_with(node.operands[1], neutral)) return node.operands[0];
  return node.traits().commutative && is_filled_with(node.operands[0], neutral) ? node.operands[1] : nullptr;
}

/// The positions `start + step * i` along a gather's source, for `i` along dimension `along` of its result.
struct Run {
  Sym start;
  Sym step = 1;
  /// Negative if there is only one position.
  int along = -1;
};

std::optional<Run> as_run(const Sym& value, const Index& positions) {
  Run run{value};
  for (int dim = 0; dim < std::ssize(positions); ++dim) {
    if (positions[dim].is_constant() || !mentions(value, positions[dim])) continue;
    const std::optional<Sym> step = slope(value, positions[dim]);
    if (run.along >= 0 || !step || !step->is_constant()) return std::nullopt;
    run = {value - *step * positions[dim], *step, dim};
  }
  return run;
}

class Simplifier {
 public:
  explicit Simplifier(Graph& graph) : graph_(graph) {
    for (const auto& node : graph.nodes)
      if (node->op == Prim::update)
        for (const Node* part = node->operands[1]; part != node->operands[0]; part = part->operands[0])
          destinations_.insert(part);
  }

  /// What to use in place of `node`, which may be itself.
  Node* simplest(Node* node) {
    while (Node* simpler = simplify(*node)) node = simpler;
    return node;
  }

 private:
  Node* add(Prim op, std::vector<Node*> operands, Attributes attributes) {
    return simplest(graph_.add(op, std::move(operands), std::move(attributes)));
  }

  Node* simplify(const Node& node) {
    if (Node* full = refill(graph_, node)) return full;
    // An empty batch then reads no weight, which may have been packed and released.
    const bool is_pure = node.traits().family > Family::source && node.traits().family < Family::storage;
    if (is_pure && std::ranges::count(node.sizes(), 0) > 0 && !destinations_.contains(&node))
      return graph_.full(node.type, 0);
    switch (node.op) {
      case Prim::reshape:
      case Prim::expand:
        return resize(node);
      case Prim::permute:
        return permute(node);
      case Prim::slice:
        return slice(node);
      case Prim::slice_scatter:
        return slice_scatter(node);
      case Prim::concat:
        return concat(node);
      case Prim::gather:
        return gather(node);
      case Prim::check_index:
        return check_index(node);
      case Prim::cast:
        return cast(node);
      case Prim::where:
        return where(node);
      case Prim::less:
      case Prim::less_equal:
        return compare(node);
      case Prim::mul:
      case Prim::div:
        return beside(node, 1);
      // -0.0 + 0.0 is 0.0, so the zero that changes nothing is the negative one.
      case Prim::add:
        return beside(node, -0.0);
      case Prim::sub:
      case Prim::bit_or:
      case Prim::bit_xor:
        return beside(node, 0);
      case Prim::bit_and:
        return beside(node, node.type.dtype == DType::boolean ? 1 : -1);
      default:
        return nullptr;
    }
  }

  Node* resize(const Node& node) {
    Node* source = node.operands[0];
    if (source->sizes() == node.sizes()) return source;
    if (source->op != node.op) return nullptr;
    source = source->operands[0];
    return source->sizes() == node.sizes() ? source : graph_.replay(node, source);
  }

  Node* permute(const Node& node) {
    Node* source = node.operands[0];
    Dims moved = node.dims();
    std::erase_if(moved, [&](int dim) { return source->sizes()[dim] == 1; });
    // Moving dimensions of size 1 keeps the elements' order, and as a reshape it merges with its neighbours.
    if (std::ranges::is_sorted(moved)) return graph_.reshape(source, node.sizes());
    if (source->op != Prim::permute) return nullptr;
    return graph_.add(Prim::permute, source->operands, {pick(as_shape(source->dims()), node.dims())});
  }

  Node* slice(const Node& node) {
    Node* source = node.operands[0];
    const Region region = region_of(node);
    if (region.covers(source->sizes())) return source;
    if (source->op == Prim::slice_scatter && region_of(*source) == region) return source->operands[1];
    if (source->op == Prim::concat && source->dim() == region.dim) return part_at(*source, region);
    if (source->op != Prim::slice || source->dim() != region.dim) return nullptr;
    const Region outer = region_of(*source);
    return graph_.add(
        Prim::slice, source->operands,
        {Sym(region.dim), outer.start + region.start * outer.step, region.size, region.step * outer.step});
  }

  static Node* part_at(const Node& concat, const Region& region) {
    Sym start = 0;
    for (Node* part : concat.operands) {
      if (region == Region{region.dim, start, part->sizes()[region.dim], 1}) return part;
      start = start + part->sizes()[region.dim];
    }
    return nullptr;
  }

  Node* slice_scatter(const Node& node) {
    Node* base = node.operands[0];
    Node* value = node.operands[1];
    const Region region = region_of(node);
    if (region.covers(base->sizes())) return value;
    if (region.size == 0) return base;
    if (value->op == Prim::slice && value->operands[0] == base && region_of(*value) == region) return base;
    if (base->op == Prim::slice_scatter && region_of(*base) == region) return graph_.replay(node, base->operands[0]);
    return nullptr;
  }

  Node* concat(const Node& node) {
    std::vector<Node*> parts = node.operands;
    std::erase_if(parts, [&](const Node* part) { return part->sizes()[node.dim()] == 0; });
    if (parts.size() <= 1) return parts.empty() ? node.operands[0] : parts[0];
    return parts.size() < node.operands.size() ? graph_.add(Prim::concat, parts, node.attributes) : nullptr;
  }

  /// A gather whose indices count along dimensions of the result, in their order, is a chain of views.
  Node* gather(const Node& node) {
    if (product(node.sizes()).hint() == 0) return nullptr;
    Node* source = node.operands[0];
    const Index positions = every_position(node.sizes());
    std::vector<Run> runs;
    Shape counted(node.rank(), 1);
    for (int dim = 0, previous = -1; dim < source->rank(); ++dim) {
      const std::optional<Sym> value = index_value(*node.operands[dim + 1], positions);
      const std::optional<Run> run = value ? as_run(*value, positions) : std::nullopt;
      if (!run || !proves_within(*value, source->sizes()[dim])) return nullptr;
      runs.push_back(*run);
      if (run->along < 0) continue;
      if (run->along <= std::exchange(previous, run->along)) return nullptr;
      counted[run->along] = node.sizes()[run->along];
    }
    // Writes to one place happen in order through a gather, which they would not through an expand.
    if (counted != node.sizes() && destinations_.contains(&node)) return nullptr;
    for (int dim = 0; dim < std::ssize(runs); ++dim) {
      const Run& run = runs[dim];
      source = add(Prim::slice, {source}, {Sym(dim), run.start, run.along < 0 ? Sym(1) : counted[run.along], run.step});
    }
    return add(Prim::expand, {add(Prim::reshape, {source}, {counted})}, {node.sizes()});
  }

  Node* check_index(const Node& node) {
    Node* index = node.operands[0];
    const std::optional<Sym> value = index_value(*index, every_position(node.sizes()));
    if (value && proves_within(*value, node.size())) return index;
    // An index that repeats is checked once, so that its readers can see that it repeats.
    for (int dim = 0; dim < node.rank(); ++dim)
      if (const Sym& size = node.sizes()[dim]; size != 1 && proves_at_most(1, size) && is_constant_along(index, dim))
        index = add(Prim::slice, {index}, {Sym(dim), Sym(0), Sym(1), Sym(1)});
    if (index == node.operands[0]) return nullptr;
    return add(Prim::expand, {graph_.replay(node, index)}, {node.sizes()});
  }

  /// Masks begin as comparisons of positions, some of which hold everywhere.
  Node* compare(const Node& node) {
    if (node.operands[0]->type.dtype != DType::i64) return nullptr;
    const Index positions = every_position(node.sizes());
    const std::optional<Sym> a = index_value(*node.operands[0], positions);
    const std::optional<Sym> b = a ? index_value(*node.operands[1], positions) : std::nullopt;
    if (!b) return nullptr;
    const Sym lowest = node.op == Prim::less ? *a + 1 : *a;
    if (proves_at_most(lowest, *b)) return graph_.full(node.type, 1);
    return proves_at_most(*b + 1, lowest) ? graph_.full(node.type, 0) : nullptr;
  }

  Node* cast(const Node& node) {
    Node* source = node.operands[0];
    if (source->type.dtype == node.type.dtype) return source;
    if (source->op != Prim::cast || !holds_every_value(source->type.dtype, source->operands[0]->type.dtype))
      return nullptr;
    return graph_.replay(node, source->operands[0]);
  }

  static Node* where(const Node& node) {
    if (const std::optional<double> condition = node.operands[0]->number())
      return node.operands[*condition != 0 ? 1 : 2];
    return node.operands[1] == node.operands[2] ? node.operands[1] : nullptr;
  }

  Graph& graph_;
  std::unordered_set<const Node*> destinations_;
};

}  // namespace

int remove_noops(Graph& graph) {
  Simplifier simplifier(graph);
  return rewrite(graph, [&](Node& node) { return simplifier.simplest(&node); });
}

}  // namespace fusee
