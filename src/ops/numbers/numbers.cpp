#include "ops/numbers/numbers.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "dispatch/control_flow.h"
#include "dispatch/functionalize.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/numbers/bitwise.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

enum class Op : uint8_t {
  // clang-format off
  add, mul, min, max, both, either, differ,  // These take any number of operands.
  sub, floordiv, mod, pow, lshift, rshift, truediv, eq, ne, lt, le, gt, ge,
  pos, neg, abs, invert, to_float, real, trunc, floor, ceil, round,  // These take one.
  choose
  // clang-format on
};

struct Function {
  Op op;
  /// The same on tensors.
  std::string_view aten;
  /// Without their modules, and each between spaces.
  std::string_view names;
  /// For `Op::real`, a function from floats to floats.
  double (*on_float)(double) = nullptr;
};

constexpr Function functions[] = {
    {Op::add, "add.Tensor", " add Add sym_sum "},
    {Op::mul, "mul.Tensor", " mul Mul "},
    {Op::min, "minimum", " min Min sym_min "},
    {Op::max, "maximum", " max Max sym_max "},
    {Op::both, "bitwise_and.Tensor", " and_ And BitwiseFn_bitwise_and "},
    {Op::either, "bitwise_or.Tensor", " or_ Or BitwiseFn_bitwise_or "},
    {Op::differ, "bitwise_xor.Tensor", " xor Xor BitwiseFn_bitwise_xor "},
    {Op::sub, "sub.Tensor", " sub "},
    {Op::floordiv, "floor_divide", " floordiv FloorDiv CleanDiv "},
    {Op::mod, "remainder.Tensor", " mod Mod PythonMod "},
    {Op::pow, "pow.Tensor_Tensor", " pow Pow PowByNatural FloatPow "},
    {Op::lshift, "bitwise_left_shift.Tensor", " lshift "},
    {Op::rshift, "bitwise_right_shift.Tensor", " rshift "},
    {Op::truediv, "div.Tensor", " truediv IntTrueDiv FloatTrueDiv Rational "},
    {Op::eq, "eq.Tensor", " eq Equality "},
    {Op::ne, "ne.Tensor", " ne Unequality "},
    {Op::lt, "lt.Tensor", " lt StrictLessThan "},
    {Op::le, "le.Tensor", " le LessThan "},
    {Op::gt, "gt.Tensor", " gt StrictGreaterThan "},
    {Op::ge, "ge.Tensor", " ge GreaterThan "},
    {Op::pos, "clone", " pos Integer Float Identity "},
    {Op::neg, "neg", " neg "},
    {Op::abs, "abs", " abs Abs "},
    {Op::invert, "logical_not", " sym_not Not "},
    {Op::to_float, "clone", " float sym_float ToFloat "},
    {Op::real, "sqrt", " sqrt sym_sqrt _sym_sqrt OpaqueUnaryFn_sqrt ", std::sqrt},
    {Op::real, "exp", " exp OpaqueUnaryFn_exp ", std::exp},
    {Op::real, "log", " log OpaqueUnaryFn_log ", std::log},
    {Op::real, "log2", " log2 OpaqueUnaryFn_log2 ", std::log2},
    {Op::real, "sin", " sin OpaqueUnaryFn_sin ", std::sin},
    {Op::real, "cos", " cos OpaqueUnaryFn_cos ", std::cos},
    {Op::real, "tan", " tan OpaqueUnaryFn_tan ", std::tan},
    {Op::real, "asin", " asin OpaqueUnaryFn_asin ", std::asin},
    {Op::real, "acos", " acos OpaqueUnaryFn_acos ", std::acos},
    {Op::real, "atan", " atan OpaqueUnaryFn_atan ", std::atan},
    {Op::real, "sinh", " sinh OpaqueUnaryFn_sinh ", std::sinh},
    {Op::real, "cosh", " cosh OpaqueUnaryFn_cosh ", std::cosh},
    {Op::real, "tanh", " tanh OpaqueUnaryFn_tanh ", std::tanh},
    {Op::real, "asinh", " asinh OpaqueUnaryFn_asinh ", std::asinh},
    {Op::trunc, "trunc", " trunc int sym_int TruncToInt "},
    {Op::floor, "floor", " floor FloorToInt "},
    {Op::ceil, "ceil", " ceil ceiling CeilToInt "},
    {Op::round, "round", " round RoundToInt "},
    {Op::choose, "where.self", " sym_ite ITE Where "},
};

using Numbers = std::vector<Number>;

/// Below this, a size times a numerator or a denominator is still exact in a double.
constexpr int64_t small = 1 << 16;
constexpr int most_factors = 2000;

