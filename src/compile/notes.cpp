#include "compile/notes.h"

#include <algorithm>
#include <cmath>

#include "graph/cells.h"

namespace fusee {
namespace {

/// Without those of 1, except that a matmul always has its rows, columns and depth.
std::vector<int64_t> example_sizes(const Node& node) {
  const bool is_matmul = node.op == Prim::matmul || node.op == Prim::packed_matmul;
  const Shape& all = node.op == Prim::reduce ? node.operands[0]->sizes() : node.sizes();
  std::vector<int64_t> sizes;
  for (size_t dim = 0; dim < all.size(); ++dim)
    if (all[dim].hint() != 1 || (is_matmul && dim + 2 >= all.size())) sizes.push_back(all[dim].hint());
  if (is_matmul) sizes.push_back(depth_of(node).hint());
  return sizes;
}

double elements_of(const Node& node) {
  double count = 1;
  for (const Sym& size : node.sizes()) count *= static_cast<double>(size.hint());
  return count;
}

double flops_of(const Node& anchor) {
  const auto size = [&](int operand, int from_end) {
    return static_cast<double>(anchor.operands[operand]->sizes().end()[-from_end].hint());
  };
  if (anchor.op == Prim::matmul || anchor.op == Prim::packed_matmul)
    return 2 * elements_of(anchor) * static_cast<double>(depth_of(anchor).hint());
  // What the direct algorithm would need.
  if (anchor.op == Prim::winograd) return 2 * elements_of(anchor) * 9 * size(0, 3);
  if (anchor.op == Prim::convolution)
    return 2 * elements_of(anchor) * elements_of(*anchor.operands[1]) / size(1, anchor.rank());
  // A convolution of few channels is such a sum of products.
  if (anchor.op == Prim::reduce && anchor.operands[0]->op == Prim::mul) return 2 * elements_of(*anchor.operands[0]);
  // The usual count, whatever the radices.
  if (anchor.op == Prim::fft) return 2.5 * elements_of(anchor) * std::log2(anchor.size().hint());
  if (anchor.op != Prim::attention) return 0;
  const double keys = size(1, 2);
  const double keys_per_query = anchor.is_causal() ? (std::min(keys, size(0, 2)) + 1) / 2 : keys;
  return 2 * keys_per_query * (elements_of(*anchor.operands[0]) + elements_of(anchor));
}

/// Walks from a root to the stored nodes that it reads.
class Walk {
 public:
  Walk(const Node& root, const std::unordered_set<const Node*>& stored) : stored_(stored), main_(&root) {
    const bool updates = root.op == Prim::update;
    const double written = root.op == Prim::call_out ? 0 : elements_of(updates ? *root.operands[1] : root);
    // A mere copy belongs to the line that made its value.
    if (root.op == Prim::copy && stored.contains(viewed(root.operands[0]))) note_origin(*viewed(root.operands[0]));
    visit_operands(root, written);
    note.operation = main_->is(Family::view) ? "copy" : main_->traits().name;
    note.sizes = example_sizes(updates && main_ == &root ? *root.operands[1] : *main_);
    if (main_->op == Prim::reduce) note.operation = main_->kind();
    if (main_->op == Prim::libm) note.operation = main_->function();
    note.dtype = root.type.dtype;
    note.computes_in_f64 = main_->type.dtype == DType::f64;
    note.other_bytes = written * static_cast<double>(byte_size(root.type.dtype));
    for (const auto& [source, count] : read_)
      (source->op == Prim::input ? note.input_bytes : note.other_bytes) +=
          std::min(count, elements_of(*source)) * static_cast<double>(byte_size(source->type.dtype));
  }

  Note note;

 private:
  static int weight_of(const Node& node) { return node.is(Family::anchor) ? 1000 : node.traits().cost; }

  /// `count` is how many of its elements are wanted: a slice or a gather reads only part of its operand.
  void visit(const Node& node, double count) {
    count = std::min(count, elements_of(node));
    if (stored_.contains(&node)) {
      read_[&node] += count;
    } else if (visited_.insert(&node).second) {
      visit_operands(node, count);
    }
  }

  void visit_operands(const Node& node, double count) {
    note.flops += flops_of(node);
    const bool reads_all = node.is(Family::anchor) || node.op == Prim::call_out;
    // An update reads neither its base nor its destination.
    for (const Node* operand : std::span(node.operands).subspan(node.op == Prim::update ? 2 : 0))
      visit(*operand, reads_all ? elements_of(*operand) : count);
    if (weight_of(node) > weight_of(*main_)) main_ = &node;
    note_origin(node);
  }

  void note_origin(const Node& node) {
    if (node.origin && std::ranges::count(note.origins, *node.origin) == 0) note.origins.push_back(*node.origin);
  }

  const std::unordered_set<const Node*>& stored_;
  const Node* main_;
  std::unordered_set<const Node*> visited_;
  std::unordered_map<const Node*, double> read_;
};

}  // namespace

Note note_for(const Node& root, const std::unordered_set<const Node*>& stored) {
  Note note = Walk(root, stored).note;
  if (root.op != Prim::call_out) return note;
  // A negative id is a user's own kernel, which runs without the host.
  return {.operation = root.name(), .origins = std::move(note.origins), .call_out = std::max(root.call_id(), -1)};
}

Note note_for(const std::vector<const Node*>& roots, const std::unordered_set<const Node*>& stored) {
  Note whole{.operation = "fused rows"};
  for (const Node* root : roots) {
    const Note part = note_for(*root, stored);
    if (part.other_bytes > whole.other_bytes) std::tie(whole.sizes, whole.dtype) = std::pair(part.sizes, part.dtype);
    // The outputs come from much the same inputs.
    whole.input_bytes = std::max(whole.input_bytes, part.input_bytes);
    whole.other_bytes += part.other_bytes;
    for (const std::string& origin : part.origins)
      if (std::ranges::count(whole.origins, origin) == 0) whole.origins.push_back(origin);
  }
  return whole;
}

}  // namespace fusee
