#pragma once

#include <deque>

#include "dispatch/alias.h"
#include "symbols.h"

namespace fusee::python {

/// The tensor that a storage was made for.
struct Root {
  Tensor value;
  TorchTensor fake;
  /// Its position among the call's arguments, if it is one.
  std::optional<size_t> position;
  /// False for an argument: what else its storage holds is unknown.
  bool is_whole_storage = true;
};

/// Pairs each fake tensor of a recording with its value in the graph.
class Values {
 public:
  explicit Values(Symbols& symbols) : symbols_(symbols) {}
  Values(const Values&) = delete;

  Symbols& symbols() const { return symbols_; }
  Recording& recording() const { return symbols_.recording(); }

  void add_input(const TorchTensor& fake, size_t position, bool is_whole_storage);
  void bind(const TorchTensor& fake, const Tensor& value);
  /// Also gives values to the symbols that a fake kernel has made up for sizes or an offset that depend on data.
  void bind_result(const TorchTensor& fake, const Tensor& value);

  /// Throws Unsupported if it has none.
  const Tensor& operator[](const TorchTensor& fake);
  /// Its value if it has one, which does not count as reading it.
  std::optional<Tensor> peek(nb::handle fake) const;
  bool was_read(nb::handle fake) const;

  Root& root(const TorchTensor& fake);
  /// In the order of the program's inputs.
  const std::vector<const Root*>& inputs() const { return inputs_; }
  /// A tensor in each.
  Tensors storages() const;
  const nb::set& devices() const { return devices_; }
  /// The position of the argument that `fake` is, if it is one and no write to it is pending.
  std::optional<size_t> unchanged_argument(const TorchTensor& fake) const;

  Shape sizes(const TorchTensor& fake) const { return symbols_.integers(fake.sizes()); }
  Shape strides(const TorchTensor& fake) const { return symbols_.integers(fake.strides()); }
  StridedType type(const TorchTensor& fake) const { return {{checked_dtype(fake), sizes(fake)}, strides(fake)}; }
  /// How many elements after its root's first one a tensor starts.
  Sym offset(const TorchTensor& fake, const Root& root) const;

 private:
  struct Pair {
    /// Keeps its address from being reused.
    TorchTensor fake;
    Tensor value;
    bool was_read = false;
  };

  Symbols& symbols_;
  std::unordered_map<PyObject*, Pair> pairs_;
  std::deque<Root> roots_;
  std::unordered_map<const Storage*, Root*> roots_by_storage_;
  std::vector<const Root*> inputs_;
  nb::set devices_;
};

void bind_values(nb::module_& module);

}  // namespace fusee::python
