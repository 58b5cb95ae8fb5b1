// Composites of loss functions.

#include <numbers>

#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// PyTorch numbers the reductions: none, mean, sum.
Tensor reduced(const Tensor& losses, int reduction) {
  return reduction == 0 ? losses : aten(reduction == 1 ? "mean" : "sum", losses);
}

/// Computes `loss` of the operands, once they are widened and broadcast, and reduces that.
Tensor pointwise_loss(const std::vector<Operand>& operands, int reduction, FunctionRef<Tensor(const Tensors&)> loss) {
  const DType dtype = floating(result_type(operands));
  return cast(reduced(loss(promoted(operands, dtype)), reduction), dtype);
}

Tensor negative_log_likelihood(const Tensor& x, const Tensor& target, Any weight, int reduction, Any ignored) {
  if (x.rank() <= 2) return aten("nll_loss_forward", x, target, weight, reduction, ignored);
  const Tensor rows = reshape(aten("movedim.int", x, 1, -1), {target.numel(), x.size(1)});
  const Tensor loss = aten("nll_loss_forward", rows, reshape(target, {target.numel()}), weight, reduction, ignored);
  return reduction == 0 ? reshape(loss, target.sizes()) : loss;
}

/// Labels may also be probabilities. Smoothing mixes them with the uniform distribution.
Tensor cross_entropy(const Tensor& x, const Tensor& target, const std::optional<Tensor>& weight, int reduction,
                     const Sym& ignored, double smoothing) {
  const int classes = x.rank() > 1 ? 1 : 0;
  const Tensor logs = aten("_log_softmax", x, classes, false);
  const bool is_soft = is_float(target.dtype());
  if (!is_soft && smoothing == 0) return negative_log_likelihood(logs, target, weight, reduction, ignored);
  const Tensor weighted = weight ? widen(logs) * placed_at(widen(*weight), classes, x.rank()) : widen(logs);
  const auto against = [&](const Tensor& shares) {
    return -squeeze(reduce(weighted * shares, {classes}, "sum"), {classes});
  };
  const Tensor uniform = smoothing / full({weighted.dtype(), {}}, x.size(classes));
  if (is_soft)
    return cast(reduced(against(cast(target, weighted.dtype()) * (1 - smoothing) + uniform), reduction), x.dtype());
  const Tensor counts = not_equal(target, ignored);
  const Tensor own = widen(negative_log_likelihood(logs, target, weight, 0, ignored));
  Tensor loss = reduced(own * (1 - smoothing) + where(counts, against(uniform), 0), reduction == 0 ? 0 : 2);
  if (reduction == 1) {
    const Tensor each = weight ? widen(aten("take", *weight, where(counts, target, 0))) : full(own.type, 1);
    loss = loss / aten("sum", where(counts, each, 0));
  }
  return cast(loss, x.dtype());
}

Tensor cosine_embedding(const Tensor& a, const Tensor& b, const Tensor& target, double margin, int reduction) {
  const auto dot = [&](const Tensor& x, const Tensor& y) {
    return aten("sum.dim_IntList", aten("mul.Tensor", widen(x), widen(y)), Dims{target.rank()});
  };
  const Tensor loss = pointwise_loss({dot(a, b), dot(a, a), dot(b, b)}, 0, [&](const Tensors& dots) {
    const Tensor cosine = dots[0] / sqrt((dots[1] + 1e-12) * (dots[2] + 1e-12));
    return where(aten("eq.Scalar", target, 1), 1 - cosine,
                 where(aten("eq.Scalar", target, -1), maximum(cosine - margin, 0), 0));
  });
  return cast(reduced(loss, reduction), floating(result_type({a, b})));
}

Tensor hinge_embedding(const Tensor& x, const Tensor& target, double margin, int reduction) {
  return pointwise_loss({x}, reduction, [&](const Tensors& wide) {
    return where(aten("eq.Scalar", target, 1), 0, maximum(margin - wide[0], 0)) +
           where(aten("eq.Scalar", target, -1), 0, wide[0]);
  });
}

