#pragma once

#include <map>
#include <unordered_map>

#include "dispatch/recording.h"
#include "ops/numbers/numbers.h"
#include "torch_objects.h"

namespace fusee::python {

/// The graph can be recorded only for the sizes and places of one call's arguments.
struct NeedsExample : std::exception {
  explicit NeedsExample(std::optional<size_t> position = std::nullopt) : addressed(position) {}

  /// The position of an argument whose whole storage it needs, if that is the reason.
  std::optional<size_t> addressed;
};

/// Hands PyTorch's symbolic numbers to src/ops/numbers, which makes integers `Sym`s, and floats tensors of rank 0.
/// A "number" is one of Python's or PyTorch's, and an "expression" is SymPy's.
class Symbols {
  struct ByValue {
    size_t operator()(nb::handle expression) const { return nb::hash(expression); }
    bool operator()(nb::handle a, nb::handle b) const { return a.equal(b); }
  };

 public:
  /// By expression, what has been bound or worked out.
  struct Known {
    std::unordered_map<nb::object, Number, ByValue, ByValue> numbers;
    std::unordered_map<nb::object, Sym, ByValue, ByValue> integers;
  };

  /// `folded_floats` gives the set of a ShapeEnv's expressions whose floats SymPy has reordered.
  Symbols(Recording& recording, nb::callable folded_floats)
      : recording_(recording), find_folded_(std::move(folded_floats)) {}

  Recording& recording() const { return recording_; }
  const Known& known() const { return known_; }
  void forget_all_but(const Known& known) { known_ = known; }

  /// Makes the argument at `position` a size of the program, if it is a symbol that is new.
  void bind_integer(size_t position, nb::handle number);
  void bind_float(size_t position, nb::handle number, const Tensor& tensor);
  /// For a number from data. Does nothing unless it is a symbol that has no value yet, or a bool made of one.
  void bind_number(nb::handle number, const Number& value);
  /// Whether a number or an expression has a symbol that has no value yet.
  bool is_unknown(nb::handle number) const { return !unknown_in(number).empty(); }

  /// The argument that gives each of the program's sizes.
  std::vector<size_t> size_positions() const;
  /// Among the program's sizes, if it is one of them.
  std::optional<size_t> number_of(nb::handle size) const;
  /// By their numbers, the sizes that PyTorch has found since to be constant, or to follow from others.
  std::map<int, Sym> replaced_sizes();
  /// The position and value of each float argument that this class fixed, or that PyTorch did in `guards`.
  std::vector<std::pair<size_t, double>> fixed_floats(nb::handle guards) const;

  /// From a number or an expression.
  Number number(nb::handle number);
  Sym integer(nb::handle number);
  Shape integers(nb::handle numbers);
  /// A SymFloat or a SymBool as a tensor. Nothing if it is constant, or has to be fixed.
  std::optional<Tensor> real(nb::handle number);
  /// The number's value in the example. Calls in which its symbols have other values will not fit the program.
  nb::object fix(nb::handle number);

  /// Calls that break a condition which holds in the example will not fit the program.
  void assume(nb::handle condition);
  /// `ranges` is a ShapeEnv's `var_to_range`.
  void assume_ranges(nb::handle ranges);

 private:
  struct SizeArgument {
    size_t position;
    /// The SymInt, whose expression PyTorch may replace later, and the symbol that it was at first.
    nb::object number;
    nb::object symbol;
    Sym size;
    int64_t example;
  };

  std::vector<nb::object> unknown_in(nb::handle number) const;
  std::optional<size_t> find_size(nb::handle symbol) const;
  void fix_symbols(nb::handle expression);
  Number translate_exactly(nb::handle expression);
  Number translate(nb::handle expression);

  Recording& recording_;
  nb::callable find_folded_;
  Known known_;
  std::vector<SizeArgument> sizes_;
  std::vector<std::pair<size_t, nb::object>> float_arguments_;
  nb::set float_symbols_;
  nb::set fixed_symbols_;
  nb::set folded_;
};

void bind_symbols(nb::module_& module);

}  // namespace fusee::python
