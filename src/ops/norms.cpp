// Normalisations. The statistics that they also give are nodes of their own, which die if unused.

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

struct Normalized {
  Tensor values;
  Tensor mean;
  Tensor inverse_deviation;
};

Normalized normalize(const Tensor& x, int first_dim, double eps) {
  require(first_dim >= 0 && first_dim < x.rank(), "a tensor of rank {} is too small to be normalised", x.rank());
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin(), dims.begin() + first_dim);
  const Tensor values = x.numel() == 0 ? x : call_primitive(Prim::layer_norm, {x}, {as_shape(dims), eps});
  const Tensor mean = reduce(x, dims, "mean");
  const Tensor centred = x - mean;
  return {values, mean, rsqrt(reduce(centred * centred, dims, "mean") + eps)};
}

/// `x * weight + bias`, for parameters whose dimensions are those of `x` from `dim` on.
Tensor affine(Tensor x, const MaybeTensor& weight, const MaybeTensor& bias, int dim) {
  if (weight) x = x * placed_at(cast(*weight, x.dtype()), dim, x.rank());
  if (bias) x = x + placed_at(cast(*bias, x.dtype()), dim, x.rank());
  return x;
}

/// On the CPU statistics have the parameters' dtype, which may be f32 for an operand of half precision.
DType statistics_type(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias) {
  return follows_cuda() ? compute_type(x.dtype()) : weight.value_or(bias.value_or(x)).dtype();
}

Tensors layer_norm(const Tensor& x, const Shape& normalized_shape, const MaybeTensor& weight, const MaybeTensor& bias,
                   double eps) {
  const int first_dim = x.rank() - static_cast<int>(normalized_shape.size());
  const auto [values, mean, inverse_deviation] = normalize(widen(x), first_dim, eps);
  const DType dtype = statistics_type(x, weight, bias);
  return {cast(affine(values, weight, bias, first_dim), x.dtype()), cast(mean, dtype), cast(inverse_deviation, dtype)};
}

Tensors group_norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, const Sym& batch,
                   const Sym& channels, const Sym& pixels, const Sym& groups, double eps) {
  const auto [values, mean, inverse_deviation] =
      normalize(reshape(widen(x), {batch, groups, channels / groups, pixels}), 2, eps);
  const DType dtype = follows_cuda() ? x.dtype() : statistics_type(x, weight, bias);
  return {cast(affine(reshape(values, x.sizes()), weight, bias, 1), x.dtype()), cast(squeeze(mean, {2, 3}), dtype),
          cast(squeeze(inverse_deviation, {2, 3}), dtype)};
}

/// The arithmetic on the channels' vectors comes first, so that each element costs one product and one sum.
Tensors batch_norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, const Tensor& mean,
                   const Tensor& variance, Ignored, double eps) {
  const Tensor wide = widen(x);
  const Tensor inverse_deviation = rsqrt(cast(variance, wide.dtype()) + eps);
  const Tensor scale = affine(inverse_deviation, weight, std::nullopt, 0);
  const Tensor offset = cast(mean, wide.dtype()) * scale;
  const Tensor shift = bias ? cast(*bias, wide.dtype()) - offset : -offset;
  const Tensor result = cast(affine(wide, scale, shift, 1), x.dtype());
  if (follows_cuda()) return {result, cast(mean, wide.dtype()), inverse_deviation};
  const Tensor unused = full({mean.dtype(), {0}}, 0);
  return {result, unused, unused};
}

/// With the statistics of the batch itself, as instance normalisation asks.
Tensors batch_norm_without_statistics(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, Ignored,
                                      Ignored, double eps) {
  const auto [values, mean, inverse_deviation] = normalize(transpose(widen(x), 0, 1), 1, eps);
  const Type per_channel{statistics_type(x, weight, bias), {x.size(1)}};
  return {cast(affine(transpose(values, 0, 1), weight, bias, 1), x.dtype()),
          full(per_channel, reshape(mean, per_channel.sizes)),
          full(per_channel, reshape(inverse_deviation, per_channel.sizes))};
}

/// While training it also gives the running statistics, moved towards those of the batch.
Tensors batch_norm_with_updates(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
                                const Tensor& running_mean, const Tensor& running_variance, bool trains,
                                double momentum, double eps) {
  if (!trains) {
    Tensors results = batch_norm(x, weight, bias, running_mean, running_variance, {}, eps);
    results.insert(results.end(), {running_mean, running_variance});
    return results;
  }
  require<Unsupported>(x.numel() != 0, "an empty batch has no statistics");
  Tensors results = batch_norm_without_statistics(x, weight, bias, {}, {}, eps);
  if (!follows_cuda())
    for (const int which : {1, 2}) results[which] = cast(results[which], running_mean.dtype());
  const Tensor wide = widen(x);
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin() + 1);
  const Tensor mean = reduce(wide, dims, "mean");
  const Tensor variance = reduce((wide - mean) * (wide - mean), dims, "sum") / (product(pick(x.sizes(), dims)) - 1);
  for (const auto& [running, seen] : {std::pair(running_mean, mean), std::pair(running_variance, variance)})
    results.push_back(
        cast(cast(running, wide.dtype()) * (1 - momentum) + squeeze(seen, dims) * momentum, running.dtype()));
  return results;
}

/// Scales each slice along `dim` to the length that `lengths` gives it. Also gives the lengths that they had.
Tensors weight_norm(const Tensor& directions, const Tensor& lengths, int dim) {
  Dims dims = all_dims(directions.rank());
  std::erase(dims, wrap_dim(dim, directions.rank()));
  const Tensor wide = widen(directions);
  const Tensor norms = sqrt(reduce(wide * wide, dims, "sum"));
  return {cast(wide * (reshape(cast(lengths, wide.dtype()), norms.sizes()) / norms), directions.dtype()),
          reshape(norms, lengths.sizes())};
}

}  // namespace

void define_norms(Registry& ops) {
  ops.composite(
      "aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> "
      "(Tensor, Tensor, Tensor)",
      layer_norm);
  ops.composite(
      "aten::native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group, "
      "float eps) "
      "-> (Tensor, Tensor, Tensor)",
      group_norm);
  ops.composite(
      "aten::_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, "
      "Tensor running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
      batch_norm);
  ops.composite(
      "aten::_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, float "
      "momentum, float eps) "
      "-> (Tensor, Tensor, Tensor)",
      batch_norm_without_statistics);
  ops.composite(
      "aten::_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, "
      "Tensor running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor, "
      "Tensor running_mean_out, Tensor running_var_out)",
      batch_norm_with_updates);
  ops.composite("aten::_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)", weight_norm);
}

}  // namespace fusee
