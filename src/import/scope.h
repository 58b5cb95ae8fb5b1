#pragma once

#include <unordered_map>

#include "import/signature.h"
#include "ops/numbers/bodies.h"

namespace fusee::pt2 {

/// The arguments in lists, and in lists of lists, in order.
std::vector<const Argument*> leaves_of(const std::vector<Argument>& arguments);

/// The values of one graph by their names, while it is recorded.
class Scope {
 public:
  /// `sizes` stand for the signature's.
  Scope(const Graph& graph, const Signature& signature, const Shape& sizes);

  const Graph& graph() const { return graph_; }
  const TensorMeta& meta(const Argument& tensor) const { return meta_of(graph_, tensor); }
  Sym evaluate(const Size& size) const { return evaluate_size(size, signature_, sizes_); }
  Shape evaluate(const std::vector<Size>& sizes) const;
  /// The same in the example that is being recorded, which needs no guard. Numbers from data get an ordinary value.
  int64_t example(const Size& size);
  Shape example(const std::vector<Size>& sizes);
  /// As PyTorch worked it out.
  Type declared_type(const Argument& tensor) const;
  DType declared_dtype(const Argument& tensor) const;
  /// The same, with examples for the sizes that depend on data.
  Type likely_type(const Argument& tensor);

  void bind(const Argument& name, Held value);
  /// Whether all that it names is bound.
  bool has(const Argument& argument) const;
  /// A tensor is first held against its declared type. Those that nothing reads may differ.
  Held held(const Argument& argument);
  /// The tensors and numbers among a node's inputs, from `first` until `end`.
  Helds operands_of(const Node& node, size_t first, size_t end = SIZE_MAX);
  Tensor tensor(const Argument& argument);
  Number number(const Argument& argument);
  /// As an operator takes it. `value_of` says what `fixes` does.
  Value value(const Argument& argument, bool fixes);

 private:
  void check(const Argument& name, const Tensor& tensor);

  const Graph& graph_;
  const Signature& signature_;
  const Shape& sizes_;
  std::unordered_map<std::string, Held> values_;
  std::unordered_map<std::string, int64_t> examples_;
};

}  // namespace fusee::pt2