const Function* function_named(std::string_view name) {
  if (name.find_first_of(": ") != std::string_view::npos) return nullptr;
  const std::string word = fmt::format(" {} ", name.substr(name.rfind('.') + 1));
  const auto* found =
      std::ranges::find_if(functions, [&](const Function& it) { return it.names.find(word) != it.names.npos; });
  return found != std::end(functions) ? found : nullptr;
}

bool compares(Op op) { return op >= Op::eq && op <= Op::ge; }
bool rounds(Op op) { return op >= Op::trunc && op <= Op::round; }
bool is_real(const Number& number) { return number.dtype == DType::f64; }

void spend_factors(const Sym& size, int& left) {
  for (const Term& term : size.terms())
    for (const AtomPtr& factor : term.factors) {
      require<Unsupported>(--left >= 0, "a size is an expression of more than {} factors", most_factors);
      spend_factors(factor->a, left);
      spend_factors(factor->b, left);
    }
}

Sym margin_between(Op op, const Sym& a, const Sym& b) {
  if (op == Op::eq) return min(a - b, b - a);
  if (op == Op::ne) return max(a - b, b - a) - 1;
  return (op == Op::lt || op == Op::le ? b - a : a - b) - (op == Op::lt || op == Op::gt ? 1 : 0);
}

Sym quotient(const Sym& a, const Sym& b) {
  require(b.hint() != 0, "a size is divided by zero");
  return is_at_most(1, b) ? a / b : -a / -b;
}

Sym raised(const Sym& base, const Sym& exponent) {
  const int64_t count = specialize(exponent);
  require<Unsupported>(count >= 0 && count <= (base.is_constant() ? 62 : 4), "a size is raised to the power {}", count);
  Sym result = 1;
  for (int64_t i = 0; i < count; ++i) {
    int left = most_factors;
    spend_factors(result = result * base, left);
  }
  return result;
}

Number on_integers(Op op, const Numbers& operands) {
  const Number& first = operands.front();
  const Number& last = operands.back();
  if (op == Op::invert) return Number::truth(-margin_of(first) - 1);
  if (first.dtype == DType::boolean && last.dtype == DType::boolean) {
    if (op == Op::both) return Number::truth(min(*first.exact, *last.exact));
    if (op == Op::either) return Number::truth(max(*first.exact, *last.exact));
    if (op == Op::differ) return on_integers(Op::ne, operands);
  }
  const Sym a = integer_of(first);
  const Sym b = integer_of(last);
  if (compares(op)) return Number::truth(margin_between(op, a, b));
  switch (op) {
      // clang-format off
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::min: return min(a, b);
    case Op::max: return max(a, b);
    case Op::both: return bitwise_and(a, b);
    case Op::either: return bitwise_or(a, b);
    case Op::differ: return bitwise_xor(a, b);
    case Op::floordiv: return quotient(a, b);
    case Op::mod: return b.hint() > 0 && is_at_most(1, b) ? a % b : a - quotient(a, b) * b;
    case Op::pow: return raised(a, b);
    case Op::lshift: return a * raised(2, b);
    case Op::rshift: return a / raised(2, b);
    case Op::neg: return -a;
    case Op::abs: return max(a, -a);
    default: return a;
      // clang-format on
  }
}

double on_examples(Op op, double a, double b) {
  switch (op) {
      // clang-format off
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::truediv: return a / b;
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    case Op::floordiv: return std::round((a - on_examples(Op::mod, a, b)) / b);
    case Op::mod: return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
    case Op::pow: return std::pow(a, b);
    case Op::eq: return a == b;
    case Op::ne: return a != b;
    case Op::lt: return a < b;
    case Op::le: return a <= b;
    case Op::gt: return a > b;
    case Op::ge: return a >= b;
    case Op::neg: return -a;
    case Op::abs: return std::abs(a);
    case Op::trunc: return std::trunc(a);
    case Op::floor: return std::floor(a);
    case Op::ceil: return std::ceil(a);
    case Op::round: return std::nearbyint(a);
    case Op::pos: case Op::to_float: return a;
    default: fail("a float is used as bits");
      // clang-format on
  }
}

Tensor on_tensors(const Function& function, const Numbers& operands) {
  const bool widens = function.op == Op::truediv || function.op == Op::to_float || function.op == Op::real;
  Stack tensors;
  for (const Number& operand : operands) {
    const bool counts = operand.dtype == DType::boolean && (function.op == Op::add || function.op == Op::sub);
    tensors.emplace_back(cast(tensor_of(operand), widens ? DType::f64 : counts ? DType::i64 : operand.dtype));
  }
  const auto result = unbox<Tensor>(call_aten(function.aten, std::move(tensors)));
  return rounds(function.op) ? cast(result, DType::i64) : result;
}

