#include "passes/simplify/merge_duplicates.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "graph/rewrite.h"

namespace fusee {
namespace {

size_t combine(size_t seed, size_t value) { return (std::rotl(seed, 23) ^ value) * 0x9e3779b97f4a7c15ULL; }

size_t hash_of(const Attribute& attribute) {
  if (const auto* size = std::get_if<Sym>(&attribute)) return size->hash();
  if (const auto* real = std::get_if<double>(&attribute)) return std::bit_cast<uint64_t>(*real);
  if (const auto* text = std::get_if<std::string>(&attribute)) return std::hash<std::string>()(*text);
  size_t hash = 0;
  if (const auto* shape = std::get_if<Shape>(&attribute))
    for (const Sym& size : *shape) hash = combine(hash, size.hash());
  return hash;
}

/// Real numbers compare by their bits: -0.0 is not 0.0, and a NaN is itself.
bool identical(const Attribute& a, const Attribute& b) {
  if (std::holds_alternative<double>(a) && std::holds_alternative<double>(b)) return hash_of(a) == hash_of(b);
  return a == b;
}

struct OperationHash {
  size_t operator()(const Node* node) const {
    auto hash = static_cast<size_t>(node->op);
    for (const Node* operand : node->operands) hash = combine(hash, std::hash<const Node*>()(operand));
    for (const Attribute& attribute : node->attributes) hash = combine(hash, hash_of(attribute));
    return hash;
  }
};

struct SameOperation {
  bool operator()(const Node* a, const Node* b) const {
    return a->op == b->op && a->operands == b->operands && std::ranges::equal(a->attributes, b->attributes, identical);
  }
};

}  // namespace

int merge_duplicates(Graph& graph) {
  // An update gives its storage a new name, so reads on either side of it never look alike.
  std::unordered_set<Node*, OperationHash, SameOperation> seen(graph.nodes.size());
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op == Prim::input || node.op == Prim::cut || node.is(Family::storage)) return nullptr;
    return *seen.insert(&node).first;
  });
}

}  // namespace fusee
