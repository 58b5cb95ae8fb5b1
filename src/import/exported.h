// What Fusee needs of an ExportedProgram. PyTorch's own schema is torch/_export/serde/schema.py.
#pragma once

#include <map>

#include "dispatch/value.h"
#include "format/description.h"

namespace fusee::pt2 {

/// Of graphs inside operators, and of arguments inside containers.
inline constexpr int most_nesting = 32;

struct Size {
  /// As SymPy's `srepr` prints it. Empty for a constant.
  std::string expression;
  /// Missing if it depends on data.
  std::optional<int64_t> example;
};

struct TensorMeta {
  /// Missing for a dtype or a layout that Fusee lacks.
  std::optional<DType> dtype;
  std::vector<Size> sizes;
  std::vector<Size> strides;
  Size offset;
  bool is_on_cuda = false;
};

struct Graph;

struct Argument {
  enum class Kind : uint8_t { constant, tensor, number, list, graph, unknown };

  Kind kind = Kind::constant;
  Value constant;
  /// Of the tensor or the number, or of an unknown kind.
  std::string name;
  std::vector<Argument> items;
  std::shared_ptr<const Graph> graph;
};

struct Node {
  /// As the dispatcher names operators, "aten::add.Tensor", or else as Python names functions, "_operator.add".
  std::string target;
  /// In the order of the schema, each with its keyword unless it is positional.
  std::vector<std::pair<std::string, Argument>> inputs;
  std::vector<Argument> outputs;
  /// The user's file and line, if they are known.
  std::string line;
};

struct Graph {
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  std::vector<Node> nodes;
  std::map<std::string, TensorMeta> tensors;
  std::map<std::string, Size> integers;
};

/// A parameter, a buffer or a constant. Tied ones are one.
struct StoredTensor {
  std::string name;
  /// The archive's entry, and how the tensor lies in it, in elements.
  std::string entry;
  DType dtype = DType::f32;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;
  /// Several if it is tied, and none unless it is one of the model's parameters.
  std::vector<std::string> parameter_names;
};

/// What one of the graph's inputs is.
struct Parameter {
  /// Its number among the stored tensors. Otherwise it is an argument of `forward`.
  std::optional<size_t> stored;
  /// The argument's name, with dots where it is nested.
  std::string name;
};

/// What one of the graph's outputs is for.
struct Result {
  /// The input that gets it as its new contents. Otherwise it is returned, unless it has no name either.
  std::optional<size_t> overwrites;
  std::string name;
};

struct Program {
  Graph graph;
  std::vector<Parameter> parameters;
  std::vector<Result> results;
  std::vector<StoredTensor> stored;
  /// By the symbol or expression that they limit. Their examples are not set.
  std::map<std::string, SizeRange> ranges;
  /// Conditions on the arguments' sizes, in Python.
  std::vector<std::string> guards;
  /// As `Interface` has it.
  std::string structure;
};

}  // namespace fusee::pt2
