#include "compile/gpu/matmul_forms.h"

#include <algorithm>
#include <array>
#include <limits>

#include "kernel/fusion/placement.h"

namespace fusee {
namespace {

using Activation = MatmulStep::Activation;
using Matrices = MatmulStep::Matrices;

/// A grid's third dimension, over which libraries spread a batch.
constexpr int64_t most_batches = 65535;
constexpr int64_t largest_size = std::numeric_limits<int32_t>::max();

/// Whether `a <= b` holds in the traced example. Unless that can be proved, it becomes a guard.
bool assume_at_most(const Sym& a, const Sym& b, std::vector<Guard>& guards) {
  if (a.hint() > b.hint()) return false;
  if (!proves_at_most(a, b)) guards.push_back({b - a});
  return true;
}

/// A symbol per dimension, but 0 in those of size 1, whose strides mean nothing.
Index any_element(const Shape& sizes) {
  Index index = kernel::any_index(sizes);
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] == 1) index[dim] = 0;
  return index;
}

/// An offset that grows evenly with the batch, the row and the column.
struct Strided {
  Sym offset, batch, row, column;
};

/// `offset` is in terms of `any_element(sizes)`. A dimension of size 1 gets a stride of 0.
std::optional<Strided> as_strided(Sym offset, const Shape& sizes) {
  const Index index = any_element(sizes);
  const int rows = static_cast<int>(sizes.size()) - 2;
  Strided strided;
  Sym inner_batches = 1;
  for (int dim = rows + 1; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    const std::optional<Sym> stride = slope(offset, index[dim]);
    if (!stride) return std::nullopt;
    offset = offset - *stride * index[dim];
    if (dim >= rows) {
      (dim == rows ? strided.row : strided.column) = *stride;
      continue;
    }
    if (inner_batches == 1) strided.batch = *stride;
    if (*stride != strided.batch * inner_batches) return std::nullopt;
    inner_batches = inner_batches * sizes[dim];
  }
  strided.offset = offset;
  return strided;
}

std::optional<Matrices> as_matrices(const Sym& offset, const Type& type, std::vector<Guard>& guards) {
  const std::optional<Strided> strided = as_strided(offset, type.sizes);
  if (!strided) return std::nullopt;
  const Sym& rows = type.sizes[type.rank() - 2];
  const Sym& columns = type.sizes.back();
  const bool is_row_major = strided->column == 1 || columns == 1;
  if (!is_row_major && strided->row != 1 && rows != 1) return std::nullopt;
  const Sym leading = !is_row_major ? strided->column : rows == 1 ? columns : strided->row;
  if (!assume_at_most(is_row_major ? columns : rows, leading, guards) ||
      !assume_at_most(leading, largest_size, guards) || !assume_at_most(0, strided->batch, guards))
    return std::nullopt;
  return Matrices{type.dtype, !is_row_major, strided->offset, leading, strided->batch};
}

std::optional<Matrices> operand_matrices(const Node* operand, std::vector<Guard>& guards) {
  return as_matrices(kernel::locate(operand, any_element(operand->sizes())).offset, operand->type, guards);
}

/// A column-major result is the row-major one of the transposed operands in the other order.
void transpose(MatmulForm& form) {
  MatmulStep& step = form.step;
  std::swap(form.left, form.right);
  std::swap(step.left, step.right);
  std::swap(step.rows, step.columns);
  for (Matrices* matrices : {&step.left, &step.right, &step.result})
    matrices->is_column_major = !matrices->is_column_major;
}

/// In fp8, cuBLASLt wants the depth innermost in both factors, one of them in e4m3, and everything in pieces of 16
/// bytes.
bool suits_fp8(const MatmulStep& step) {
  const auto is_whole = [](const Sym& elements) { return proves_multiple(elements, 16); };
  const auto is_aligned = [&](const Matrices& each) { return is_whole(each.offset) && is_whole(each.leading); };
  return step.batches == 1 && !step.left.is_column_major && step.right.is_column_major &&
         (step.left.dtype == DType::e4m3 || step.right.dtype == DType::e4m3) && is_whole(step.depth) &&
         is_whole(step.columns) && std::ranges::all_of(std::array{step.left, step.right, step.result}, is_aligned);
}

/// Walks from a matmul through its only users, for as long as a library can do their work.
class Follower {
 public:
  Follower(const Node& matmul, MatmulForm operands)
      : matmul_(matmul), form_(std::move(operands)), node_(&matmul), index_(any_element(matmul.sizes())) {
    if (!has_fp8_factors()) narrow_ = form_.step.left.dtype;
  }

  const Node& node() const { return *node_; }

  bool advance_to(const Node& user) {
    if (!take_in(user)) return false;
    node_ = &user;
    return true;
  }

  /// The form that stores the current node.
  std::optional<MatmulForm> form() const {
    const DType dtype = node_->type.dtype;
    const bool has_epilogue = form_.bias != nullptr || form_.step.activation != Activation::none;
    if (node_->is(Family::view) || (dtype != narrow_ && (is_rounded_ || has_epilogue))) return std::nullopt;
    MatmulForm form = form_;
    MatmulStep& step = form.step;
    const auto result =
        as_matrices(offset_of(index_, kernel::strides_of(*node_)), {dtype, matmul_.sizes()}, form.guards);
    if (!result) return std::nullopt;
    form.result = node_;
    step.result = *result;
    Strided bias = bias_;
    if (result->is_column_major) {
      transpose(form);
      std::swap(bias.row, bias.column);
    }
    if (form.bias != nullptr && (bias.row != 0 || bias.column != 1)) return std::nullopt;
    // cuBLASLt treats products with a vector apart, and has no epilogues for them.
    if (has_epilogue && !(assume_at_most(2, step.columns, form.guards) && assume_at_most(2, step.depth, form.guards)))
      return std::nullopt;
    if (has_fp8_factors() && !suits_fp8(step)) return std::nullopt;
    return form;
  }

