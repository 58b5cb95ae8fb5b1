// Loss functions, which evaluation reports and which models compute when they are given labels.

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

/// PyTorch's numbers for the reductions.
constexpr int keeps_each = 0;
constexpr int takes_mean = 1;

Tensor overall(const Tensor& x, const std::string& kind) { return reshape(reduce(x, all_dims(x.rank()), kind), {}); }

Tensor reduced(const Tensor& losses, int reduction, DType dtype) {
  return cast(reduction == keeps_each ? losses : overall(losses, reduction == takes_mean ? "mean" : "sum"), dtype);
}

Tensor weighted(const Tensor& losses, const MaybeTensor& weight) {
  return weight ? losses * full(losses.type, *weight) : losses;
}

Tensor checked(const Tensor& index, const Sym& size) {
  return call_primitive(Prim::check_index, {cast(index, DType::i64)}, {size, false});
}

/// `log(1 + exp(x))`, without overflow.
Tensor softplus(const Tensor& x) { return maximum(x, 0) + libm("log1p", exp(-abs(x))); }

Tensor pairwise(const Tensor& x, const Tensor& target, DType dtype, int reduction,
                FunctionRef<Tensor(const Tensor&, const Tensor&)> loss) {
  require<Unsupported>(is_float(dtype), "a loss needs floating-point operands");
  const Tensors operands = promoted({x, target}, dtype);
  return reduced(loss(operands[0], operands[1]), reduction, dtype);
}

Tensor of_distance(const Tensor& x, const Tensor& target, int reduction, FunctionRef<Tensor(const Tensor&)> loss) {
  return pairwise(x, target, result_type({x, target}), reduction,
                  [&](const Tensor& a, const Tensor& b) { return loss(abs(a - b)); });
}

Tensor squared_error(const Tensor& x, const Tensor& target, int reduction) {
  return of_distance(x, target, reduction, [](const Tensor& d) { return d * d; });
}

Tensor smooth_absolute_error(const Tensor& x, const Tensor& target, int reduction, double beta) {
  require<Unsupported>(beta >= 0, "beta is negative");
  return of_distance(x, target, reduction,
                     [=](const Tensor& d) { return where(less(d, beta), 0.5 * d * d / beta, d - beta / 2); });
}

Tensor huber(const Tensor& x, const Tensor& target, int reduction, double delta) {
  require<Unsupported>(delta > 0, "delta is not positive");
  return of_distance(x, target, reduction,
                     [=](const Tensor& d) { return where(less(d, delta), 0.5 * d * d, delta * (d - delta / 2)); });
}

Tensor soft_margin(const Tensor& x, const Tensor& target, int reduction) {
  return pairwise(x, target, x.dtype(), reduction,
                  [](const Tensor& a, const Tensor& b) { return libm("log1p", exp(-(a * b))); });
}

Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, const MaybeTensor& weight, int reduction) {
  constexpr double lowest_logarithm = -100;
  return pairwise(x, target, x.dtype(), reduction, [&](const Tensor& p, const Tensor& y) {
    // Eager refuses what is not a probability. Only an index can raise from a kernel, so this is one: 0, or too large.
    const Tensor is_valid = less_equal(0, minimum(p, y)) & less_equal(maximum(p, y), 1);
    const Tensor losses =
        (y - 1) * maximum(libm("log1p", -p), lowest_logarithm) - y * maximum(log(p), lowest_logarithm);
    return weighted(losses + cast(checked(~is_valid, 1), p.dtype()), weight);
  });
}

Tensor binary_cross_entropy_of_logits(const Tensor& x, const Tensor& target, const MaybeTensor& weight,
                                      const MaybeTensor& positive_weight, int reduction) {
  return pairwise(x, target, target.dtype(), reduction, [&](const Tensor& logit, const Tensor& y) {
    Tensor surprise = softplus(-logit);
    if (positive_weight) surprise = surprise * (1 + y * (full(y.type, *positive_weight) - 1));
    return weighted((1 - y) * logit + surprise, weight);
  });
}

/// Each target's own score. The classes lie along dimension 1, or along the only one.
Tensor score_of(const Tensor& scores, const Tensor& classes) {
  Tensors indices;
  for (int dim = 0; dim < classes.rank(); ++dim) indices.push_back(positions(classes.sizes(), dim));
  indices.insert(indices.begin() + std::min(classes.rank(), 1), classes);
  return gather(scores, std::move(indices));
}

/// `target` with the sizes of `scores` but for the classes.
Tensor one_per_row(const Tensor& scores, const Tensor& target) {
  const int dim = scores.rank() == 1 ? 0 : 1;
  require<Unsupported>(is_float(scores.dtype()) && scores.rank() > 0 && assume_at_most(1, scores.size(dim)),
                       "a loss needs floating-point scores for at least one class");
  Shape sizes = scores.sizes();
  sizes.erase(sizes.begin() + dim);
  require<Unsupported>(!is_float(target.dtype()) && assume_equal(target.numel(), product(sizes)),
                       "a loss needs a class for each row of scores");
  return cast(reshape(target, sizes), DType::i64);
}

