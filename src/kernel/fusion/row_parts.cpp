#include "kernel/fusion/row_parts.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernel/fusion/row_space.h"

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

/// With its dimensions in this `order`, a tensor of these `sizes` has a run of `length` elements for each place.
RowLoops runs_of(const Node& node, const Shape& sizes, const Dims& order, Shape places, const Sym& length) {
  places.push_back(length);
  return {&node, {length}, [=](Index place, const Index& counters) {
            place.push_back(counters[0]);
            return pick(reshape_index(place, places, pick(sizes, order)), inverse_permutation(order));
          }};
}

Shape places_of(const RowPart& part, bool is_inner) { return is_inner ? Shape{part.rows[0], part.groups} : part.rows; }

RowPart part_of_anchor(const RowSpace& space) {
  const auto index_at = [=](const Index& place, const Index& counters) {
    Index index(space.sizes.size());
    space.across.place(place, space.sizes, index);
    space.within.place(counters, space.sizes, index);
    return index;
  };
  return {.rows = space.across.extents,
          .lies_along_rows = space.lies_along_rows,
          .is_contiguous_across = space.is_contiguous_across,
          .per_row = {.statistics = {{&space.anchor, space.within.extents, index_at}}}};
}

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
      part.rows = {product(outer(sizes))};
      part.per_row.outputs = {runs_of(root, sizes_of(root), order, part.rows, sizes.back())};
      return true;
    }
    rows_ = units_of(*std::ranges::min_element(statistics, {}, [](const Node* x) { return units_of(x).hint(); }));
    part.rows = {rows_};
    row_ = rows_ == 1 ? 0 : Sym::index(0, rows_);
    for (const auto& node : group_.graph.nodes)
      if (statistics.contains(node.get()) && units_of(node.get()) != rows_)
        part.groups = units_of(node.get()).hint() / std::max<int64_t>(rows_.hint(), 1);
    if (part.groups < 1) return false;
    within_ = part.groups == 1 ? 0 : Sym::index(1, part.groups);
    for (const auto& node : group_.graph.nodes) {
      if (!statistics.contains(node.get())) continue;
      if (units_of(node.get()) != rows_ && units_of(node.get()) != rows_ * part.groups) return false;
      const bool is_inner = is_grouped(node.get());
      if (is_inner != (units_of(node.get()) != rows_)) return false;
      const RowLoops row = runs_of(*node, node->operands[0]->sizes(), all_dims(node->rank()), places_of(part, is_inner),
                                   row_length(node.get()));
      if (!stays_in_place(part, node->operands[0], row.index_at(place(is_inner), {fresh(row.length())}))) return false;
      (is_inner ? part.per_group : part.per_row).statistics.push_back(row);
    }
    return std::ranges::all_of(roots, [&](const Node* root) { return add_output(part, *root); });
  }

  bool is_grouped(const Node* node) {
    return std::ranges::any_of(beneath_[node], [&](const Node* x) { return units_of(x) != rows_; });
  }

  Index place(bool is_inner) const { return is_inner ? Index{row_, within_} : Index{row_}; }
  Sym fresh(const Sym& extent) { return extent == 1 ? 0 : Sym::index(next_id_++, extent); }

  bool add_output(RowPart& part, const Node& root) {
    const bool is_inner = is_grouped(&root);
    RowLevel& level = is_inner ? part.per_group : part.per_row;
    const Sym units = rows_ * (is_inner ? part.groups : 1);
    const Sym elements = product(sizes_of(root));
    const Sym length = elements.hint() / std::max<int64_t>(units.hint(), 1);
    Dims order = all_dims(root.operands.back()->rank());
    if (units * length != elements || order.empty() || std::ssize(order) > highest_rank) return false;
    // What is written into a cache is checked for duplicates by its rows.
    if (root.op == Prim::update && (is_inner || length != sizes_of(root).back())) return false;
    do {
      const RowLoops output = runs_of(root, sizes_of(root), order, places_of(part, is_inner), length);
      if (!stays_in_place(part, root.operands.back(), output.index_at(place(is_inner), {fresh(length)}))) continue;
      level.outputs.push_back(output);
      return true;
    } while (std::next_permutation(order.begin(), order.end() - 1));
    return false;
  }

  bool stays_in_place(const RowPart& part, const Node* node, Index index) {
    if (beneath_[node].empty() || std::ranges::count(proved_[node], index) > 0) return true;
    if (node->is(Family::view)) return stays_in_place(part, node->operands[0], source_index(*node, index));
    if (node->is(Family::anchor)) {
      const Sym unit = recombine(offset_of(outer(index), contiguous_strides(outer(node->sizes()))));
      if (unit != (units_of(node) == rows_ ? row_ : row_ * part.groups + within_)) return false;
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
  Sym rows_;
  Sym row_;
  Sym within_;
  int next_id_ = 2;
};

}  // namespace

Sym RowLevel::length() const {
  Sym longest = 1;
  for (const RowLoops& statistic : statistics) longest = max(longest, statistic.length());
  for (const RowLoops& output : outputs) longest = max(longest, output.length());
  return longest;
}

bool is_row_statistic(const Node& node) {
  const bool is_known = node.op == Prim::rms_norm ||
                        (node.op == Prim::reduce && !node.kind().starts_with("arg") && node.kind() != "prod");
  if (!is_known || node.type.dtype != DType::f32 || node.dims() != Dims{node.rank() - 1}) return false;
  const Sym length = row_length(&node);
  return length.is_constant() && length.constant() > 1 && length.constant() <= longest_row;
}

bool works_row_by_row(const Group& group) { return Analysis(group).parts().has_value(); }

std::vector<RowPart> row_parts(const Group& group, const Target& target) {
  return group.is_fused ? Analysis(group).parts().value() : std::vector{part_of_anchor({group, target})};
}

}  // namespace fusee::kernel
