// A module joins programs with the steps that a single program lacks: it reads numbers out of tensors, checks them,
// branches and loops. Each of its parts is an ordinary program, to which such a number is an ordinary size.
//
// Its buffers are the inputs and outputs of the Program that holds it, and temporaries, which carry tensors from one
// part to another. Those get their memory when a step gives them contents.
#pragma once

#include <optional>

#include "core/error.h"
#include "core/packed_batch.h"
#include "runtime/program.h"

namespace fusee {

/// Runs one of the parts.
struct CallStep {
  int part = 0;
  /// The part's sizes, as ids of the module's.
  std::vector<int> sizes;
  std::vector<BufferId> inputs;
  std::vector<BufferId> outputs;
  /// If not empty, the part has one more output, a vector of i64. These are the ids of the sizes that get its elements.
  std::vector<int> reads;
  /// The shapes of the part's tensors that depend on data. Any may turn out too large for any memory.
  std::vector<Shape> shapes_from_data;
};

/// Ends the call unless `margin >= 0`.
struct CheckStep {
  Sym margin;
  /// The operator and the user's line.
  std::string origin;
  /// The error to raise. If it is empty, the data may be valid, but need a graph that was recorded for other numbers.
  std::string problem;
};

/// Runs the next `true_steps` if `margin >= 0`, and otherwise the `false_steps` that follow those.
struct BranchStep {
  Sym margin;
  int true_steps = 0;
  int false_steps = 0;
};

/// Runs the next `body_steps` `count` times.
struct LoopStep {
  /// In each iteration, the temporary `row` stands for one row of the temporary `whole`.
  struct Rows {
    int whole = 0;
    int row = 0;
    Type row_type;
  };

  /// Two temporaries that trade places after each iteration.
  struct Carry {
    int current = 0;
    int next = 0;
  };

  Sym count;
  /// Whether it goes from the last row to the first.
  bool reverses = false;
  int body_steps = 0;
  /// The body reads the first, and writes the second.
  std::vector<Rows> elements;
  std::vector<Rows> stacks;
  std::vector<Carry> carries;
};

/// Leaves the loop whose body it is in, unless `margin >= 0`.
struct ExitStep {
  Sym margin;
};

using ModuleStep = std::variant<CallStep, CheckStep, BranchStep, LoopStep, ExitStep>;

struct Module {
  /// Of branches and loops.
  static constexpr int most_nesting = 64;

  /// The sizes that are read follow the caller's. These are the values that they were given while recording.
  std::vector<int64_t> guesses;
  int temporary_count = 0;
  std::vector<Program> parts;
  /// The last is a call, which gives all outputs. Only it and the pieces before a splitting operator write to inputs.
  std::vector<ModuleStep> steps;
  /// Only for the counters `tokens` and `tokens_skipped`.
  std::vector<PackedBatch> packed_batches;
};

/// A call met a CheckStep without a `problem`, or a part's own guards refused it.
struct CheckFailed : BadInput {
  CheckFailed(const std::string& message, std::vector<std::optional<int64_t>> numbers)
      : BadInput(message), numbers(std::move(numbers)) {}

  /// The sizes after the caller's, as far as they had been read.
  std::vector<std::optional<int64_t>> numbers;
};

inline bool reads_numbers(const Program& program) { return program.module && !program.module->guesses.empty(); }

/// The programs that do the work: a module's parts, or else the program itself.
std::span<const Program> parts_of(const Program& program);
/// How many steps those have together, which is how many entries `Call::step_seconds` needs.
size_t step_count(const Program& program);
std::vector<Note> notes_of(const Program& program);

/// For `verify`. Throws if a step names something that does not exist, or uses it before any step has set it.
void verify_module(const Program& program);

}  // namespace fusee
