#include "ops/arithmetic.h"

#include <cmath>

#include "dispatch/trace.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// The type in which two operands meet.
Type meeting_type(const Operand& a, const Operand& b) {
  const Tensor* first = a.tensor();
  const Tensor* second = b.tensor();
  require(first != nullptr || second != nullptr, "an operator needs at least one tensor");
  if (first == nullptr || second == nullptr) return (first != nullptr ? first : second)->type;
  return {(first->is_wrapped_number ? second : first)->dtype(), broadcast_shapes(first->sizes(), second->sizes())};
}

Tensors met(const Operand& a, const Operand& b) {
  const Type type = meeting_type(a, b);
  return {full(type, a), full(type, b)};
}

/// Bools have no arithmetic, but these four have a meaning for them.
Prim on_bools(Prim op) {
  if (op == Prim::add || op == Prim::maximum) return Prim::bit_or;
  return op == Prim::mul || op == Prim::minimum ? Prim::bit_and : op;
}

/// What a cast of this constant to an integer or bool type gives.
int64_t wrapped(int64_t value, DType dtype) {
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  if (!is_signed_integer(dtype) && dtype != DType::u64) return value & highest_integer(dtype);
  const int64_t unused_bits = 64 - 8 * byte_size(dtype);
  return value << unused_bits >> unused_bits;
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : call_primitive(Prim::cast, {x}, {dtype}); }

Tensor full(const Type& type, const Operand& value) {
  if (const Tensor* tensor = value.tensor()) return broadcast_to(cast(*tensor, type.dtype), type.sizes);
  const auto filled = [&](DType dtype, Attribute number) {
    return call_primitive(Prim::full, {}, {dtype, type.sizes, std::move(number)});
  };
  const std::optional<double> real = value.constant();
  if (!real) return cast(filled(DType::i64, *value.integer()), type.dtype);
  if (is_float(part_type(type.dtype))) return filled(type.dtype, *real);
  if (const std::optional<Sym> integer = value.integer())
    return filled(type.dtype, Sym(wrapped(integer->constant(), type.dtype)));
  if (type.dtype == DType::boolean) return filled(type.dtype, Sym(*real != 0 ? 1 : 0));
  require<Unsupported>(std::abs(*real) < 0x1p63, "{} has no value as an integer", *real);
  return filled(type.dtype, Sym(wrapped(static_cast<int64_t>(*real), type.dtype)));
}

Tensor elementwise(Prim op, const Tensor& x) { return call_primitive(op, {x}); }

Tensor elementwise(Prim op, const Operand& a, const Operand& b) {
  Tensors operands = met(a, b);
  if (operands[0].dtype() == DType::boolean) op = on_bools(op);
  return call_primitive(op, std::move(operands));
}

Tensor libm(const std::string& function, const Tensor& x) { return call_primitive(Prim::libm, {x}, {function}); }
Tensor libm(const std::string& function, const Operand& a, const Operand& b) {
  return call_primitive(Prim::libm, met(a, b), {function});
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  Type type = meeting_type(a, b);
  type.sizes = broadcast_shapes(type.sizes, condition.sizes());
  return call_primitive(Prim::where, {full({DType::boolean, type.sizes}, condition), full(type, a), full(type, b)});
}

