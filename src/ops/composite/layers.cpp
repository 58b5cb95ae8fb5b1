// Composites of torch.nn, other than those on images.

#include <cfloat>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

/// It runs above Functionalize, since it may write the statistics.
Tensors batch_norm(const Tensor& x, Any weight, Any bias, Any mean, Any variance, bool trains, Any momentum, Any eps) {
  if (!trains) return aten_all("_native_batch_norm_legit_no_training", x, weight, bias, mean, variance, momentum, eps);
  if (mean.is_none()) return aten_all("_native_batch_norm_legit.no_stats", x, weight, bias, true, momentum, eps);
  Tensors results =
      aten_all("_native_batch_norm_legit_functional", x, weight, bias, mean, variance, true, momentum, eps);
  aten("copy_", mean, results.at(3));
  aten("copy_", variance, results.at(4));
  results.resize(3);
  return results;
}

Tensor group_norm(const Tensor& x, const Sym& groups, Any weight, Any bias, Any eps) {
  require(x.rank() >= 2, "a group norm needs a batch and channels");
  return aten("native_group_norm", x, weight, bias, x.size(0), x.size(1), product(std::span(x.sizes()).subspan(2)),
              groups, eps);
}

/// Like `batch_norm`, it runs above Functionalize.
Tensor instance_norm(const Tensor& x, Any weight, Any bias, Any mean, Any variance, bool uses_own, Any momentum,
                     Any eps) {
  if (!uses_own) return aten("_native_batch_norm_legit_no_training", x, weight, bias, mean, variance, momentum, eps);
  if (!mean.is_none()) {
    require(x.rank() > 2, "an instance norm needs a batch, channels and positions");
    Dims pixels = all_dims(x.rank());
    pixels.erase(pixels.begin(), pixels.begin() + 2);
    const Tensors each = aten_all("var_mean.correction", aten("_to_copy", x, compute_type(x.dtype())), pixels);
    for (const auto& [running, own] : {std::pair(variance, each[0]), std::pair(mean, each[1])})
      aten("copy_", running,
           aten("add.Tensor", aten("mul.Tensor", running, 1 - unbox<double>(momentum)), aten("mean.dim", own, Dims{0}),
                momentum));
  }
  return aten("group_norm", x, x.size(1), weight, bias, eps);
}

Tensor rms_norm(const Tensor& x, const Shape& normalized, const MaybeTensor& weight, std::optional<double> eps) {
  Dims dims;
  for (int dim = -static_cast<int>(normalized.size()); dim < 0; ++dim) dims.push_back(dim);
  const Tensor wide = widen(x);
  const Tensor mean = aten("mean.dim", aten("pow.Tensor_Scalar", wide, 2), dims, true);
  const Tensor result = wide * rsqrt(mean + eps.value_or(x.dtype() == DType::f64 ? DBL_EPSILON : FLT_EPSILON));
  return cast(weight ? aten("mul.Tensor", result, *weight) : result, x.dtype());
}

template <bool takes_logarithm>
Tensor softmax(const Tensor& x, Any dim, std::optional<DType> dtype) {
  return aten(takes_logarithm ? "_log_softmax" : "_softmax", cast(x, dtype.value_or(x.dtype())), dim, false);
}

Tensor prelu(const Tensor& x, const Tensor& weight) {
  return aten("_prelu_kernel", x,
              reshape(weight, x.rank() > 1 ? with_size(Shape(x.rank(), 1), 1, weight.numel()) : Shape(x.rank(), 1)));
}

Tensors embedding_bag(Any weight, Any indices, Any offsets, Any by_frequency, Any mode, Any sparse, Any scales,
                      Any includes_last, const std::optional<Sym>& padding) {
  const Sym rows = unbox<Tensor>(weight).size(0);
  return aten_all("_embedding_bag_forward_only", weight, indices, offsets, by_frequency, mode, sparse, scales,
                  includes_last, padding ? position_of(rows, *padding) : -1);
}

