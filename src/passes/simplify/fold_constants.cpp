#include "passes/simplify/fold_constants.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "graph/rewrite.h"
#include "graph/text.h"
#include "ops/primitives.h"
#include "passes/analysis/elements.h"
#include "passes/analysis/liveness.h"

namespace fusee {
namespace {

/// Beyond this, a constant costs more to compute here and to load later than a kernel spends on computing it.
constexpr int64_t most_elements = 1024;

bool is_small(const Node& node) {
  const auto is_short = [](const Sym& size) { return size.is_constant() && size.constant() <= most_elements; };
  if (!std::ranges::all_of(node.sizes(), is_short)) return false;
  const int64_t count = product(node.sizes()).constant();
  return count > 0 && count <= most_elements;
}

bool is_static(const Attribute& attribute) {
  if (const auto* size = std::get_if<Sym>(&attribute)) return size->is_constant();
  const auto* shape = std::get_if<Shape>(&attribute);
  return shape == nullptr || std::ranges::all_of(*shape, &Sym::is_constant);
}

bool has_static_attributes(const Node& node) { return std::ranges::all_of(node.attributes, is_static); }

/// Whether the node is a small `constant` or `full`, or views of one.
bool is_known(const Node* node) {
  for (; node->is(Family::view); node = node->operands[0])
    if (!is_small(*node) || !has_static_attributes(*node)) return false;
  return (node->op == Prim::constant || node->number().has_value()) && is_small(*node);
}

/// The elements of a known node. Views cost a kernel nothing, so they are only computed here, for a reader that folds.
std::string bytes_of(const Node& node) {
  if (node.op == Prim::constant) return node.bytes();
  const int64_t count = product(node.sizes()).constant();
  std::string bytes;
  if (node.op == Prim::full) {
    const std::string element = *fill_bytes(node);
    for (int64_t i = 0; i < count; ++i) bytes += element;
    return bytes;
  }
  const std::string source = bytes_of(*node.operands[0]);
  const Shape strides = contiguous_strides(node.operands[0]->sizes());
  const int64_t width = byte_size(node.type.dtype);
  for (int64_t i = 0; i < count; ++i)
    bytes.append(source, offset_of(source_index(node, unflatten(i, node.sizes())), strides).constant() * width, width);
  return bytes;
}

/// Whether all elements are the same: each then equals the one after it.
bool is_uniform(std::string_view bytes, DType dtype) {
  return !bytes.empty() && bytes.starts_with(bytes.substr(byte_size(dtype)));
}

class Folder {
 public:
  explicit Folder(Graph& graph) : graph_(graph), live_(live_nodes(graph)) {}

  Node* fold(const Node& node) {
    if (!live_.contains(&node) || node.is(Family::storage)) return nullptr;
    if (node.op == Prim::constant)
      return is_uniform(node.bytes(), node.type.dtype) ? holding(node.type, node.bytes()) : nullptr;
    if (Node* full = refill(graph_, node)) return full;
    if (node.is(Family::source) || node.is(Family::view) || !has_static_attributes(node)) return nullptr;

    std::vector<Tensor> operands;
    const auto is_number = [](const Node* operand) { return operand->number().has_value(); };
    if (node.is(Family::elementwise) && std::ranges::all_of(node.operands, is_number)) {
      for (const Node* operand : node.operands)
        operands.push_back(host_tensor({operand->type.dtype, {1}}, *fill_bytes(*operand)));
    } else if (std::ranges::all_of(node.operands, is_known) && is_small(node)) {
      for (const Node* operand : node.operands) operands.push_back(host_tensor(operand->type, bytes_of(*operand)));
    } else {
      return nullptr;
    }
    const std::optional<std::string>& bytes = evaluate(node, std::move(operands));
    return bytes ? holding(node.type, *bytes) : nullptr;
  }

 private:
  Node* holding(const Type& type, const std::string& bytes) {
    if (is_uniform(bytes, type.dtype))
      return graph_.add(Prim::full, {}, {type.dtype, type.sizes, fill_value(type.dtype, bytes)});
    return graph_.add(Prim::constant, {}, {type.dtype, type.sizes, bytes});
  }

  /// Each evaluation compiles a kernel, and a model's layers repeat the same ones.
  const std::optional<std::string>& evaluate(const Node& node, std::vector<Tensor> operands) {
    std::string call(node.traits().name);
    for (const Attribute& attribute : node.attributes) call += ' ' + text_of(attribute);
    for (const Tensor& operand : operands) call += ' ' + operand.type.str() + operand.bytes();
    const auto [entry, is_new] = results_.try_emplace(std::move(call));
    if (!is_new || !can_run_primitives()) return entry->second;
    try {
      const KeyScope on_the_host({.excluded = {Key::python, Key::functionalize, Key::trace}});
      entry->second = call_primitive(node.op, std::move(operands), node.attributes).bytes();
    } catch (const Error&) {
      // A bad index or a division by zero belongs to the call, where it names the user's line.
      entry->second = std::nullopt;
    }
    return entry->second;
  }

  Graph& graph_;
  ReadCounts live_;
  std::map<std::string, std::optional<std::string>> results_;
};

}  // namespace

int fold_constants(Graph& graph) {
  Folder folder(graph);
  return rewrite(graph, [&](Node& node) { return folder.fold(node); });
}

}  // namespace fusee