Tensor operator-(const Tensor& x) { return elementwise(Prim::neg, x); }
Tensor operator~(const Tensor& x) { return x ^ -1; }
Tensor operator+(const Operand& a, const Operand& b) { return elementwise(Prim::add, a, b); }
Tensor operator-(const Operand& a, const Operand& b) { return elementwise(Prim::sub, a, b); }
Tensor operator*(const Operand& a, const Operand& b) { return elementwise(Prim::mul, a, b); }
Tensor operator/(const Operand& a, const Operand& b) { return elementwise(Prim::div, a, b); }
Tensor operator&(const Operand& a, const Operand& b) { return elementwise(Prim::bit_and, a, b); }
Tensor operator|(const Operand& a, const Operand& b) { return elementwise(Prim::bit_or, a, b); }
Tensor operator^(const Operand& a, const Operand& b) { return elementwise(Prim::bit_xor, a, b); }
Tensor equal(const Operand& a, const Operand& b) { return elementwise(Prim::equal, a, b); }
Tensor not_equal(const Operand& a, const Operand& b) { return elementwise(Prim::not_equal, a, b); }
Tensor less(const Operand& a, const Operand& b) { return elementwise(Prim::less, a, b); }
Tensor less_equal(const Operand& a, const Operand& b) { return elementwise(Prim::less_equal, a, b); }
Tensor maximum(const Operand& a, const Operand& b) { return elementwise(Prim::maximum, a, b); }
Tensor minimum(const Operand& a, const Operand& b) { return elementwise(Prim::minimum, a, b); }

Tensor abs(const Tensor& x) { return x.dtype() <= DType::u8 ? x : elementwise(Prim::abs, x); }
Tensor exp(const Tensor& x) { return elementwise(Prim::exp, x); }
Tensor log(const Tensor& x) { return libm("log", x); }
Tensor sqrt(const Tensor& x) { return elementwise(Prim::sqrt, x); }
Tensor tanh(const Tensor& x) { return elementwise(Prim::tanh, x); }
Tensor rsqrt(const Tensor& x) { return 1 / sqrt(x); }
Tensor sigmoid(const Tensor& x) { return 1 / (1 + exp(-x)); }
Tensor is_nan(const Tensor& x) { return not_equal(x, x); }
Tensor scaled(const Tensor& x, const Operand& factor) { return factor.constant() == 1 ? x : x * factor; }

Tensor power(const Tensor& x, double exponent) {
  if (exponent == 0) return full(x.type, 1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return rsqrt(x);
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x);
  return libm("pow", x, exponent);
}

Operand identity_of(const std::string& kind, DType dtype) {
  if (kind == "sum" || kind == "prod") return kind == "prod" ? 1 : 0;
  if (is_float(dtype)) return kind == "min" ? infinity : -infinity;
  return Sym(kind == "min" ? highest_integer(dtype) : lowest_integer(dtype));
}

Tensor reduce(const Tensor& x, const Dims& dims, const std::string& kind) {
  if (x.dtype() == DType::boolean) {
    const Tensor result = reduce(cast(x, DType::u8), dims, kind);
    return kind.starts_with("arg") ? result : cast(result, DType::boolean);
  }
  const Sym count = product(pick(x.sizes(), dims));
  if (count == 1) return kind.starts_with("arg") ? full({DType::i64, x.sizes()}, 0) : x;
  // Bytes are how `any` and `all` arrive, which have an answer for no elements.
  const bool is_logical = x.dtype() == DType::u8 && !kind.starts_with("arg");
  const bool needs_elements = kind != "sum" && kind != "prod" && kind != "mean" && !is_logical;
  if (needs_elements ? is_at_most(1, count) : count != 0)
    return call_primitive(Prim::reduce, {x}, {as_shape(dims), kind});
  Type type = x.type;
  for (int dim : dims) type.sizes[dim] = 1;
  if (kind == "sum" || kind == "prod") return full(type, kind == "sum" ? 0 : 1);
  require<Unsupported>(kind == "mean", "there is no {} of no elements", kind);
  // The product makes both parts of a complex number NaN.
  return full(type, std::numeric_limits<double>::quiet_NaN()) * 1;
}

Tensor log_sum_exp(const Tensor& x, const Dims& dims) {
  if (is_equal(product(pick(x.sizes(), dims)), 0)) return log(reduce(x, dims, "sum"));
  const Tensor largest = reduce(x, dims, "max");
  const Tensor shift = where(equal(abs(largest), infinity), 0, largest);
  return log(reduce(exp(x - shift), dims, "sum")) + shift;
}

}  // namespace fusee