Tensor margin_ranking(const Tensor& a, const Tensor& b, const Tensor& target, double margin, int reduction) {
  return pointwise_loss({a, b, target}, reduction,
                        [&](const Tensors& wide) { return maximum(margin - wide[2] * (wide[0] - wide[1]), 0); });
}

Tensor kl_divergence(const Tensor& x, const Tensor& target, int reduction, bool is_logarithm) {
  return pointwise_loss({x, target}, reduction, [&](const Tensors& wide) {
    const Tensor& t = wide[1];
    return is_logarithm ? exp(t) * (t - wide[0]) : aten("xlogy.Tensor", t, t) - t * wide[0];
  });
}

Tensor poisson(const Tensor& x, const Tensor& target, bool is_logarithm, bool adds_stirling, double eps,
               int reduction) {
  return pointwise_loss({x, target}, reduction, [&](const Tensors& wide) {
    const Tensor& t = wide[1];
    const Tensor loss = is_logarithm ? exp(wide[0]) - t * wide[0] : wide[0] - t * log(wide[0] + eps);
    if (!adds_stirling) return loss;
    return loss + where(less_equal(t, 1), 0, t * log(t) - t + 0.5 * log(2 * std::numbers::pi * t));
  });
}

Tensor triplet(Any anchor, Any positive, Any negative, double margin, Any order, Any eps, bool swaps, int reduction) {
  const auto distance = [&](Any a, Any b) { return aten("pairwise_distance", a, b, order, eps); };
  const Tensor far =
      swaps ? aten("minimum", distance(anchor, negative), distance(positive, negative)) : distance(anchor, negative);
  return pointwise_loss({distance(anchor, positive), far}, reduction,
                        [&](const Tensors& wide) { return maximum(margin + wide[0] - wide[1], 0); });
}

}  // namespace

void define_loss_composites(Registry& ops) {
  constexpr std::string_view labels =
      "Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100";
  for (const char* name : {"nll_loss", "nll_loss2d", "nll_loss_nd"})
    ops.composite(fmt::format("aten::{}({}) -> Tensor", name, labels), negative_log_likelihood);
  ops.composite(fmt::format("aten::cross_entropy_loss({}, float label_smoothing=0.) -> Tensor", labels), cross_entropy);
  ops.composite(
      "aten::l1_loss(Tensor self, Tensor target, int reduction=1) -> Tensor",
      [](Any x, Any target, int reduction) { return reduced(aten("abs", aten("sub.Tensor", x, target)), reduction); });
  constexpr std::string_view pairs = "Tensor input1, Tensor input2, Tensor target, float margin=0., int reduction=1";
  ops.composite(fmt::format("aten::cosine_embedding_loss({}) -> Tensor", pairs), cosine_embedding);
  ops.composite(fmt::format("aten::margin_ranking_loss({}) -> Tensor", pairs), margin_ranking);
  ops.composite("aten::hinge_embedding_loss(Tensor self, Tensor target, float margin=1., int reduction=1) -> Tensor",
                hinge_embedding);
  ops.composite("aten::kl_div(Tensor self, Tensor target, int reduction=1, *, bool log_target=False) -> Tensor",
                kl_divergence);
  ops.composite(
      "aten::poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, int reduction) -> "
      "Tensor",
      poisson);
  ops.composite(
      "aten::triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1., float p=2., float "
      "eps=1e-06, bool swap=False, int reduction=1) -> Tensor",
      triplet);
  ops.composite(
      "aten::multilabel_margin_loss(Tensor self, Tensor target, int reduction=1) -> Tensor",
      [](Any x, Any target, Any reduction) { return aten("multilabel_margin_loss_forward", x, target, reduction); });
}

}  // namespace fusee
