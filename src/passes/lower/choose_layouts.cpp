// A matmul reads live weights in place, so its lanes run along the tokens, and its result has those innermost. Products
// with frozen weights, and most convolutions, have their features or channels innermost instead. That order flows
// forwards through everything that follows. Values that are broadcast into a computation, such as masks and rotary
// tables, then take the order of their readers.

#include "passes/lower/choose_layouts.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "graph/index_values.h"
#include "graph/rewrite.h"
#include "graph/windows.h"
#include "passes/lower/transposing_copies.h"
#include "passes/simplify/narrow_products.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// Rows shorter than this are not worth padding.
constexpr int64_t shortest_padded_row = 16;
constexpr int64_t shortest_turned_row = 8;
/// The depthwise kernel transposes rows of so many pixels itself.
constexpr int64_t shortest_transposed_row = 28;
/// Half of the widest vector.
constexpr int64_t most_turned_tokens = 8;
constexpr int64_t most_padded_channels = 8;

/// How much it costs to go against a value's order: a matmul's result counts most, and then the number of elements.
using Weight = std::pair<bool, int64_t>;

void move_outermost(Layout& layout, int dim) {
  const auto found = std::ranges::find(layout.order, dim);
  if (layout.order.end() - found <= layout.padded_dims) --layout.padded_dims;
  std::rotate(layout.order.begin(), found, found + 1);
}

Layout renumbered(Layout layout, const Dims& numbers) {
  for (int& dim : layout.order) dim = numbers[dim];
  return layout;
}

/// Each group of dimensions goes where its innermost source was.
Layout reshaped(const Layout& layout, const Shape& from, const Shape& to) {
  const Dims positions = inverse_permutation(layout.order);
  Dims rank(to.size(), -1);
  for (const ReshapeGroup& group : reshape_groups(from, to))
    for (int dim : group.to)
      for (int source : group.from) rank[dim] = std::max(rank[dim], positions[source]);
  Layout result{all_dims(static_cast<int>(to.size()))};
  std::ranges::stable_sort(result.order, {}, [&](int dim) { return rank[dim]; });
  result.padded_dims = static_cast<int>(
      std::ranges::count_if(rank, [&](int position) { return position >= std::ssize(from) - layout.padded_dims; }));
  return result;
}

/// These are always row-major.
bool holds_cells(const Node& node) { return node.op == Prim::to_cells || node.op == Prim::from_cells; }

class LayoutChooser {
 public:
  LayoutChooser(const Graph& graph, bool for_gpu) : for_gpu_(for_gpu) {
    for (const auto& node : std::views::reverse(graph.nodes)) {
      if (node->op == Prim::matmul && !for_gpu && !node->layout.order.empty()) convolutions_.insert(node.get());
      const bool passes_on = node->is(Family::elementwise) || node->op == Prim::reshape || node->op == Prim::permute;
      const bool takes_few_tokens = node->op == Prim::slice && node->dim() + 1 < node->rank() &&
                                    product(node->sizes()).hint() <= most_turned_tokens * node->sizes().back().hint();
      if (takes_few_tokens || ((passes_on || node->op == Prim::slice) && read_by_few_tokens_.contains(node.get())))
        read_by_few_tokens_.insert(node->operands.begin(), node->operands.end());
      if (node->op != Prim::copy && (!passes_on || read_later_.contains(node.get())))
        read_later_.insert(node->operands.begin(), node->operands.end());
      if (node->op == Prim::attention && node->operands.size() >= 4 && !for_gpu) masks_.insert(node->operands[3]);
      if (masks_.contains(node.get()) && (node->is(Family::elementwise) || node->op == Prim::reshape))
        masks_.insert(node->operands.begin(), node->operands.end());
    }
  }

  void flow_forwards(Node& node) {
    weights_[&node] = node.operands.empty() ? Weight{} : weights_[node.operands[0]];
    node.layout = layout_from_operands(node);
  }

  /// The same node on copies of the operands that lie the wrong way, or null if none does.
  Node* with_operands_turned(Graph& graph, const Node& node, const Target& target, TransposingCopies& copies) {
    std::vector<Node*> operands =
        node.is(Family::elementwise) ? in_own_order(node, copies) : as_anchor_reads(node, target, copies);
    if (operands == node.operands) return nullptr;
    Node* turned = graph.add(node.op, std::move(operands), node.attributes);
    turned->layout = node.layout;
    weights_[turned] = weights_[&node];
    if (convolutions_.contains(&node)) convolutions_.insert(turned);
    if (node.is(Family::anchor)) flow_forwards(*turned);
    return turned;
  }