Number as_real(const Number& number) {
  if (is_real(number)) return number;
  Number real = integer_of(number);
  real.dtype = DType::f64;
  if (!real.exact->is_constant()) real.sizes = {*real.exact};
  return real;
}

/// Keeps a float as a fraction while that is exactly what Python computes.
void keep_fraction(Op op, const Number& a, const Number& b, Number& result) {
  result.exact.reset();
  if (!a.exact || !b.exact || a.is_rounded || b.is_rounded) return;
  result.denominator = a.denominator * b.denominator;
  if (op == Op::add) result.exact = *a.exact * b.denominator + *b.exact * a.denominator;
  if (op == Op::sub) result.exact = *a.exact * b.denominator - *b.exact * a.denominator;
  if (op == Op::mul) result.exact = *a.exact * *b.exact;
  if (op == Op::truediv && b.exact->is_constant() && b.exact->constant() > 0 && b.exact->constant() <= small) {
    result.exact = *a.exact * b.denominator;
    result.denominator = a.denominator * b.exact->constant();
    result.is_rounded = !std::has_single_bit(static_cast<uint64_t>(result.denominator));
  }
  if (result.denominator > small) result.exact.reset();
}

bool is_whole(const Number& real) { return real.exact && real.denominator == 1 && !real.is_rounded; }

std::optional<ScaledSize> as_scaled_size(Op op, const Number& a, const Number& b) {
  if (op == Op::mul && a.sizes.empty() && is_whole(b)) return ScaledSize{*b.exact, *a.example};
  if ((op != Op::mul && op != Op::truediv) || !b.sizes.empty() || !is_whole(a)) return std::nullopt;
  return ScaledSize{*a.exact, *b.example, op == Op::truediv};
}

Number on_reals(const Function& function, const Numbers& operands) {
  const Op op = function.op;
  const Number a = as_real(operands.front());
  const Number b = as_real(operands.back());
  if (op == Op::pos || op == Op::to_float) return a;
  if (compares(op) && a.exact && b.exact)
    return Number::truth(margin_between(op, *a.exact * b.denominator, *b.exact * a.denominator));
  if (a.exact && (op == Op::floor || op == Op::ceil || op == Op::trunc)) {
    const bool goes_down = op == Op::floor || (op == Op::trunc && is_at_most(0, *a.exact));
    return goes_down ? *a.exact / a.denominator : ceil_div(*a.exact, a.denominator);
  }
  if (a.scaled && rounds(op)) {
    const Rounding rounding = op == Op::round ? Rounding::nearest_even : op == Op::ceil ? Rounding::up : Rounding::down;
    if (const std::optional<Sym> size = rounded(*a.scaled, rounding)) return *size;
  }
  Number result(op == Op::real ? function.on_float(*a.example) : on_examples(op, *a.example, *b.example));
  result.sizes = a.sizes;
  for (const Sym& size : b.sizes)
    if (std::ranges::find(result.sizes, size) == result.sizes.end()) result.sizes.push_back(size);
  if (compares(op) || rounds(op)) {
    const double value = unbox<double>(value_of(result, true));
    require(std::abs(value) < 0x1p62, "the float {} is made an integer", value);
    return compares(op) ? Number::truth(value != 0 ? 0 : -1) : Sym(static_cast<int64_t>(value));
  }
  if (result.sizes.empty()) return result;
  keep_fraction(op, a, b, result);
  result.scaled = as_scaled_size(op, a, b);
  result.computed = on_tensors(function, operands.size() == 1 ? Numbers{a} : Numbers{a, b});
  return result;
}

/// Whether a Sym can say it without asking about its operands, which for numbers from data a tensor does otherwise.
bool stays_a_size(Op op, const Numbers& operands) {
  if (std::ranges::any_of(operands, is_real)) return false;
  const Number& last = operands.back();
  if (op == Op::both || op == Op::either || op == Op::differ)
    return operands.front().dtype == DType::boolean && last.dtype == DType::boolean;
  if (op == Op::floordiv || op == Op::mod) return is_known_at_most(1, integer_of(last));
  if (op == Op::pow) return integer_of(last) == 2;
  return op <= Op::sub || compares(op) || (op >= Op::pos && op <= Op::invert) || rounds(op);
}

Number calculate(const Function& function, const Numbers& operands) {
  const Op op = function.op;
  const auto is_from_data = [](const Number& it) { return !it.example || (it.exact && depends_on_data(*it.exact)); };
  if (op == Op::choose && !is_from_data(operands[0])) return operands[is_at_most(0, margin_of(operands[0])) ? 1 : 2];
  if (std::ranges::any_of(operands, is_from_data) && !stays_a_size(op, operands))
    return Number(on_tensors(function, operands));
  const bool gives_real = op == Op::truediv || op == Op::to_float || op == Op::real ||
                          (op == Op::pow && *operands[1].example < 0) || std::ranges::any_of(operands, is_real);
  Number result = gives_real ? on_reals(function, operands) : on_integers(op, operands);
  int left = most_factors;
  if (result.exact) spend_factors(*result.exact, left);
  return result;
}

