#include "graph/resemblance.h"

#include <algorithm>
#include <bit>
#include <map>

namespace fusee {
namespace {

// A sum of many like terms resembles itself in every order.
constexpr size_t most_resemblances = 16;

using Pair = std::pair<const Node*, const Node*>;

bool is_transparent(const Node* node) { return node->is(Family::view) || node->op == Prim::cast; }

std::vector<const Node*> chain_from(const Node* node) {
  std::vector<const Node*> chain{node};
  while (is_transparent(chain.back())) chain.push_back(chain.back()->operands[0]);
  return chain;
}

/// An input is likeliest to be as many views and casts away from its use as it is in the example.
std::vector<const Node*> candidates_for(const Pair& use) {
  std::vector<const Node*> chain = chain_from(use.second);
  const auto likeliest = chain.begin() + std::min(std::ssize(chain_from(use.first)), std::ssize(chain)) - 1;
  std::rotate(chain.begin(), likeliest, chain.end());
  return chain;
}

/// `pending` pairs nodes of the example with those that they must resemble. `met` has the first pair of each value.
void search(std::vector<Pair> pending, std::map<const Node*, Pair> met, const std::vector<Node*>& inputs,
            std::vector<Candidates>& found) {
  while (!pending.empty()) {
    if (found.size() == most_resemblances) return;
    const Pair use = pending.back();
    pending.pop_back();
    const Node* example = underlying(use.first);
    const Node* node = underlying(use.second);
    const auto [earlier, is_new] = met.try_emplace(example, use);
    if (!is_new && !same_computation(underlying(earlier->second.second), node)) return;
    if (!is_new || example->op == Prim::input) continue;
    if (example->op != node->op || example->operands.size() != node->operands.size()) return;
    if (node->traits().commutative && node->operands[0] != node->operands[1]) {
      std::vector<Pair> in_order = pending;
      for (size_t i = 0; i < 2; ++i) in_order.emplace_back(example->operands[i], node->operands[i]);
      search(std::move(in_order), met, inputs, found);
      for (size_t i = 0; i < 2; ++i) pending.emplace_back(example->operands[i], node->operands[1 - i]);
    } else {
      for (size_t i = 0; i < node->operands.size(); ++i) pending.emplace_back(example->operands[i], node->operands[i]);
    }
  }
  Candidates candidates;
  for (const Node* input : inputs) {
    if (!met.contains(input)) return;
    candidates.push_back(candidates_for(met[input]));
  }
  found.push_back(std::move(candidates));
}

bool identical(const Attribute& a, const Attribute& b) {
  if (!std::holds_alternative<double>(a) || !std::holds_alternative<double>(b)) return a == b;
  return std::bit_cast<uint64_t>(std::get<double>(a)) == std::bit_cast<uint64_t>(std::get<double>(b));
}

bool same(const Node* a, const Node* b, std::map<Pair, bool>& known) {
  if (a == b) return true;
  if (a->op != b->op || a->op == Prim::input || a->is(Family::storage)) return false;
  if (!std::ranges::equal(a->attributes, b->attributes, identical)) return false;
  if (const auto entry = known.find({a, b}); entry != known.end()) return entry->second;
  const auto agree = [&](const Node* x, const Node* y) { return same(x, y, known); };
  const bool is_same =
      std::ranges::equal(a->operands, b->operands, agree) ||
      (a->traits().commutative && agree(a->operands[0], b->operands[1]) && agree(a->operands[1], b->operands[0]));
  return known[{a, b}] = is_same;
}

}  // namespace

const Node* underlying(const Node* node) {
  while (is_transparent(node)) node = node->operands[0];
  return node;
}

std::vector<Candidates> resemblances(const Node* example, const std::vector<Node*>& inputs, const Node* node) {
  std::vector<Candidates> found;
  search({{example, node}}, {}, inputs, found);
  return found;
}

bool same_computation(const Node* a, const Node* b) {
  std::map<Pair, bool> known;
  return same(a, b, known);
}

}  // namespace fusee
