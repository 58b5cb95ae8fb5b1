// Where sizes depend on data, so does whether `reshape` or `contiguous` copies in eager. The graph then has a copy, and
// a write to either side also goes to the other in those calls in which eager has a view.
#pragma once

#include <functional>

#include "dispatch/alias.h"

namespace fusee {

/// What an operator asks of its operand's strides in eager. Each margin is negative if the answer is no.
struct StrideAnswers {
  Sym is_view;
  /// Whether such a view has the strides that PyTorch's tracing has given to the copy.
  Sym has_traced_strides;
};

StrideAnswers answers_for_reshape(const Shape& sizes, const Shape& strides, const Shape& new_sizes);
/// For an operator that copies unless its operand has the `wanted` strides.
StrideAnswers answers_for_layout(const Shape& sizes, const Shape& strides, const Shape& wanted);

struct PossibleView {
  Alias operand;
  std::shared_ptr<Storage> copy;
  /// Only a write asks.
  std::function<StrideAnswers()> answers;
  /// Whether a later operator has chosen between a view and a copy by the traced strides.
  bool relies_on_strides = false;
};

/// For each operand of such an operator, whatever its sizes depend on.
void rely_on_strides(const Tensor& operand);
void note_possible_view(const Tensor& operand, const Tensor& copy, std::function<StrideAnswers()> answers);

/// Takes a write that has just been made to the storages that may be the same in eager.
void spread_write(const std::shared_ptr<Storage>& written);

}  // namespace fusee
