#include <cmath>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

void define(Registry& ops, std::string_view name, Tensor (*function)(const Tensor&)) {
  ops.composite(fmt::format("aten::{}(Tensor self) -> Tensor", name),
                [function](const Tensor& x) { return widened(x, function); });
}

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) { return minimum(maximum(x, low), high); }

Tensor leaky_relu(const Tensor& x, const Operand& slope) {
  return widened(x, [&](const Tensor& v) { return where(less(0, v), v, v * slope); });
}

Tensor elu(const Tensor& x, double alpha, double scale, double input_scale) {
  return widened(x, [&](const Tensor& v) {
    return where(less(0, v), scaled(v, scale), scaled(libm("expm1", scaled(v, input_scale)), alpha * scale));
  });
}

Tensor gelu(const Tensor& x, const std::string& approximate) {
  return widened(x, [&](const Tensor& v) { return call_primitive(Prim::gelu, {v}, {approximate == "tanh"}); });
}

Tensor softplus(const Tensor& x, double beta, double threshold) {
  return widened(x, [&](const Tensor& v) {
    const Tensor stretched = scaled(v, beta);
    return where(less(threshold, stretched), v, libm("log1p", exp(stretched)) / beta);
  });
}

Tensors log_sigmoid(const Tensor& x) {
  const Tensor v = widen(x);
  const Tensor decay = exp(-abs(v));
  return {cast(minimum(v, 0) - libm("log1p", decay), x.dtype()), cast(decay, x.dtype())};
}

Tensor glu(const Tensor& x, int dim) {
  dim = wrap_dim(dim, x.rank());
  const Sym half = x.size(dim) / 2;
  return widened(x, [&](const Tensor& v) { return slice(v, dim, 0, half) * sigmoid(slice(v, dim, half, half)); });
}

Tensor hardtanh(const Tensor& x, const Operand& low, const Operand& high) {
  // Real bounds do not promote integers, as they would in `clamp`, but are truncated.
  const auto whole = [&](const Operand& bound) -> Operand {
    if (is_float(x.dtype()) || bound.integer()) return bound;
    if (bound.tensor() != nullptr) fail<NeedsNumber>("the bounds of integers must be known while tracing");
    require<Unsupported>(std::abs(*bound.constant()) < 0x1p63, "{} has no value as an integer", *bound.constant());
    return static_cast<int64_t>(*bound.constant());
  };
  return widened(x, [&](const Tensor& v) {
    return clamp(v, bound_within(whole(low), v.dtype(), false), bound_within(whole(high), v.dtype(), true));
  });
}

/// 0 within `radius` of it. Elsewhere a soft shrink moves by that much towards it.
template <bool is_soft>
Tensor shrink(const Tensor& x, double radius) {
  require<Unsupported>(!is_soft || radius >= 0, "a soft shrink needs a radius that is not negative");
  return widened(x, [&](const Tensor& v) {
    const Tensor edge = widen(full(x.type, fitting(radius, x.dtype())));
    return where(less_equal(abs(v), edge), 0, is_soft ? v - where(less(0, v), edge, -edge) : v);
  });
}

/// In training it draws random numbers, which is left to PyTorch.
Tensors dropout(const Tensor& x, Ignored, std::optional<bool> trains) {
  require<Unsupported>(trains == false, "dropout draws random numbers");
  return {x, full({DType::boolean, x.sizes()}, true)};
}

}  // namespace

void define_activations(Registry& ops) {
  define(ops, "relu", [](const Tensor& x) { return maximum(x, 0); });
  define(ops, "silu", [](const Tensor& x) { return x / (1 + exp(-x)); });
  define(ops, "mish", [](const Tensor& x) { return x * tanh(libm("log1p", exp(x))); });
  define(ops, "hardsigmoid", [](const Tensor& x) { return clamp(x + 3, 0, 6) / 6; });
  define(ops, "hardswish", [](const Tensor& x) { return x * clamp(x + 3, 0, 6) / 6; });
  ops.composite("aten::gelu(Tensor self, *, str approximate=\"none\") -> Tensor", gelu);
  ops.composite("aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor", leaky_relu);
  ops.composite("aten::_prelu_kernel(Tensor self, Tensor weight) -> Tensor", leaky_relu);
  ops.composite("aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor", elu);
  ops.composite("aten::celu(Tensor self, Scalar alpha=1.) -> Tensor",
                [](const Tensor& x, double alpha) { return elu(x, alpha, 1, 1 / alpha); });
  ops.composite("aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor", softplus);
  ops.composite("aten::log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)", log_sigmoid);
  ops.composite("aten::hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor", shrink<false>);
  ops.composite("aten::softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", shrink<true>);
  ops.composite("aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)", dropout);
  ops.composite("aten::glu(Tensor self, int dim=-1) -> Tensor", glu);
  ops.composite("aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor", hardtanh);
  ops.composite("aten::threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
                [](const Tensor& x, const Operand& threshold, const Operand& value) {
                  return where(less_equal(widen(x), threshold), value, x);
                });
}

}  // namespace fusee