 private:
  bool has_fp8_factors() const { return is_fp8(form_.step.left.dtype); }

  /// Whether the bias and the rounded result can both have this dtype.
  bool settles_on(DType dtype) {
    if (!narrow_ && is_half(dtype)) narrow_ = dtype;
    return narrow_ == dtype;
  }

  bool take_in(const Node& user) {
    switch (user.op) {
      case Prim::copy:
        return true;
      case Prim::reshape:
        index_ = reshape_index(index_, node_->sizes(), user.sizes());
        return true;
      case Prim::permute:
        index_ = pick(index_, user.dims());
        return true;
      case Prim::cast:
        is_rounded_ |= is_half(user.type.dtype);
        return settles_on(user.type.dtype) || user.type.dtype == matmul_.type.dtype;
      case Prim::mul:
        return take_scale(viewed(other_operand(user)));
      case Prim::add:
        return take_bias(other_operand(user));
      case Prim::maximum:
        // It gives the same before a rounding as after it.
        return other_operand(user)->number() == 0.0 && activate(Activation::relu);
      case Prim::gelu:
        return user.uses_tanh() && narrow_ == DType::f32 && activate(Activation::tanh_gelu);
      default:
        return false;
    }
  }

  const Node* other_operand(const Node& user) const { return user.operands[user.operands[0] == node_ ? 1 : 0]; }

  bool activate(Activation activation) {
    return !has_fp8_factors() && std::exchange(form_.step.activation, activation) == Activation::none;
  }

  bool take_scale(const Node* scale) {
    if (!has_fp8_factors() || is_rounded_ || form_.bias != nullptr || form_.scales.size() == MatmulStep::most_scales ||
        product(scale->sizes()) != 1)
      return false;
    form_.scales.push_back(scale);
    return true;
  }

  bool take_bias(const Node* bias) {
    if (is_rounded_ || form_.bias != nullptr || form_.step.activation != Activation::none) return false;
    Index index = index_;
    for (; bias->is(Family::view) || (bias->op == Prim::cast && bias->type.dtype != narrow_);
         bias = bias->operands[0]) {
      if (bias->op == Prim::cast && !settles_on(bias->operands[0]->type.dtype)) return false;
      if (bias->op != Prim::cast) index = source_index(*bias, index);
    }
    const std::optional<Strided> strided = as_strided(kernel::locate(bias, index).offset, matmul_.sizes());
    if (bias->type.dtype != narrow_ || !strided || strided->batch != 0 ||
        !proves_multiple(strided->offset * byte_size(bias->type.dtype), 16))
      return false;
    bias_ = *strided;
    form_.bias = bias;
    form_.step.bias_offset = strided->offset;
    return true;
  }

  const Node& matmul_;
  MatmulForm form_;
  const Node* node_;
  /// Where the matmul's element at `any_element` lies in the current node.
  Index index_;
  /// The dtype of the bias and of a rounded result. It is the factors', or if those are in fp8, either half precision.
  std::optional<DType> narrow_;
  Strided bias_;
  bool is_rounded_ = false;
};

std::optional<MatmulForm> operands_of(const Node& matmul) {
  MatmulForm form{.left = viewed(matmul.operands[0]), .right = viewed(matmul.operands[1])};
  const auto left = operand_matrices(matmul.operands[0], form.guards);
  const auto right = operand_matrices(matmul.operands[1], form.guards);
  if (!left || !right) return std::nullopt;
  const std::span sizes(matmul.sizes());
  MatmulStep& step = form.step = {.batches = product(sizes.first(sizes.size() - 2)),
                                  .rows = sizes[sizes.size() - 2],
                                  .columns = sizes.back(),
                                  .depth = matmul.operands[0]->sizes().back(),
                                  .left = *left,
                                  .right = *right};
  const auto fits = [&](const Sym& size) { return assume_at_most(size, largest_size, form.guards); };
  if (!fits(step.rows) || !fits(step.columns) || !fits(step.depth) || !assume_at_most(1, step.depth, form.guards) ||
      !assume_at_most(step.batches, most_batches, form.guards))
    return std::nullopt;
  return form;
}

}  // namespace

std::optional<MatmulForm> longest_form(const Node& matmul, const Users& users) {
  std::optional<MatmulForm> operands = operands_of(matmul);
  if (!operands) return std::nullopt;
  Follower follower(matmul, std::move(*operands));
  std::optional<MatmulForm> longest = follower.form();
  while (follower.node().op != Prim::copy) {
    const std::vector<Node*>& next = users.at(&follower.node());
    if (next.size() != 1 || !follower.advance_to(*next[0])) break;
    if (std::optional<MatmulForm> form = follower.form()) longest = std::move(form);
  }
  return longest;
}

}  // namespace fusee