  void flow_backwards(Node& node) {
    if (node.op == Prim::matmul && own_layouts_.contains(&node)) node.layout = own_layouts_.at(&node);
    const auto wish = wishes_.find(&node);
    const bool yields = wish != wishes_.end() && !holds_cells(node) &&
                        (node.is(Family::view) || node.is(Family::elementwise) || node.is(Family::assembly));
    if (yields) node.layout = {wish->second};
    if (node.op == Prim::attention && node.operands.size() >= 4 && !for_gpu_)
      wishes_.try_emplace(node.operands[3], with_last_two_swapped(node.rank()));
    for (const Node* operand : node.operands) {
      if (!yields && !(node.is(Family::elementwise) && viewed_through_expand(operand))) continue;
      if (node.op == Prim::reshape) {
        wishes_.try_emplace(operand, reshaped(node.layout, node.sizes(), operand->sizes()).order);
      } else if (node.op == Prim::permute) {
        wishes_.try_emplace(operand, renumbered(node.layout, node.dims()).order);
      } else if (operand->rank() == node.rank() && !(node.op == Prim::gather && operand == node.operands[0])) {
        wishes_.try_emplace(operand, node.layout.order);
      }
    }
  }

 private:
  /// A large operand that lies the other way is turned once, in blocks, instead of being gathered element by element.
  std::vector<Node*> in_own_order(const Node& node, TransposingCopies& copies) {
    std::vector<Node*> operands = node.operands;
    // An epilogue that ends in a copy runs in that copy's order, whatever its own.
    if (!read_later_.contains(&node) && weights_[&node].first) return operands;
    const int dim = node.innermost_dim();
    if (dim < 0 || node.sizes()[dim].hint() < shortest_turned_row) return operands;
    for (Node*& operand : operands) {
      const int own = operand->innermost_dim();
      if (own != dim && own >= 0 && operand->sizes()[own].hint() >= shortest_turned_row &&
          weights_[operand].second >= product(node.sizes()).hint())
        operand = copies.in_order(operand, node.layout.order);
    }
    return operands;
  }

  std::vector<Node*> as_anchor_reads(const Node& node, const Target& target, TransposingCopies& copies) const {
    std::vector<Node*> operands = node.operands;
    const int last = node.rank() - 1;
    if (attends_in_bulk(node) && operands[0]->type.dtype == DType::bf16 && operands[2]->type.dtype == DType::bf16 &&
        target.bf16_pairs != Target::Bf16Pairs::none) {
      // Products in bf16 take pairs along their depth, which is the keys' features, and the values' positions.
      for (const auto& [which, order] :
           {std::pair(1, all_dims(node.rank())), std::pair(2, with_last_two_swapped(node.rank()))})
        if (operands[which]->innermost_dim() != order.back()) operands[which] = copies.in_order(operands[which], order);
    } else if ((node.op == Prim::winograd || node.op == Prim::convolution) && !keeps_order(node)) {
      operands[0] = copies.contiguous_along(operands[0], 1);
    } else if (node.op == Prim::packed_matmul || node.op == Prim::to_cells || convolutions_.contains(&node)) {
      // With few channels, padding is copied too. Each row of a window is then one piece of memory.
      const bool has_few_channels =
          has_windows(operands[0]) && proves_at_most(parts_of_dim(*operands[0], last).back(), most_padded_channels);
      operands[0] = copies.contiguous_along(operands[0], last, has_few_channels);
      // Panels that are not frozen are made at each call.
      if (node.op == Prim::packed_matmul && operands[1]->op != Prim::input)
        operands[1] = copies.in_order(operands[1], all_dims(operands[1]->rank()));
    } else if (node.op == Prim::matmul && has_windows(operands[1]) && node.layout.order.back() == last) {
      operands[1] = copies.contiguous_along(operands[1], last);
    } else if ((node.op == Prim::argsort || node.op == Prim::top_k) && node.dims().size() == 1 &&
               operands[0]->sizes()[node.dims()[0]].hint() >= shortest_turned_row) {
      operands[0] = copies.contiguous_along(operands[0], node.dims()[0]);
    } else if (node.op == Prim::softmax && node.dims().size() == 1 && has_few_long_rows(node, target)) {
      operands[0] = copies.contiguous_along(operands[0], node.dims()[0]);
    }
    return operands;
  }

