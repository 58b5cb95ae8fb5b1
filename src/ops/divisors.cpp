// Greatest common divisors by Euclid's algorithm, and least common multiples.

#include "ops/divisors.h"

#include "dispatch/control_flow.h"
#include "ops/arithmetic.h"
#include "ops/promotion.h"

namespace fusee {
namespace {

Tensors integers(const Tensor& a, const Tensor& b) {
  const DType dtype = result_type({a, b});
  require<Unsupported>(!is_float(dtype) && dtype != DType::boolean, "divisors need integers");
  return promoted({a, b}, dtype);
}

Tensor quotient_or_remainder(Prim op, const Tensor& a, const Tensor& b) {
  return elementwise(op, a, where(equal(b, 0), 1, b));
}

Tensor gcd(const Tensor& a, const Tensor& b) {
  const auto goes_on = [](const Tensors& pair) {
    const Tensor is_open = cast(not_equal(pair[0], 0), DType::i64);
    return read_number(reduce(is_open, all_dims(is_open.rank()), "sum"), {.lowest = 0}) - 1;
  };
  const Tensors operands = integers(a, b);
  return loop_while({abs(operands[0]), abs(operands[1])}, goes_on, [](const Tensors& pair) {
    return Tensors{quotient_or_remainder(Prim::rem, pair[1], pair[0]), where(equal(pair[0], 0), pair[1], pair[0])};
  })[1];
}

Tensor lcm(const Tensor& a, const Tensor& b) {
  const Tensors operands = integers(a, b);
  // Eager's arithmetic is that of C, which widens the narrow integers before it takes the magnitude.
  const DType wide = promote(operands[0].dtype(), DType::i32);
  const Tensor share = quotient_or_remainder(Prim::div, cast(operands[0], wide), cast(gcd(a, b), wide));
  return cast(abs(share * cast(operands[1], wide)), operands[0].dtype());
}

}  // namespace

void define_divisors(Registry& ops) {
  ops.composite("aten::gcd(Tensor self, Tensor other) -> Tensor", gcd);
  ops.composite("aten::lcm(Tensor self, Tensor other) -> Tensor", lcm);
}

}  // namespace fusee