void define_norms(Registry& ops) {
  constexpr std::string_view tensors =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var";
  constexpr std::string_view settings = "bool training, float momentum, float eps";
  ops.implement_typed(
      ops.define(fmt::format("aten::native_batch_norm({}, {}) -> (Tensor, Tensor, Tensor)", tensors, settings)),
      Key::functionalize, batch_norm);
  ops.implement_typed(
      ops.define(fmt::format("aten::batch_norm({}, {}, bool cudnn_enabled) -> Tensor", tensors, settings)),
      Key::functionalize,
      [](const Tensor& x, Any weight, Any bias, Any mean, Any variance, Any trains, Any momentum, Any eps) {
        // Eager takes an empty tensor of any rank, and leaves the statistics alone.
        if (x.numel() == 0) return aten("clone", x);
        return aten("native_batch_norm", x, weight, bias, mean, variance, trains, momentum, eps);
      });
  ops.implement_typed(
      ops.define(fmt::format(
          "aten::instance_norm({}, bool use_input_stats, float momentum, float eps, bool cudnn_enabled) -> Tensor",
          tensors)),
      Key::functionalize, instance_norm);
  constexpr std::string_view written =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var";
  ops.implement_typed(
      ops.define(fmt::format("aten::_native_batch_norm_legit({}, {}) -> (Tensor, Tensor, Tensor)", written, settings)),
      Key::functionalize, batch_norm);
  for (const bool trains : {false, true})
    ops.implement_typed(
        ops.define(fmt::format(
            "aten::_batch_norm_{}_update({}, float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
            trains ? "with" : "no", trains ? written : tensors)),
        Key::functionalize, [trains](Any x, Any weight, Any bias, Any mean, Any variance, Any momentum, Any eps) {
          Tensors results = aten_all("native_batch_norm", x, weight, bias, mean, variance, trains, momentum, eps);
          // cuDNN's reserve, for gradients.
          results.push_back(aten("new_empty", x, Shape{0}, DType::u8));
          return results;
        });
  ops.composite(
      "aten::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float "
      "eps=1e-05, bool cudnn_enable=True) -> Tensor",
      [](Any x, Any sizes, Any weight, Any bias, Any eps) {
        return aten("native_layer_norm", x, sizes, weight, bias, eps);
      });
  ops.composite(
      "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool "
      "cudnn_enabled=True) -> Tensor",
      group_norm);
  ops.composite(
      "aten::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
      rms_norm);
  ops.composite("aten::_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor",
                [](const Tensor& v, const Tensor& g, int dim) {
                  if (dim != -1) return aten("_weight_norm_interface", v, g, dim);
                  return aten("mul.Tensor", v, aten("div.Tensor", g, aten("linalg_vector_norm", v)));
                });
}

void define_cells(Registry& ops) {
  const auto schema = [](std::string_view name, std::string_view state, std::string_view results) {
    return fmt::format(
        "aten::{}_cell(Tensor input, {} hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> {}",
        name, state, results);
  };
  ops.composite(schema("lstm", "Tensor[]", "(Tensor, Tensor)"), [](Any x, const Tensors& state, Any w, Any u, Any b,
                                                                   Any c) {
    return aten_all("_thnn_fused_lstm_cell", aten("linear", x, w, b), aten("linear", state.at(0), u, c), state.at(1));
  });
  ops.composite(schema("gru", "Tensor", "Tensor"), [](Any x, Any state, Any w, Any u, Any b, Any c) {
    return aten("_thnn_fused_gru_cell", aten("linear", x, w, b), aten("linear", state, u, c), state);
  });
  for (const std::string activation : {"tanh", "relu"})
    ops.composite(schema("rnn_" + activation, "Tensor", "Tensor"), [=](Any x, Any state, Any w, Any u, Any b, Any c) {
      return aten(activation, aten("add.Tensor", aten("linear", x, w, b), aten("linear", state, u, c)));
    });
}

}  // namespace

void define_layer_composites(Registry& ops) {
  define_norms(ops);
  define_cells(ops);
  ops.composite("aten::softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", softmax<false>);
  ops.composite("aten::log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", softmax<true>);
  ops.composite("aten::prelu(Tensor self, Tensor weight) -> Tensor", prelu);
  ops.composite("aten::relu6(Tensor self) -> Tensor", [](const Tensor& x) { return aten("hardtanh", x, 0, 6); });
  ops.composite("aten::selu(Tensor self) -> Tensor",
                [](const Tensor& x) { return aten("elu", x, 1.6732632423543772, 1.0507009873554805); });
  ops.composite("aten::log_sigmoid(Tensor self) -> Tensor",
                [](const Tensor& x) { return aten("log_sigmoid_forward", x); });

  ops.composite(
      "aten::embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq, int "
      "mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> (Tensor, Tensor, "
      "Tensor, Tensor)",
      embedding_bag);
}

}  // namespace fusee
