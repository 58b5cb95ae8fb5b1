#pragma once

#include <functional>

#include "import/exported.h"

namespace fusee::pt2 {

/// What a program takes.
struct Signature {
  /// Recording adds the outputs, and says which inputs are written.
  Interface interface;
  /// The ids of the sizes, by PyTorch's names for them.
  std::map<std::string, int> symbols;
  /// Warnings about guards that leave a size only its example's value.
  std::vector<std::string> notes;
};

Signature signature_of(const Program& program);

/// In terms of `values`, one for each of the signature's sizes. `from_data` gives a symbol for a number from
/// data its value, by its name. Without that it throws Unsupported.
Sym evaluate_size(const Size& size, const Signature& signature, const Shape& values,
                  const std::function<Sym(const std::string&)>& from_data = {});

/// Throws BadFile if the graph has none for it.
const TensorMeta& meta_of(const Graph& graph, const Argument& tensor);

}  // namespace fusee::pt2
