#include "passes/recognize/normalization_patterns.h"

namespace fusee {
namespace {

Pattern reduction(const Pattern& values, const char* kind) {
  return Pattern(Prim::reduce, {values}).when([kind](const Node& node) {
    return node.op == Prim::reduce && node.kind() == kind && !node.dims().empty();
  });
}

Pattern function(const char* name, std::vector<Pattern> operands) {
  return Pattern(Prim::libm, std::move(operands)).when([name](const Node& node) {
    return node.op == Prim::libm && node.function() == name;
  });
}

/// Statistics may drop the dimensions that they reduce, and get them back at any later step.
Pattern reshaped(const Pattern& step) { return either({step, Pattern(Prim::reshape, {step})}); }

/// The reduction in a mean, if it is one or divides one.
const Node& reduction_in(const Node& mean) {
  if (mean.op != Prim::div) return mean;
  return mean.operands[0]->op == Prim::reshape ? *mean.operands[0]->operands[0] : *mean.operands[0];
}

bool divides_sum_by_count(const Node& node) {
  const Node& sum = reduction_in(node);
  if (node.op != Prim::div || sum.op != Prim::reduce || node.operands[1]->op != Prim::full) return false;
  const Node& divisor = *node.operands[1];
  const Sym count = product(pick(sum.operands[0]->sizes(), sum.dims()));
  return count.is_constant() ? divisor.number() == static_cast<double>(count.constant())
                             : divisor.value() == Attribute(count);
}

}  // namespace

Pattern mean_of(const Pattern& values) {
  return either(
      {reduction(values, "mean"), (reshaped(reduction(values, "sum")) / Pattern()).when(divides_sum_by_count)});
}

Dims averaged_dims(const Node& mean) { return reduction_in(mean).dims(); }

Pattern spread(const Pattern& statistic) { return {Prim::expand, {reshaped(statistic)}}; }

bool spreads_back(const Node& expand, const Node& mean) {
  return expand.operands[0]->sizes() == reduction_in(mean).sizes();
}

DivisionByRoot::DivisionByRoot(const Pattern& value, const Pattern& a, const Pattern& b) : mean_square(mean_of(a * b)) {
  const Pattern padded = reshaped(reshaped(mean_square) + eps);
  const Pattern root = either({{Prim::sqrt, {padded}}, function("pow", {padded, 0.5})});
  const Pattern weighted = either({value, weight * value});
  divisor = spread(root);
  factor = spread(either({1.0 / reshaped(root), function("pow", {padded, -0.5})}));
  whole = either({weighted / divisor, weighted * factor});
}

Node* DivisionByRoot::replacement(Graph& graph, const Match& match, Prim norm, Node* x) const {
  if (!spreads_back(*(match[divisor] != nullptr ? match[divisor] : match[factor]), *match[mean_square])) return nullptr;
  Node* normalized = graph.add(norm, {x}, {as_shape(averaged_dims(*match[mean_square])), *match[eps]->number()});
  return match[weight] != nullptr ? graph.add(Prim::mul, {match[weight], normalized}) : normalized;
}

}  // namespace fusee
