#include "kernel/fusion/row_parts.h"

#include <algorithm>
#include <map>
#include <set>

namespace fusee::kernel {
namespace {

/// Beyond this, a row would not stay in the cache between passes, and its sum would drift.
constexpr int64_t longest_row = 32768;
/// Every order of the outer dimensions is tried.
constexpr int highest_rank = 5;

const Shape& sizes_of(const Node& root) { return root.operands.back()->sizes(); }
Shape outer(const Shape& sizes) { return {sizes.begin(), sizes.end() - 1}; }
Sym units_of(const Node* statistic) { return product(outer(statistic->sizes())); }
Sym row_length(const Node* statistic) { return statistic->operands[0]->sizes().back(); }

class Analysis {
 public:
  explicit Analysis(const Group& group) : group_(group) {
    for (const auto& node : group.graph.nodes) {
      std::set<const Node*>& own = beneath_[node.get()];
      for (const Node* operand : node->operands) own.insert(beneath_[operand].begin(), beneath_[operand].end());
      if (node->is(Family::anchor)) own.insert(node.get());
    }
  }

  std::optional<std::vector<RowPart>> parts() {
    std::vector<RowPart> found;
    for (std::vector<const Node*> waiting(group_.graph.outputs.begin(), group_.graph.outputs.end());
         !waiting.empty();) {
      std::vector<const Node*> roots{waiting[0]};
      std::set<const Node*> statistics = beneath_[waiting[0]];
      waiting.erase(waiting.begin());
      const auto joins = [&](const Node* root) {
        if (std::ranges::none_of(beneath_[root], [&](const Node* x) { return statistics.contains(x); })) return false;
        statistics.insert(beneath_[root].begin(), beneath_[root].end());
        roots.push_back(root);
        return true;
      };
      while (std::erase_if(waiting, joins) > 0) {
      }
      if (!arrange(found.emplace_back(), statistics, roots)) return std::nullopt;
    }
    return found;
  }

 private:
  bool arrange(RowPart& part, const std::set<const Node*>& statistics, const std::vector<const Node*>& roots) {
    if (statistics.empty()) {
      const Node& root = *roots[0];
      const Dims order = root.op == Prim::copy ? dims_by_stride(root.strides()) : all_dims(root.operands[1]->rank());
      const Shape sizes = order.empty() ? Shape{1} : pick(sizes_of(root), order);
      part = {.rows = product(outer(sizes)), .per_row = {.outputs = {{&root, order, sizes.back()}}}};
      return true;
    }
    part.rows = units_of(*std::ranges::min_element(statistics, {}, [](const Node* x) { return units_of(x).hint(); }));
    row_ = part.rows == 1 ? 0 : Sym::index(0, part.rows);
    for (const auto& node : group_.graph.nodes)
      if (statistics.contains(node.get()) && units_of(node.get()) != part.rows)
        part.groups = units_of(node.get()).hint() / std::max<int64_t>(part.rows.hint(), 1);
    if (part.groups < 1) return false;
    within_ = part.groups == 1 ? 0 : Sym::index(1, part.groups);
    for (const auto& node : group_.graph.nodes) {
      if (!statistics.contains(node.get())) continue;
      if (units_of(node.get()) != part.rows && units_of(node.get()) != part.rows * part.groups) return false;
      const bool is_inner = is_grouped(part, node.get());
      (is_inner ? part.per_group : part.per_row).statistics.push_back(node.get());
      const Index index = part.index_of(*node, place(is_inner), fresh(row_length(node.get())));
      if (is_inner != (units_of(node.get()) != part.rows) || !stays_in_place(part, node->operands[0], index))
        return false;
    }
    return std::ranges::all_of(roots, [&](const Node* root) { return add_output(part, *root); });
  }

  bool is_grouped(const RowPart& part, const Node* node) {
    return std::ranges::any_of(beneath_[node], [&](const Node* x) { return units_of(x) != part.rows; });
  }

