#include "passes/analysis/dequantized.h"

#include <cmath>

#include "graph/windows.h"

namespace fusee {
namespace {

bool keeps_values(const Node& cast) {
  const DType from = cast.operands[0]->type.dtype;
  const DType to = cast.type.dtype;
  return to == DType::f32 || to == DType::f64 || ((to == DType::i32 || to == DType::i64) && from <= to);
}

bool is_code(double number, DType dtype) {
  return number == std::floor(number) && number >= static_cast<double>(lowest_integer(dtype)) &&
         number <= static_cast<double>(highest_integer(dtype));
}

/// `found` has what follows `value`.
std::optional<Dequantized> followed(Node* value, Dequantized found) {
  for (; !is_byte(value->type.dtype); value = value->operands[is_padding(*value) ? 1 : 0]) {
    if (value->is(Family::view) || (pads_image(*value) && !found.zero)) {
      found.views.push_back(value);
    } else if (value->op == Prim::sub && !found.zero) {
      found.zero = {value->operands[1], found.views.size()};
    } else if (value->op == Prim::mul && is_float(value->type.dtype) && !found.zero && !found.scale) {
      // The scale is the operand that is broadcast.
      const size_t scale = value->operands[0]->op == Prim::expand || value->operands[0]->op == Prim::full ? 0 : 1;
      found.scale = {value->operands[scale], found.views.size()};
      return followed(value->operands[1 - scale], std::move(found));
    } else if (value->op != Prim::cast || !keeps_values(*value)) {
      return std::nullopt;
    }
  }
  found.codes = value;
  if (const auto number = found.zero ? found.zero->value->number() : std::nullopt;
      number && is_code(*number, value->type.dtype)) {
    found.offset = static_cast<int>(*number);
    found.zero.reset();
  }
  return found;
}

}  // namespace

std::optional<Dequantized> as_dequantized(Node* value) { return followed(value, {}); }

}  // namespace fusee