  /// With the lanes across them, such rows would all be one task.
  static bool has_few_long_rows(const Node& node, const Target& target) {
    constexpr int64_t shortest = 4096;
    const int64_t length = node.sizes()[node.dims()[0]].hint();
    return length >= shortest && product(node.sizes()).hint() < length * target.lanes();
  }

  /// Whether a convolution leaves its image's order as it is. On a GPU a depthwise one becomes a reduction. The CPU's
  /// kernel transposes long rows by itself.
  bool keeps_order(const Node& node) const {
    if (node.op != Prim::convolution) return false;
    if (for_gpu_) return node.operands[1]->sizes()[1] == 1 && node.groups() != 1;
    return node.operands[0]->innermost_dim() == node.rank() - 1 &&
           node.sizes().back().hint() >= shortest_transposed_row;
  }

  /// Whether a gather takes whole runs along its operand's innermost dimension, as resizing takes an image's channels.
  static bool keeps_innermost(const Node& gather) {
    const int dim = gather.operands[0]->innermost_dim();
    if (gather.operands[0]->rank() != gather.rank() || dim < 0) return false;
    const Index index = every_position(gather.sizes());
    return index_value(*gather.operands[dim + 1], index) == index[dim];
  }

  static Dims with_last_two_swapped(int rank) {
    Dims order = all_dims(rank);
    std::swap(order[rank - 2], order[rank - 1]);
    return order;
  }

  bool viewed_through_expand(const Node* node) { return node->op == Prim::expand && !weights_[node].first; }

  static bool reads_well_along(const Node* operand, int dim) {
    for (const Node* link = operand; link->is(Family::view); link = link->operands[0])
      if (link->op == Prim::window) return false;
    return operand->innermost_dim() == dim;
  }

  /// The broadcast operand should be contiguous along k. If both are, it is the weight, or the one with many more rows.
  static bool broadcasts_right_operand(const Node& matmul) {
    const Node* left = matmul.operands[0];
    const Node* right = matmul.operands[1];
    const int last = matmul.rank() - 1;
    if (!reads_well_along(right, last - 1)) return false;
    if (!reads_well_along(left, last)) return true;
    const int64_t rows = matmul.sizes()[last - 1].hint();
    const int64_t columns = matmul.sizes()[last].hint();
    if (std::min(rows, columns) < 8) return rows < columns;
    return viewed(right)->op == Prim::input || viewed(left)->op != Prim::input;
  }

  Layout matmul_layout(const Node& matmul) {
    weights_[&matmul] = {true, product(matmul.sizes()).hint()};
    if (for_gpu_) return {all_dims(matmul.rank())};
    if (convolutions_.contains(&matmul)) return matmul.layout;
    Layout layout{broadcasts_right_operand(matmul) ? with_last_two_swapped(matmul.rank()) : all_dims(matmul.rank())};
    const Sym& row = matmul.sizes()[layout.order.back()];
    // So few tokens would leave the lanes of its readers idle. They get rows, which its epilogue turns the sums into.
    if (layout.order.back() != matmul.rank() - 1 && row != 1 &&
        (row.hint() <= most_turned_tokens || read_by_few_tokens_.contains(&matmul)) &&
        matmul.sizes().back().hint() > most_turned_tokens) {
      own_layouts_[&matmul] = layout;
      return {all_dims(matmul.rank())};
    }
    layout.padded_dims = proves_at_most(row, shortest_padded_row) ? 0 : 1;
    return layout;
  }

  /// The kernel's lanes run across the rows, and stay so if they can. The real parts lie apart from the imaginary ones,
  /// unless `lower_fft` has asked for another order.
  Layout fft_layout(const Node& fft) {
    weights_[&fft] = {false, product(fft.sizes()).hint()};
    if (!fft.layout.order.empty()) return fft.layout;
    const Node& operand = *fft.operands[0];
    Layout layout{operand.innermost_dim() == fft.dim() ? all_dims(operand.rank()) : operand.memory_order()};
    if (fft.kind() != "c2r") layout.order.insert(layout.order.begin(), operand.rank());
    return layout;
  }

  Layout view_layout(const Node& view) {
    const Node& source = *view.operands[0];
    Layout layout = source.layout;
    if (view.op == Prim::reshape) return reshaped(layout, source.sizes(), view.sizes());
    if (view.op == Prim::permute) return renumbered(layout, inverse_permutation(view.dims()));
    if (view.op == Prim::window) layout.order.insert(layout.order.begin(), source.rank());
    if (view.op == Prim::expand)
      for (int dim = view.rank(); dim-- > 0;)
        if (view.sizes()[dim] != source.sizes()[dim]) move_outermost(layout, dim);
    if (view.op == Prim::expand && view.sizes() != source.sizes()) weights_[&view].first = false;
    return layout;
  }

