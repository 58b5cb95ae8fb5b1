#include "ops/complex/parts.h"

#include <array>

#include "dispatch/complex_tensors.h"
#include "graph/pairs.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor part_view(const Tensor& pairs, int which) {
  const int last = pairs.rank() - 1;
  return squeeze(slice(pairs, last, which, 1), {last});
}

/// What `conjugate` multiplies by.
Tensor conjugating_signs(DType dtype) {
  const auto bytes_of = [](auto one) {
    const std::array signs{one, -one};
    return std::string(reinterpret_cast<const char*>(signs.data()), sizeof signs);
  };
  return call_primitive(Prim::constant, {}, {dtype, Shape{2}, dtype == DType::f32 ? bytes_of(1.F) : bytes_of(1.)});
}

bool conjugates(const Node& node) {
  if (node.op != Prim::mul) return false;
  const Node* signs = node.operands[1];
  while ((signs->op == Prim::expand || signs->op == Prim::reshape) && signs->rank() > 0 && signs->sizes().back() == 2)
    signs = signs->operands[0];
  return signs->op == Prim::constant && signs->sizes() == Shape{2} &&
         signs->bytes() == conjugating_signs(node.type.dtype).node->bytes();
}

Tensor part_of(const Tensor& pairs, int which);

/// A part that is not read from `pairs`, if only views lead there from `joined` or `conjugate`. A chain of operators
/// then never interleaves its intermediate results.
std::optional<Tensor> earlier_part(const Node& pairs, int which) {
  const int last = pairs.rank() - 1;
  const Shape sizes(pairs.sizes().begin(), pairs.sizes().end() - 1);
  if (is_pair(pairs)) {
    Node* part = pairs.operands[which];
    return reshape(traced_tensor(part->op == Prim::reshape ? part->operands[0] : part), sizes);
  }
  if (conjugates(pairs)) {
    const Tensor part = part_of(traced_tensor(pairs.operands[0]), which);
    return which == 0 ? part : -part;
  }
  const bool keeps_pairs = pairs.op == Prim::reshape || pairs.op == Prim::expand ||
                           (pairs.op == Prim::permute && pairs.dims().back() == last) ||
                           (pairs.op == Prim::slice && pairs.dim() != last);
  if (!keeps_pairs || pairs.operands[0]->rank() == 0 || pairs.operands[0]->sizes().back() != 2) return std::nullopt;
  const std::optional<Tensor> part = earlier_part(*pairs.operands[0], which);
  if (!part) return std::nullopt;
  if (pairs.op == Prim::reshape) return reshape(*part, sizes);
  if (pairs.op == Prim::expand) return broadcast_to(*part, sizes);
  if (pairs.op == Prim::slice) return call_primitive(Prim::slice, {*part}, pairs.attributes);
  Dims order = pairs.dims();
  order.pop_back();
  return permute(*part, order);
}

Tensor part_of(const Tensor& pairs, int which) {
  if (pairs.is_wrapped_number && pairs.data) return full({DType::f64, {}}, pairs.elements<double>()[which]);
  const std::optional<Tensor> earlier = pairs.node != nullptr ? earlier_part(*pairs.node, which) : std::nullopt;
  return earlier ? *earlier : part_view(pairs, which);
}

}  // namespace

Parts parts_of(const Tensor& z) {
  if (!is_complex(z.dtype())) return {z, full(z.type, 0)};
  return {part_of(as_pairs(z), 0), part_of(as_pairs(z), 1)};
}

Tensor joined(const Parts& parts) {
  const Shape sizes = broadcast_shapes(parts.re.sizes(), parts.im.sizes());
  const auto lifted = [&](const Tensor& part) { return unsqueeze(broadcast_to(part, sizes), -1); };
  return from_pairs(concat({lifted(parts.re), lifted(parts.im)}, static_cast<int>(sizes.size())),
                    complex_type(parts.re.dtype()));
}

DType complex_type(DType dtype) {
  require<Unsupported>(dtype == DType::f32 || dtype == DType::f64, "there are no complex numbers of {}",
                       name_of(dtype));
  return dtype == DType::f32 ? DType::c64 : DType::c128;
}

Tensor conjugate(const Tensor& z) {
  return is_complex(z.dtype()) ? times_real(z, conjugating_signs(part_type(z.dtype()))) : z;
}

Tensor real_view(const Tensor& z) { return is_complex(z.dtype()) ? part_view(as_pairs(z), 0) : z; }

Tensor imaginary_view(const Tensor& z) {
  require(is_complex(z.dtype()), "only a complex tensor has an imaginary part");
  return part_view(as_pairs(z), 1);
}

Tensor times_real(const Tensor& z, const Operand& factor) { return from_pairs(scaled(as_pairs(z), factor), z.dtype()); }

Parts operator+(const Parts& a, const Parts& b) { return {a.re + b.re, a.im + b.im}; }
Parts operator-(const Parts& a, const Parts& b) { return {a.re - b.re, a.im - b.im}; }
Parts operator*(const Parts& a, const Parts& b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

/// Smith's method, which squares nothing and so does not overflow early.
Parts operator/(const Parts& a, const Parts& b) {
  const Tensor is_flat = less_equal(abs(b.im), abs(b.re));
  const Tensor large = where(is_flat, b.re, b.im);
  const Tensor small = where(is_flat, b.im, b.re);
  const Tensor is_zero = equal(large, 0) & equal(small, 0);
  const Tensor ratio = where(is_zero, 0, small / large);
  const Tensor divisor = where(is_zero, 0, large + small * ratio);
  const Parts scaled =
      choose(is_flat, {a.re + a.im * ratio, a.im - a.re * ratio}, {a.re * ratio + a.im, a.im * ratio - a.re});
  return {scaled.re / divisor, scaled.im / divisor};
}

Parts choose(const Tensor& condition, const Parts& a, const Parts& b) {
  return {where(condition, a.re, b.re), where(condition, a.im, b.im)};
}

Tensor magnitude(const Parts& z) { return libm("hypot", z.re, z.im); }
Tensor phase(const Parts& z) { return libm("atan2", z.im, z.re); }

}  // namespace fusee
