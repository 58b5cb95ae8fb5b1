// Orthogonal polynomials, by their three-term recurrences in f64. Each element may have a degree of its own.

#include <cmath>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/promotion.h"
#include "ops/special.h"

namespace fusee {
namespace {

/// Up to these degrees the recurrence is one kernel: if the degree is a constant, and if it is data.
constexpr int highest_constant_degree = 32;
constexpr int highest_unrolled_degree = 10;

struct PolynomialFamily {
  const char* name;
  /// The polynomial of degree 1.
  Tensor (*first)(const Tensor& x);
  /// That of degree `k + 1`, from those of degree `k` and `k - 1`.
  Tensor (*next)(const Tensor& x, const Tensor& k, const Tensor& current, const Tensor& previous);
  /// Its value at `x = cos(angle)` for `x >= 0`, and at `-x` but for the sign `(-1)^n`. Null if there is no such
  /// formula.
  Tensor (*by_angle)(const Tensor& n, const Tensor& angle, const Tensor& is_negative) = nullptr;
  /// Eager gives NaN beyond a degree at which it expects overflow.
  bool is_limited = false;
};

Tensor next_chebyshev(const Tensor& x, const Tensor&, const Tensor& current, const Tensor& previous) {
  return 2 * x * current - previous;
}

/// sin(multiple * angle) / sin(angle)
Tensor ratio_of_sines(const Tensor& multiple, const Tensor& angle) {
  return where(equal(angle, 0), multiple, libm("sin", multiple * angle) / libm("sin", angle));
}

/// Chebyshev's third and fourth kinds are each other's mirror images.
Tensor third_or_fourth(const Tensor& n, const Tensor& angle, const Tensor& is_fourth) {
  return where(is_fourth, ratio_of_sines(2 * n + 1, angle / 2),
               libm("cos", (n + 0.5) * angle) / libm("cos", angle / 2));
}

using In = const Tensor&;
constexpr PolynomialFamily families[] = {
    {"chebyshev_polynomial_t", [](In x) { return x; }, next_chebyshev,
     [](In n, In angle, In) { return libm("cos", n * angle); }},
    {"chebyshev_polynomial_u", [](In x) { return 2 * x; }, next_chebyshev,
     [](In n, In angle, In) { return ratio_of_sines(n + 1, angle); }},
    {"chebyshev_polynomial_v", [](In x) { return 2 * x - 1; }, next_chebyshev, third_or_fourth},
    {"chebyshev_polynomial_w", [](In x) { return 2 * x + 1; }, next_chebyshev,
     [](In n, In angle, In is_negative) { return third_or_fourth(n, angle, ~is_negative); }},
    {"hermite_polynomial_h", [](In x) { return 2 * x; },
     [](In x, In k, In current, In previous) { return 2 * x * current - 2 * k * previous; }, nullptr, true},
    {"hermite_polynomial_he", [](In x) { return x; },
     [](In x, In k, In current, In previous) { return x * current - k * previous; }, nullptr, true},
    {"laguerre_polynomial_l", [](In x) { return 1 - x; },
     [](In x, In k, In current, In previous) { return ((2 * k + 1 - x) * current - k * previous) / (k + 1); }},
    {"legendre_polynomial_p", [](In x) { return x; },
     [](In x, In k, In current, In previous) { return ((2 * k + 1) * x * current - k * previous) / (k + 1); }}};

class Recurrence {
 public:
  /// `degrees` are whole numbers in f64, and `dtype` is the one that eager computes in.
  Recurrence(const PolynomialFamily& family, Tensor x, Tensor degrees, DType dtype)
      : family_(family), x_(std::move(x)), degrees_(std::move(degrees)), dtype_(dtype) {}

  Tensor unrolled(int highest) const {
    Tensors pair{full(x_.type, 1), family_.first(x_)};
    for (int k = 1; k < highest; ++k) pair = step(full({DType::f64, {}}, k), pair, degrees_);
    return pair[1];
  }