  Layout layout_from_operands(const Node& node) {
    if (node.op == Prim::input || node.op == Prim::result || node.op == Prim::copy) {
      weights_[&node] = {false, product(node.sizes()).hint()};
      return {dims_by_stride(node.strides())};
    }
    const bool is_fetched = node.op == Prim::gather || node.op == Prim::collective;
    if (is_fetched) weights_[&node] = {false, product(node.sizes()).hint()};
    if (node.op == Prim::gather && keeps_innermost(node)) return {node.operands[0]->layout.order};
    if (node.is(Family::source) || is_fetched || node.op == Prim::call_out) return {all_dims(node.rank())};
    if (node.is(Family::view)) return view_layout(node);
    if (node.op == Prim::matmul) return matmul_layout(node);
    if (node.op == Prim::fft) return fft_layout(node);
    if (node.op == Prim::packed_matmul || holds_cells(node)) {
      weights_[&node] = {true, product(node.sizes()).hint()};
      if (holds_cells(node)) return {all_dims(node.rank())};
      // Rows a multiple of 1 KiB apart would share a few sets of the cache.
      return {all_dims(node.rank()), proves_multiple(node.sizes()[1], 256) && node.sizes()[0] != 1 ? 1 : 0};
    }
    if ((node.op == Prim::winograd || node.op == Prim::convolution) && !keeps_order(node)) {
      weights_[&node] = {true, product(node.sizes()).hint()};
      return {channels_last(node.rank())};
    }

    // Attention reads a mask along its queries. Of two biases that lie differently, the other one is turned.
    const auto claim = [&](const Node* operand) {
      return std::pair(weights_[operand], masks_.contains(&node) && operand->innermost_dim() == node.rank() - 2);
    };
    const Node* leader = node.operands[0];
    if (node.is(Family::elementwise) || node.is(Family::assembly))
      leader = *std::ranges::max_element(node.operands, {}, claim);
    weights_[&node] = weights_[leader];
    Layout layout = leader->layout;
    // A reduction that shortens the rows leaves nothing worth padding.
    if (node.op == Prim::reduce) {
      weights_[&node] = {false, product(node.sizes()).hint()};
      const Dims row(layout.order.end() - layout.padded_dims, layout.order.end());
      if (proves_at_most(product(pick(node.sizes(), row)), shortest_padded_row)) layout.padded_dims = 0;
    }
    return layout;
  }

  const bool for_gpu_;
  std::unordered_map<const Node*, Weight> weights_;
  std::unordered_map<const Node*, Dims> wishes_;
  /// The matmuls that `lower_convolution` made, with their layouts.
  std::unordered_set<const Node*> convolutions_;
  /// Values that are read a few rows at a time, as a recurrent layer reads the projections of its steps.
  std::unordered_set<const Node*> read_by_few_tokens_;
  /// Of matmuls whose readers take another.
  std::unordered_map<const Node*, Layout> own_layouts_;
  /// The masks of attentions on a CPU, and the values that are added up to them.
  std::unordered_set<const Node*> masks_;
  /// Nodes that lead to something other than a copy.
  std::unordered_set<const Node*> read_later_;
};

int count_reordered(const Graph& graph) {
  return static_cast<int>(std::ranges::count_if(graph.nodes, [](const auto& node) {
    return node->is(Family::anchor) && !std::ranges::is_sorted(node->layout.order);
  }));
}

}  // namespace

int choose_layouts(Graph& graph, const Target& target) {
  LayoutChooser chooser(graph, target.is_gpu());
  const auto give_layout = [&](Node& node) { chooser.flow_forwards(node); };
  TransposingCopies copies(graph, give_layout);
  const int turned = rewrite(graph, [&](Node& node) {
    chooser.flow_forwards(node);
    return target.is_gpu() ? nullptr : chooser.with_operands_turned(graph, node, target, copies);
  });
  if (turned > 0) remove_dead_code(graph);
  for (const auto& node : std::views::reverse(graph.nodes)) chooser.flow_backwards(*node);
  return count_reordered(graph);
}

void predict_gpu_layouts(Graph& graph) {
  LayoutChooser chooser(graph, true);
  for (const auto& node : graph.nodes) chooser.flow_forwards(*node);
}

}  // namespace fusee
