// Operators need an example of each size, but a number that depends on data is not known while recording. So it is
// guessed. If an operator then fails, because an offset lies outside its tensor, say, the graph is recorded again with
// guesses that suit that operator too.
#pragma once

#include <map>
#include <optional>

#include "core/shape.h"

namespace fusee {

struct Guess {
  int64_t value = 0;
  /// Whether it must stay: a call has really had this number.
  bool is_fixed = false;

  auto operator<=>(const Guess&) const = default;
};

/// By the order in which the numbers are read. Those that are missing are left to their operators.
using Guesses = std::map<int, Guess>;

/// Changes the guesses so that no margin in `wanted` or `kept` is negative, to values from `least` up. The examples of
/// `sizes` meet `kept` already. The numbers are the sizes from `first_number` on.
std::optional<Guesses> solve_guesses(const Shape& sizes, int first_number, Guesses guesses, const Shape& wanted,
                                     const Shape& kept, int64_t least);

}  // namespace fusee