Tensor weights_of(const Tensor& classes, const Sym& count, const MaybeTensor& weight, DType dtype) {
  if (!weight) return full({dtype, classes.sizes()}, 1);
  require<Unsupported>(assume_equal(weight->numel(), count), "a loss needs a weight for each class");
  return cast(gather(reshape(*weight, {count}), {classes}), dtype);
}

Tensors negative_log_likelihood(const Tensor& x, const Tensor& target, const MaybeTensor& weight, int reduction,
                                const Sym& ignored) {
  const Tensor labels = one_per_row(x, target);
  const Sym& count = x.size(x.rank() == 1 ? 0 : 1);
  const Tensor counts = not_equal(labels, ignored);
  const Tensor classes = checked(where(counts, labels, 0), count);
  const Tensor weights = where(counts, weights_of(classes, count, weight, compute_type(x.dtype())), 0);
  const Tensor losses = where(counts, -widen(score_of(x, classes)) * weights, 0);
  if (reduction == keeps_each && x.rank() > 1) return {cast(losses, x.dtype()), full({x.dtype(), {}}, 0)};
  const Tensor total = overall(losses, "sum");
  const Tensor total_weight = overall(weights, "sum");
  return {cast(reduction == takes_mean ? total / total_weight : total, x.dtype()), cast(total_weight, x.dtype())};
}

Tensor multi_margin(const Tensor& x, const Tensor& target, double exponent, double margin, const MaybeTensor& weight,
                    int reduction) {
  require<Unsupported>(x.rank() <= 2 && (exponent == 1 || exponent == 2), "a margin loss needs rows, and p of 1 or 2");
  const Tensor scores = widen(x.rank() == 2 ? x : reshape(x, {1, x.numel()}));
  const Tensor classes = checked(one_per_row(scores, target), scores.size(1));
  const Tensor excess = margin - unsqueeze(score_of(scores, classes), 1) + scores;
  const Tensor counts = less(0, excess) & not_equal(iota(scores.size(1)), unsqueeze(classes, 1));
  const Tensor losses = squeeze(reduce(where(counts, power(excess, exponent), 0), {1}, "mean"), {1}) *
                        weights_of(classes, scores.size(1), weight, scores.dtype());
  return reduced(reshape(losses, target.sizes()), reduction, x.dtype());
}

/// Each row of `target` lists classes up to its first -1. Also gives which classes those are.
Tensors multi_label_margin(const Tensor& x, const Tensor& target, int reduction) {
  require<Unsupported>(x.rank() <= 2 && x.numel() != 0, "a margin loss needs rows");
  const Tensor scores = widen(x.rank() == 2 ? x : reshape(x, {1, x.numel()}));
  const Tensor classes = iota(scores.size(1));
  const Tensor labels = checked(reshape(target, scores.sizes()) + 1, scores.size(1) + 1) - 1;
  const Tensor is_listed =
      unsqueeze(less(classes, reduce(where(less(labels, 0), classes, scores.size(1)), {1}, "min")), 2);
  const Tensor is_target = reduce(is_listed & equal(unsqueeze(labels, 2), classes), {1}, "max");
  const Tensor own = gather(scores, {positions(scores.sizes(), 0), maximum(labels, 0)});
  const Tensor excess = 1 - unsqueeze(own, 2) + unsqueeze(scores, 1);
  const Tensor losses = reduce(where(is_listed & ~is_target & less(0, excess), excess, 0), {1, 2}, "sum");
  return {reduced(reshape(losses, x.rank() == 2 ? Shape{x.size(0)} : Shape{}) / scores.size(1), reduction, x.dtype()),
          cast(reshape(is_target, target.sizes()), x.dtype())};
}

}  // namespace

void define_losses(Registry& ops) {
  const auto schema = [](std::string_view name, std::string_view rest, std::string_view results = "Tensor") {
    return fmt::format("aten::{}(Tensor self, Tensor target, {}) -> {}", name, rest, results);
  };
  ops.composite(schema("mse_loss", "int reduction=1"), squared_error);
  ops.composite(schema("smooth_l1_loss", "int reduction=1, float beta=1."), smooth_absolute_error);
  ops.composite(schema("huber_loss", "int reduction=1, float delta=1."), huber);
  ops.composite(schema("soft_margin_loss", "int reduction=1"), soft_margin);
  ops.composite(schema("binary_cross_entropy", "Tensor? weight=None, int reduction=1"), binary_cross_entropy);
  ops.composite(
      schema("binary_cross_entropy_with_logits", "Tensor? weight=None, Tensor? pos_weight=None, int reduction=1"),
      binary_cross_entropy_of_logits);
  for (const char* name : {"nll_loss_forward", "nll_loss2d_forward"})
    ops.composite(
        schema(name, "Tensor? weight, int reduction, SymInt ignore_index", "(Tensor output, Tensor total_weight)"),
        negative_log_likelihood);
  ops.composite(schema("multi_margin_loss", "Scalar p=1, Scalar margin=1, Tensor? weight=None, int reduction=1"),
                multi_margin);
  ops.composite(schema("multilabel_margin_loss_forward", "int reduction", "(Tensor output, Tensor is_target)"),
                multi_label_margin);
}

}  // namespace fusee