/// Python's `round(x, digits)` rounds the exact decimal expansion, as printing does. It fixes the sizes in `x`.
Number round_to_digits(const Number& x, const Number& digits) {
  const int64_t count = specialize(integer_of(digits));
  require<Unsupported>(count >= 0 && count <= 300, "a float is rounded to {} digits", count);
  const std::string text = fmt::format("{:.{}f}", unbox<double>(value_of(as_real(x), true)), count);
  double nearest = 0;
  std::from_chars(text.data(), text.data() + text.size(), nearest);
  return Number(nearest);
}

}  // namespace

Number::Number(double real) : dtype(DType::f64), example(real) {
  while (denominator < small &&
         real * static_cast<double>(denominator) != std::floor(real * static_cast<double>(denominator)))
    denominator *= 2;
  const double numerator = real * static_cast<double>(denominator);
  if (numerator == std::floor(numerator) && std::abs(numerator) <= small) exact = static_cast<int64_t>(numerator);
}

Number::Number(const Tensor& data) : dtype(DType::f64) {
  require<Unsupported>(!is_complex(data.dtype()), "it reads a complex number from a tensor");
  const auto element = [&] { return reshape(present_value(data), {}); };
  if (is_float(data.dtype())) {
    computed = cast(element(), dtype);
  } else if (data.dtype() == DType::boolean) {
    *this = truth(read_number(data, "item", {1, 0}, element) - 1);
  } else {
    *this = read_number(data, "item", {}, element);
  }
}

Number Number::truth(const Sym& margin) {
  Number number(margin);
  number.dtype = DType::boolean;
  number.example = margin.hint() >= 0 ? 1 : 0;
  return number;
}

bool is_arithmetic(std::string_view function) { return function_named(function) != nullptr; }

Number calculate(std::string_view name, const Numbers& operands) {
  if ((name == "round" || name == "RoundDecimal") && operands.size() == 2)
    return round_to_digits(operands[0], operands[1]);
  if (name == "TruncToFloat") return calculate("float", {calculate("trunc", operands)});
  if (name == "ModularIndexing" && operands.size() == 3)
    return calculate("mod", {calculate("floordiv", {operands[0], operands[1]}), operands[2]});
  const Function* function = function_named(name);
  require<Unsupported>(function != nullptr, "Fusee cannot compute a size with {}", name);
  const Op op = function->op;
  if (op <= Op::differ && !operands.empty()) {
    Number result = operands[0];
    for (size_t i = 1; i < operands.size(); ++i) result = calculate(*function, {result, operands[i]});
    return result;
  }
  require<Unsupported>(operands.size() == (op == Op::choose ? 3
                                           : op >= Op::pos  ? 1
                                                            : 2),
                       "Fusee cannot compute {} of {} numbers", name, operands.size());
  return calculate(*function, operands);
}

Tensor tensor_of(const Number& number) {
  if (number.computed) return *number.computed;
  if (number.dtype == DType::boolean) return less_equal(0, full({DType::i64, {}}, *number.exact));
  if (is_real(number) && number.sizes.empty()) return full({DType::f64, {}}, *number.example);
  return cast(full({DType::i64, {}}, *number.exact), number.dtype);
}

Value value_of(const Number& number, bool fixes) {
  require<Unsupported>(number.example || !fixes, "it needs a fixed float, but gets one that depends on data");
  const bool is_read_flag = number.dtype == DType::boolean && depends_on_data(*number.exact);
  if (!number.example || ((!number.sizes.empty() || is_read_flag) && !fixes)) {
    Tensor tensor = tensor_of(number);
    tensor.is_wrapped_number = true;
    return tensor;
  }
  if (number.dtype == DType::boolean) return is_at_most(0, *number.exact);
  std::ranges::for_each(number.sizes, specialize);
  return is_real(number) ? Value(*number.example) : Value(*number.exact);
}

Sym integer_of(const Number& number) {
  require<Unsupported>(!is_real(number), "it needs a size, but gets a float");
  return number.dtype == DType::boolean ? max(min(*number.exact + 1, 1), 0) : *number.exact;
}

Sym margin_of(const Number& number) {
  if (is_real(number)) return margin_of(calculate("ne", {number, Number(0.0)}));
  return number.dtype == DType::boolean && number.exact ? *number.exact : margin_between(Op::ne, integer_of(number), 0);
}

}  // namespace fusee