  Index place(bool is_inner) const { return is_inner ? Index{row_, within_} : Index{row_}; }
  Sym fresh(const Sym& extent) { return extent == 1 ? 0 : Sym::index(next_id_++, extent); }

  bool add_output(RowPart& part, const Node& root) {
    const bool is_inner = is_grouped(part, &root);
    RowLevel& level = is_inner ? part.per_group : part.per_row;
    const Sym units = part.rows * (is_inner ? part.groups : 1);
    const Sym elements = product(sizes_of(root));
    RowOutput output{&root, all_dims(root.operands.back()->rank()),
                     elements.hint() / std::max<int64_t>(units.hint(), 1)};
    if (units * output.length != elements || output.order.empty() || std::ssize(output.order) > highest_rank)
      return false;
    // What is written into a cache is checked for duplicates by its rows.
    if (root.op == Prim::update && (is_inner || output.length != sizes_of(root).back())) return false;
    do {
      if (!stays_in_place(part, root.operands.back(), part.index_of(output, place(is_inner), fresh(output.length))))
        continue;
      level.outputs.push_back(output);
      return true;
    } while (std::next_permutation(output.order.begin(), output.order.end() - 1));
    return false;
  }

  bool stays_in_place(const RowPart& part, const Node* node, Index index) {
    if (beneath_[node].empty() || std::ranges::count(proved_[node], index) > 0) return true;
    if (node->is(Family::view)) return stays_in_place(part, node->operands[0], source_index(*node, index));
    if (node->is(Family::anchor)) {
      const Sym unit = recombine(offset_of(outer(index), contiguous_strides(outer(node->sizes()))));
      if (unit != (units_of(node) == part.rows ? row_ : row_ * part.groups + within_)) return false;
      if (node->op == Prim::reduce) return true;
    }
    for (const Node* operand : node->operands) {
      Index there = index;
      if (node->op == Prim::concat || node->op == Prim::slice_scatter)
        there[node->dim()] = fresh(operand->sizes()[node->dim()]);
      if (node->op == Prim::gather && operand == node->operands[0] && !beneath_[operand].empty()) return false;
      if (!stays_in_place(part, operand, there)) return false;
    }
    proved_[node].push_back(std::move(index));
    return true;
  }

  const Group& group_;
  /// The statistics that each node depends on, itself included.
  std::map<const Node*, std::set<const Node*>> beneath_;
  std::map<const Node*, std::vector<Index>> proved_;
  Sym row_;
  Sym within_;
  int next_id_ = 2;
};

Index spread(const RowPart& part, Index place, const Sym& position, const Sym& length, const Shape& sizes) {
  const Shape from = place.size() == 1 ? Shape{part.rows, length} : Shape{part.rows, part.groups, length};
  place.push_back(position);
  return reshape_index(place, from, sizes);
}

}  // namespace

Index RowPart::index_of(const Node& statistic, Index place, const Sym& position) const {
  return spread(*this, std::move(place), position, row_length(&statistic), statistic.operands[0]->sizes());
}

Index RowPart::index_of(const RowOutput& output, Index place, const Sym& position) const {
  const Shape sizes = pick(sizes_of(*output.root), output.order);
  return pick(spread(*this, std::move(place), position, output.length, sizes), inverse_permutation(output.order));
}

Sym RowPart::length_of(const RowLevel& level) {
  Sym length = 1;
  for (const Node* statistic : level.statistics) length = max(length, row_length(statistic));
  for (const RowOutput& output : level.outputs) length = max(length, output.length);
  return length;
}

bool is_row_statistic(const Node& node) {
  const bool is_known = node.op == Prim::rms_norm ||
                        (node.op == Prim::reduce && !node.kind().starts_with("arg") && node.kind() != "prod");
  if (!is_known || node.type.dtype != DType::f32 || node.dims() != Dims{node.rank() - 1}) return false;
  const Sym length = row_length(&node);
  return length.is_constant() && length.constant() > 1 && length.constant() <= longest_row;
}

std::optional<std::vector<RowPart>> row_parts(const Group& group) { return Analysis(group).parts(); }

}  // namespace fusee::kernel
