// Mathematical functions of one tensor.

#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"

namespace fusee {
namespace {

using Function = std::function<Tensor(const Tensor&)>;

void define(Registry& ops, std::string_view name, Function function) {
  ops.composite(fmt::format("aten::{}(Tensor self) -> Tensor", name), std::move(function));
}

/// Integers become floating point first.
void define_real(Registry& ops, std::string_view name, const Function& function) {
  define(ops, name, [function](const Tensor& x) { return widened(cast(x, floating(x.dtype())), function); });
}

Tensor sign(const Tensor& x) {
  if (x.dtype() == DType::boolean) return x;
  return widened(x, [](const Tensor& v) { return cast(less(0, v), v.dtype()) - cast(less(v, 0), v.dtype()); });
}

/// Integers are never infinite or NaN.
Tensor test_floats(const Tensor& x, FunctionRef<Tensor(const Tensor&)> test) {
  return is_float(x.dtype()) ? test(widen(x)) : full({DType::boolean, x.sizes()}, false);
}

Tensor nan_to_num(const Tensor& x, std::optional<double> nan, std::optional<double> positive,
                  std::optional<double> negative) {
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(x.dtype());
  return widened(x, [&](const Tensor& v) {
    const Tensor finite = where(equal(v, infinity), positive.value_or(largest),
                                where(equal(v, -infinity), negative.value_or(-largest), v));
    return where(is_nan(v), nan.value_or(0), finite);
  });
}

Tensor round_to_decimals(const Tensor& x, int decimals) {
  require<Unsupported>(is_float(x.dtype()), "only floating point is rounded to decimals");
  const double scale = std::pow(10.0, std::abs(decimals));
  return widened(x, [&](const Tensor& v) {
    return decimals < 0 ? elementwise(Prim::round, v / scale) * scale : elementwise(Prim::round, v * scale) / scale;
  });
}

Tensor logit(const Tensor& x, std::optional<double> eps) {
  return widened(cast(x, floating(x.dtype())), [&](Tensor p) {
    if (eps.value_or(-1) >= 0) {
      const Tensor low = full(p.type, *eps);
      p = where(less(p, low), low, minimum(p, 1 - low));
    }
    return log(p / (1 - p));
  });
}

Tensors split_exponent(const Tensor& x) {
  require<Unsupported>(is_float(x.dtype()), "only floating point has an exponent");
  const Tensor v = widen(x);
  const Tensor exponent = where(less(0, abs(v)) & less(abs(v), infinity), libm("logb", v) + 1, 0);
  // In two factors, since one could overflow.
  const Tensor half = elementwise(Prim::floor, exponent / 2);
  return {cast(v * libm("exp2", -half) * libm("exp2", half - exponent), x.dtype()), cast(exponent, DType::i32)};
}

void define_rare(Registry& ops) {
  using std::numbers::pi;
  define_real(ops, "deg2rad", [](const Tensor& x) { return x * (pi / 180); });
  define_real(ops, "rad2deg", [](const Tensor& x) { return x * (180 / pi); });
  define_real(ops, "angle", [](const Tensor& x) { return libm("atan2", 0, x); });
  define_real(ops, "sinc", [](const Tensor& x) { return where(equal(x, 0), 1, libm("sin", x * pi) / (x * pi)); });
  define_real(ops, "special_entr",
              [](const Tensor& x) { return where(less(x, 0), -infinity, where(equal(x, 0), 0, -x * log(x))); });
  ops.composite("aten::logit(Tensor self, float? eps=None) -> Tensor", logit);
  ops.composite("aten::frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)", split_exponent);
}

}  // namespace

void define_unary(Registry& ops) {
  for (Prim op : {Prim::sqrt, Prim::exp, Prim::tanh, Prim::erf})
    define_real(ops, traits_of(op).name, [op](const Tensor& x) { return elementwise(op, x); });
  for (const char* name : {"expm1", "exp2", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos",
                           "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "lgamma"})
    define_real(ops, name, [name](const Tensor& x) { return libm(name, x); });
  define_real(ops, "rsqrt", rsqrt);
  define_real(ops, "sigmoid", sigmoid);
  define_real(ops, "reciprocal", [](const Tensor& x) { return 1 / x; });

  for (Prim op : {Prim::floor, Prim::ceil, Prim::trunc, Prim::round})
    define(ops, traits_of(op).name, [op](const Tensor& x) {
      return is_float(x.dtype()) ? widened(x, [op](const Tensor& v) { return elementwise(op, v); }) : x;
    });
  ops.composite("aten::round.decimals(Tensor self, *, int decimals) -> Tensor", round_to_decimals);
  define_real(ops, "frac", [](const Tensor& x) { return x - elementwise(Prim::trunc, x); });

  define(ops, "neg", [](const Tensor& x) { return widened(x, [](const Tensor& v) { return -v; }); });
  define(ops, "abs", [](const Tensor& x) { return widened(x, [](const Tensor& v) { return abs(v); }); });
  define(ops, "sign", sign);
  define(ops, "sgn", sign);
  define(ops, "signbit",
         [](const Tensor& x) { return less(is_float(x.dtype()) ? libm("copysign", 1, widen(x)) : x, 0); });
  define(ops, "bitwise_not", [](const Tensor& x) { return ~x; });
  define(ops, "logical_not", [](const Tensor& x) { return ~cast(x, DType::boolean); });

  define(ops, "isnan", [](const Tensor& x) { return test_floats(x, [](const Tensor& v) { return is_nan(v); }); });
  define(ops, "isinf",
         [](const Tensor& x) { return test_floats(x, [](const Tensor& v) { return equal(abs(v), infinity); }); });
  define(ops, "isposinf",
         [](const Tensor& x) { return test_floats(x, [](const Tensor& v) { return equal(v, infinity); }); });
  define(ops, "isneginf",
         [](const Tensor& x) { return test_floats(x, [](const Tensor& v) { return equal(v, -infinity); }); });
  ops.composite("aten::nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
                nan_to_num);
  define_rare(ops);
}

}  // namespace fusee
