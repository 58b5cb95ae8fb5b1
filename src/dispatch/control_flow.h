// Numbers that depend on data, branches and loops, as operators and front ends record them. All need a Recording.
// A body is recorded once, into the same graph, and may use any tensor from outside it.
#pragma once

#include "dispatch/value.h"

namespace fusee {

/// What is known of a number before it is read.
struct Expectation {
  /// Stands in for it while recording, and steers schedules. See `ControlFlow::better_guesses`.
  int64_t guess = 48;
  std::optional<int64_t> lowest;
  /// If not empty, the error for a number below `lowest`. Otherwise no such number can occur.
  std::string problem;
};

/// A size that has the value of the tensor's one element, which is an integer or a bool.
Sym read_number(const Tensor& number, const Expectation& expected = {});
/// The same for what `compute` makes of `source`. Asking about a topic again gives the same size, until a write.
Sym read_number(const Tensor& source, std::string_view topic, const Expectation& expected,
                FunctionRef<Tensor()> compute);

bool depends_on_data(const Sym& size);
/// Like `proves_at_most`, but it also uses what the checks so far have established.
bool is_known_at_most(const Sym& a, const Sym& b);
/// Makes a call raise `problem` unless `margin >= 0`.
void assert_that(const Sym& margin, const std::string& problem);
/// For an assertion that PyTorch adds to a graph although eager does not make it.
void waive_assertion(const Sym& margin);
/// Has the graph recorded again if better guesses would make it so that no margin is negative. It checks nothing.
void prefer(const Shape& margins);

// The next three give plain traced tensors, without the Functionalize key.

/// Runs `if_true` if `margin >= 0`, and otherwise `if_false`. Their results may differ in size.
Tensors branch(const Sym& margin, FunctionRef<Tensors()> if_true, FunctionRef<Tensors()> if_false);

/// Replaces the tensors by what `step` makes of them, for as long as `goes_on` gives a margin that is not negative.
Tensors loop_while(const Tensors& initial, FunctionRef<Sym(const Tensors&)> goes_on,
                   FunctionRef<Tensors(const Tensors&)> step);

struct ScanResults {
  Tensors carried;
  /// What each iteration gives. After the loop, those of all iterations along a new first dimension.
  Tensors outputs;
};

/// Calls `step` `count` times, each time with the next row of each of the `sequences`.
ScanResults scan(const Sym& count, const Tensors& initial, const Tensors& sequences, bool reverses,
                 FunctionRef<ScanResults(const Tensors& carried, const Tensors& rows)> step);

}  // namespace fusee