  /// The loop ends when each element has reached its degree, has overflowed, or has a formula.
  Tensor in_loop() const {
    const Tensor has_formula = less_equal(abs(x_), 1) & (family_.by_angle != nullptr);
    const Tensor degrees = where(has_formula, 0, degrees_);
    const auto goes_on = [&](const Tensors& state) {
      const Tensor is_open = less(state[2], degrees) & ~is_nan(state[1]);
      return read_number(reduce(is_open, all_dims(x_.rank()), "max"), {.guess = 1, .lowest = 0}) - 1;
    };
    const Tensor result = loop_while({full(x_.type, 1), family_.first(x_), full({DType::f64, {}}, 1)}, goes_on,
                                     [&](const Tensors& state) {
                                       Tensors next = step(state[2], state, degrees);
                                       next.push_back(state[2] + 1);
                                       return next;
                                     })[1];
    if (family_.by_angle == nullptr) return result;
    const Tensor value = family_.by_angle(degrees_, libm("acos", abs(x_)), less(x_, 0));
    return where(has_formula, where(less(x_, 0) & equal(elementwise(Prim::rem, degrees_, 2), 1), -value, value),
                 result);
  }

 private:
  Tensors step(const Tensor& k, const Tensors& pair, const Tensor& degrees) const {
    Tensor next = family_.next(x_, k, pair[1], pair[0]);
    // It overflows where eager's does, which then goes on to NaN.
    if (dtype_ != DType::f64) next = where(less(largest_finite(dtype_), abs(next)), next * infinity, next);
    return {pair[1], where(less(k, degrees), next, pair[1])};
  }

  const PolynomialFamily& family_;
  Tensor x_;
  Tensor degrees_;
  DType dtype_;
};

Tensor evaluate(const PolynomialFamily& family, bool is_shifted, const Operand& argument, const Operand& degree) {
  const DType dtype = floating(result_type({argument, degree}));
  const Tensors operands = promoted({argument, degree}, dtype);
  if (is_equal(operands[0].numel(), 0)) return cast(operands[0], dtype);
  const Tensor x = is_shifted ? 2 * cast(operands[0], DType::f64) - 1 : cast(operands[0], DType::f64);
  const Tensor given = elementwise(Prim::trunc, cast(operands[1], DType::f64));
  // A degree that no integer holds counts as negative.
  const Tensor degrees = where(less(given, 0x1p63), given, -1);
  const Tensor is_beyond = less(dtype == DType::f64 ? 512 : 128, degrees) & family.is_limited;
  const Recurrence recurrence(family, x, where(is_beyond, 0, degrees), compute_type(dtype));

  const auto by_data = [&] {
    const Sym highest = read_number(reduce(maximum(degrees, 0), all_dims(x.rank()), "max"), {.lowest = 0});
    return branch(
        highest_unrolled_degree - highest, [&] { return Tensors{recurrence.unrolled(highest_unrolled_degree)}; },
        [&] { return Tensors{recurrence.in_loop()}; })[0];
  };
  const std::optional<double> constant = degree.constant();
  const Tensor value = !constant ? by_data()
                       : *constant <= highest_constant_degree
                           ? recurrence.unrolled(static_cast<int>(std::max(*constant, 0.)))
                           : recurrence.in_loop();
  return cast(where(less(degrees, 1), cast(equal(degrees, 0), DType::f64), where(is_beyond, NAN, value)), dtype);
}

}  // namespace

void define_polynomials(Registry& ops) {
  for (const PolynomialFamily& family : families)
    for (const bool is_shifted : {false, true})
      for (const char* form :
           {"(Tensor x, Tensor n)", ".x_scalar(Scalar x, Tensor n)", ".n_scalar(Tensor x, Scalar n)"})
        if (!is_shifted || family.by_angle != nullptr)
          ops.composite(fmt::format("aten::special_{}{}{} -> Tensor", is_shifted ? "shifted_" : "", family.name, form),
                        [&family, is_shifted](const Operand& x, const Operand& degree) {
                          return evaluate(family, is_shifted, x, degree);
                        });
}

}  // namespace fusee
