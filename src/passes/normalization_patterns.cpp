#include "passes/normalization_patterns.h"

namespace fusee {
namespace {

Pattern reduction(const Pattern& values, const char* kind) {
  return Pattern(Prim::reduce, {values}).when([kind](const Node& node) {
    return node.op == Prim::reduce && node.text(1) == kind && !node.shape(0).empty();
  });
}

Pattern function(const char* name, std::vector<Pattern> operands) {
  return Pattern(Prim::libm, std::move(operands)).when([name](const Node& node) {
    return node.op == Prim::libm && node.text(0) == name;
  });
}

bool divides_sum_by_count(const Node& node) {
  if (node.op != Prim::div || node.operands[0]->op != Prim::reduce || node.operands[1]->op != Prim::full) return false;
  const Node& sum = *node.operands[0];
  const Node& divisor = *node.operands[1];
  const Sym count = product(pick(sum.operands[0]->sizes(), sum.dims(0)));
  return count.is_constant() ? divisor.number() == static_cast<double>(count.constant())
                             : divisor.attributes[2] == Attribute(count);
}

}  // namespace

Pattern mean_of(const Pattern& values) {
  return either({reduction(values, "mean"), (reduction(values, "sum") / Pattern()).when(divides_sum_by_count)});
}

Dims averaged_dims(const Node& mean) { return (mean.op == Prim::reduce ? mean : *mean.operands[0]).dims(0); }

DivisionByRoot::DivisionByRoot(const Pattern& value, const Pattern& a, const Pattern& b) : mean_square(mean_of(a * b)) {
  const Pattern padded = mean_square + eps;
  const Pattern root = either({{Prim::sqrt, {padded}}, function("pow", {padded, 0.5})});
  const Pattern inverse_root = either({1.0 / root, function("pow", {padded, -0.5})});
  const Pattern weighted = either({value, weight * value});
  whole = either({weighted / Pattern(Prim::expand, {root}), weighted * Pattern(Prim::expand, {inverse_root})});
}

Node* DivisionByRoot::replacement(Graph& graph, const Match& match, Prim norm, Node* x) const {
  Node* normalized = graph.add(norm, {x}, {as_shape(averaged_dims(*match[mean_square])), *match[eps]->number()});
  return match[weight] != nullptr ? graph.add(Prim::mul, {match[weight], normalized}) : normalized;
}

}  // namespace fusee
