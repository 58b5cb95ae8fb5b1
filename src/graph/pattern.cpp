#include "graph/pattern.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "graph/rewrite.h"

namespace fusee {

struct Pattern::Form {
  /// With an operation, `parts` are its operands. Without, they are choices; and no choices means any value.
  std::optional<Prim> op;
  std::vector<Pattern> parts;
  std::function<bool(const Node&)> test;
  /// Equal numbers need not be one node.
  bool binds = true;
};

namespace {

/// Backtracking search: each step calls `rest` for every way in which it matches, until one succeeds.
class Matcher {
 public:
  using Rest = FunctionRef<bool()>;

  Match match;

  bool matches(const Pattern& pattern, Node* node, Rest rest) {
    const Pattern::Form& form = *pattern.form();
    if (const Node* earlier = match[pattern]) return earlier == node && rest();
    if (form.op && (node->op != *form.op || node->operands.size() != form.parts.size())) return false;
    if (form.test && !form.test(*node)) return false;
    if (form.binds) match.bound.emplace_back(&form, node);
    if (parts_match(form, node, rest)) return true;
    if (form.binds) match.bound.pop_back();
    return false;
  }

 private:
  bool parts_match(const Pattern::Form& form, Node* node, Rest rest) {
    if (form.parts.empty()) return rest();
    if (!form.op)
      return std::ranges::any_of(form.parts, [&](const Pattern& choice) { return matches(choice, node, rest); });
    if (all_match(form.parts, node->operands, rest)) return true;
    return node->traits().commutative && all_match(form.parts, std::vector{node->operands[1], node->operands[0]}, rest);
  }

  bool all_match(std::span<const Pattern> patterns, std::span<Node* const> nodes, Rest rest) {
    if (patterns.empty()) return rest();
    return matches(patterns[0], nodes[0], [&] { return all_match(patterns.subspan(1), nodes.subspan(1), rest); });
  }
};

int height(const Pattern& pattern) {
  int tallest = 0;
  for (const Pattern& part : pattern.form()->parts) tallest = std::max(tallest, height(part));
  return tallest + (pattern.form()->op ? 1 : 0);
}

class RuleApplier {
 public:
  RuleApplier(Graph& graph, const std::vector<Rule>& rules) : rules_(rules) {
    if (std::ranges::all_of(rules, [](const Rule& rule) { return rule.outputs.size() == 1; })) return;
    users_ = users_of(graph);
    for (const auto& node : graph.nodes) ahead_.insert(node.get());
  }

  void visit(Node& node, Replacements& replacements) {
    ahead_.erase(&node);
    for (const Rule& rule : rules_)
      if (Matcher matcher;
          matcher.matches(rule.outputs[0], &node, [&] { return finish(rule, 1, matcher, replacements); }))
        return;
  }

 private:
  /// The nodes not yet visited that lie at most `steps` uses downstream of what has matched so far.
  std::vector<Node*> downstream(const Match& match, int steps) {
    std::vector<Node*> found;
    for (const auto& [form, node] : match.bound) found.push_back(node);
    for (size_t begin = 0; steps > 0; --steps)
      for (const size_t end = found.size(); begin < end; ++begin)
        for (Node* user : users_[found[begin]]) found.push_back(user);
    std::erase_if(found, [&](const Node* node) { return !ahead_.contains(node); });
    return found;
  }

  bool finish(const Rule& rule, size_t output, Matcher& matcher, Replacements& replacements) {
    if (output < rule.outputs.size()) {
      return std::ranges::any_of(downstream(matcher.match, height(rule.outputs[output])), [&](Node* candidate) {
        return !replacements.contains(candidate) && matcher.matches(rule.outputs[output], candidate, [&] {
          return finish(rule, output + 1, matcher, replacements);
        });
      });
    }
    // The replacements go right after the first output, so what they are built from must exist by then.
    for (const auto& [form, node] : matcher.match.bound)
      if (!form->op && form->parts.empty() && ahead_.contains(node)) return false;
    const std::vector<Node*> results = rule.replace(matcher.match);
    for (size_t i = 0; i < results.size(); ++i) replacements[matcher.match[rule.outputs[i]]] = results[i];
    return !results.empty();
  }

  const std::vector<Rule>& rules_;
  Users users_;
  std::unordered_set<const Node*> ahead_;
};

}  // namespace

Pattern::Pattern(Form form) : form_(std::make_shared<const Form>(std::move(form))) {}
Pattern::Pattern() : Pattern(Form{}) {}
Pattern::Pattern(Prim op, std::vector<Pattern> operands) : Pattern(Form{.op = op, .parts = std::move(operands)}) {}

Pattern::Pattern(double number)
    : Pattern(Form{.test =
                       [number](const Node& node) {
                         const double tolerance = node.type.dtype == DType::f64 ? 1e-15 : 1e-7;
                         const std::optional<double> value = node.number();
                         return value && std::abs(*value - number) <= tolerance * std::abs(number);
                       },
                   .binds = false}) {}

Pattern Pattern::when(std::function<bool(const Node&)> test) const {
  return Pattern(Form{.parts = {*this}, .test = std::move(test)});
}

Pattern either(std::vector<Pattern> choices) { return Pattern(Pattern::Form{.parts = std::move(choices)}); }

Pattern any_number() {
  return Pattern().when([](const Node& node) { return node.number().has_value(); });
}

Node* Match::operator[](const Pattern& pattern) const {
  const auto found = std::ranges::find(bound, pattern.form(), &decltype(bound)::value_type::first);
  return found == bound.end() ? nullptr : found->second;
}

Rule rule(const Pattern& output, std::function<Node*(const Match&)> replace) {
  return {{output}, [replace = std::move(replace)](const Match& match) {
            Node* result = replace(match);
            return result != nullptr ? std::vector{result} : std::vector<Node*>{};
          }};
}

int apply_rules(Graph& graph, const std::vector<Rule>& rules) {
  RuleApplier applier(graph, rules);
  return rewrite_many(graph, [&](Node& node, Replacements& replacements) { applier.visit(node, replacements); });
}

}  // namespace fusee
