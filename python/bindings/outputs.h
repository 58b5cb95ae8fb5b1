#pragma once

#include <optional>
#include <tuple>

#include "torch_objects.h"

namespace fusee::python {

/// Where one of a graph's outputs comes from.
struct OutputSource {
  enum class Kind : uint8_t {
    argument,
    result,
    /// The program gives it as pairs of reals.
    complex_result,
    /// A result that stands for a float or a bool.
    item,
    /// One of the call's integers.
    size,
    constant,
  };

  struct View {
    /// The offset from the base, the sizes and the strides are the call's integers from here on.
    size_t start = 0;
    size_t rank = 0;
    nb::object dtype;
    bool requires_grad = false;
    bool is_conj = false;
    bool is_neg = false;

    auto fields() { return std::tie(start, rank, dtype, requires_grad, is_conj, is_neg); }
  };

  Kind kind = Kind::constant;
  size_t index = 0;
  /// If the output is only a view of that.
  std::optional<View> view;
  nb::object constant = nb::none();

  auto fields() { return std::tie(kind, index, view, constant); }
};

/// How a graph's outputs follow from its program's results, and the call's other effects on PyTorch's state.
struct OutputSources {
  std::vector<OutputSource> distinct;
  /// Each output's place among those, so that an object which is returned twice is made once.
  std::vector<size_t> order;
  size_t result_count = 0;
  /// The positions of the arguments that the graph writes, and the grad mode that it leaves, if it changes that.
  std::vector<size_t> written;
  std::optional<bool> grad_mode;

  auto fields() { return std::tie(distinct, order, result_count, written, grad_mode); }
};

}  // namespace fusee::python
