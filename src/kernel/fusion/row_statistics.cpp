#include "kernel/fusion/row_statistics.h"

#include <cmath>

#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

bool is_kind(const Node& node, std::string_view kind) { return node.op == Prim::reduce && node.kind() == kind; }

}  // namespace

Value RowStatistic::identity(Builder& out) const {
  return out.number(is_kind(node, "max") ? -INFINITY : is_kind(node, "min") ? INFINITY : 0, DType::f32);
}

Value RowStatistic::term(Value element) const { return node.op == Prim::rms_norm ? element * element : element; }

Value RowStatistic::combine(Value a, Value b) const {
  return is_kind(node, "max") ? maximum(a, b) : is_kind(node, "min") ? minimum(a, b) : a + b;
}

Value RowStatistic::finish(Value total) const {
  if (node.op == Prim::reduce && !is_kind(node, "mean")) return total;
  const Value mean = total / total.like(static_cast<double>(node.operands[0]->sizes().back().constant()));
  return node.op == Prim::reduce ? mean : mean.like(1) / arithmetic(Prim::sqrt, mean + node.eps());
}

}  // namespace fusee::kernel
