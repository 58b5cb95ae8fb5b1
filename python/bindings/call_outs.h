// The calls that a program leaves to PyTorch.
#pragma once

#include <optional>
#include <tuple>

#include "torch_objects.h"

namespace fusee::python {

/// Stands in a call's arguments for one of its tensors, or for one of its integers.
struct Slot {
  size_t index = 0;
  bool is_integer = false;
  /// A list of the sizes, the strides and the offset, if the argument is only a view of that tensor.
  nb::object view = nb::none();

  auto fields() { return std::tie(index, is_integer, view); }
};

/// One of the leaves of what an operator returns, or one size of that.
struct ReturnedPart {
  size_t leaf = 0;
  std::optional<size_t> dim;
  bool is_number = false;

  nb::object of(const nb::list& leaves) const {
    return dim ? nb::object(as_tensor(leaves[leaf]).sizes()[*dim]) : nb::object(leaves[leaf]);
  }
  auto fields() { return std::tie(leaf, dim, is_number); }
};

struct RecordedCallOut {
  /// None stands for what the call-out before this one has kept.
  nb::object op = nb::none();
  nb::list args;
  nb::dict kwargs;
  /// For each operand: the position of the graph's argument that it is, if it is one.
  std::vector<std::optional<size_t>> positions;
  /// For each operand: whether eager has it on the CPU, wherever the program keeps it.
  std::vector<bool> on_host;
  /// A program's operands never change, so the operator writes to copies of these. They are the first results.
  std::vector<size_t> written;
  /// For each further result: where it comes from, unless nothing reads it.
  std::vector<std::optional<ReturnedPart>> returned;
  /// For each operand, and then each result. A program holds complex numbers as pairs of reals.
  std::vector<bool> is_complex;
  bool keeps_results = false;
  bool is_custom = false;
  bool is_fallback = false;
  bool is_collective = false;

  auto fields() {
    return std::tie(op, args, kwargs, positions, on_host, written, returned, is_complex, keeps_results, is_custom,
                    is_fallback, is_collective);
  }
};

void bind_recording_call_outs(nb::module_& module);
void bind_running_call_outs(nb::module_& module);

}  // namespace fusee::python
