// The primitives on complex tensors. Those that move elements move the pairs, and the others work part by part.

#include <algorithm>

#include "dispatch/complex_tensors.h"
#include "ops/arithmetic.h"
#include "ops/complex/complex_key.h"
#include "ops/complex/parts.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor converted(const Tensor& x, DType dtype) {
  const Parts z = parts_of(x);
  if (dtype == DType::boolean) return cast(z.re, dtype) | cast(z.im, dtype);
  if (!is_complex(dtype)) return cast(z.re, dtype);
  return joined({cast(z.re, part_type(dtype)), cast(z.im, part_type(dtype))});
}

/// `data` operands are complex, and any after them are indices.
Tensor moved(Prim op, Tensors operands, size_t data, Attributes attributes) {
  const DType dtype = operands[0].dtype();
  const int rank = operands[0].rank();
  const bool has_indices = operands.size() > data || op == Prim::gather;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Shape sizes = pair_type({dtype, operands[i].sizes()}).sizes;
    operands[i] = i < data ? as_pairs(operands[i]) : broadcast_to(unsqueeze(operands[i], -1), sizes);
  }
  if (has_indices) operands.push_back(positions(operands.back().sizes(), operands.back().rank() - 1));
  if (op == Prim::reshape || op == Prim::expand) std::get<Shape>(attributes[0]).emplace_back(2);
  if (op == Prim::permute) std::get<Shape>(attributes[0]).emplace_back(rank);
  const Tensor pairs = call_primitive(op, std::move(operands), std::move(attributes));
  return from_pairs(op == Prim::window ? transpose(pairs, -2, -1) : pairs, dtype);
}

Tensor from_parts(Prim op, const std::vector<Parts>& in, const Attributes& attributes) {
  const auto on = [&](Tensors reals) { return call_primitive(op, std::move(reals), attributes); };
  const Parts& a = in[0];
  const Parts& b = in.back();
  switch (op) {
    case Prim::neg:
      return joined({-a.re, -a.im});
    case Prim::add:
    case Prim::sub:
      return joined({on({a.re, b.re}), on({a.im, b.im})});
    case Prim::mul:
    case Prim::matmul:
    case Prim::convolution:
      return joined({on({a.re, b.re}) - on({a.im, b.im}), on({a.re, b.im}) + on({a.im, b.re})});
    case Prim::div:
      return joined(a / b);
    case Prim::equal:
      return equal(a.re, b.re) & equal(a.im, b.im);
    case Prim::not_equal:
      return not_equal(a.re, b.re) | not_equal(a.im, b.im);
    case Prim::sqrt:
    case Prim::exp:
    case Prim::tanh:
      return joined(complex_function(traits_of(op).name, a));
    case Prim::libm: {
      const auto& name = std::get<std::string>(attributes[0]);
      return joined(name == "pow" ? complex_power(a, b) : complex_function(name, a));
    }
    case Prim::reduce:
    case Prim::scan: {
      const auto& kind = std::get<std::string>(attributes[1]);
      require<Unsupported>(kind == "sum" || kind == "mean", "there is no {} of complex numbers", kind);
      return joined({on({a.re}), on({a.im})});
    }
    default:
      fail<Unsupported>("there is no {} of complex numbers", traits_of(op).name);
  }
}

}  // namespace

Tensor complex_primitive(Prim op, const Tensors& operands, Attributes attributes) {
  if (op == Prim::full) {
    attributes[0] = part_type(std::get<DType>(attributes[0]));
    return joined(parts_of(call_primitive(op, {}, std::move(attributes))));
  }
  if (op == Prim::cast) return converted(operands[0], std::get<DType>(attributes[0]));
  if (op == Prim::where) return joined(choose(operands[0], parts_of(operands[1]), parts_of(operands[2])));
  if (op == Prim::gather || op == Prim::scatter)
    return moved(op, operands, op == Prim::gather ? 1 : 2, std::move(attributes));
  if (traits_of(op).family == Family::view || op == Prim::concat || op == Prim::slice_scatter)
    return moved(op, operands, operands.size(), std::move(attributes));
  require<Unsupported>(!operands.empty(), "there is no {} of complex numbers", traits_of(op).name);
  std::vector<Parts> parts;
  for (const Tensor& operand : operands) parts.push_back(parts_of(operand));
  return from_parts(op, parts, attributes);
}

}  // namespace fusee
