#include "kernel/fusion/fusion.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "core/counters.h"
#include "graph/cells.h"
#include "graph/groups.h"
#include "graph/index_values.h"
#include "graph/pairs.h"
#include "graph/spans.h"
#include "graph/weight_format.h"
#include "graph/windows.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

/// These bound a kernel's code, and so the time to compile it.
constexpr int longest_epilogue = 64;
constexpr int largest_group = 256;
constexpr int dearest_index_math = 32;
constexpr size_t widest_inlined_concat = 32;
/// Fewer take longer to compile, and more take longer to search.
constexpr size_t parts_per_kernel = 8;
/// Each element passes through the branches or masks of a kernel's concats and slice_scatters.
constexpr size_t most_choices = 32;
/// A deeper matmul takes so long that storing its result hardly counts, and patches that overlap would repeat too much.
constexpr int64_t deepest_expansion = 192;
/// Each thread can quantise so many values by itself sooner than a kernel of their own would start and end.
constexpr int64_t most_values_to_repeat = 8192;
/// A smaller result of a matmul stays in the cache, and tasks of whole cells would be too few.
constexpr int64_t fewest_values_for_epilogue = 1 << 16;
/// Beside more, storing the floats once hardly counts, and lets bf16 be multiplied in pairs.
constexpr int64_t most_columns_to_dequantize = 64;

bool only_renames(const Node& node) { return node.op == Prim::reshape || node.op == Prim::permute; }

bool widens(const Node& node) {
  return node.op == Prim::cast && byte_size(node.type.dtype) > byte_size(node.operands[0]->type.dtype);
}

/// Only the templates that work in blocks can turn their results on the way out.
bool can_store_as(const Node& anchor, const Node& node, bool for_gpu) {
  if (node.op != Prim::copy) return false;
  const int dim = node.operands[0]->innermost_dim();
  if (node.innermost_dim() == dim || anchor.op == Prim::reduce || anchor.op == Prim::attention ||
      anchor.op == Prim::fft)
    return true;
  if (anchor.op != Prim::matmul && anchor.op != Prim::packed_matmul) return false;
  if (for_gpu || broadcast_operand(anchor) == 1) return true;
  // A block's rows must be neighbours in the copy, which the pixels of several images are not.
  const Dims order = node.memory_order();
  const Dims within(std::ranges::find(order, dim) + 1, order.end());
  return dim < 0 || product(pick(node.sizes(), within)) == anchor.sizes()[anchor.rank() - 2];
}

/// How the kernels that take a node in would come to evaluate it.
struct Demand {
  const Node* kernel = nullptr;
  /// The last node on the way that changed the index. Through the same one, all readers want the same element.
  const Node* route = nullptr;
  bool repeats = false;
  /// It is the same for a whole row of an epilogue, as batch norm's factors are, and so is computed once per row.
  bool per_row = false;
};

class Planner {
 public:
  Planner(const Graph& graph, const Target& target, std::unordered_set<const Node*> required)
      : graph_(graph),
        target_(target),
        for_gpu_(target.is_gpu()),
        users_(users_of(graph)),
        stored_(std::move(required)) {
    for (const auto& node : graph.nodes) {
      if (node->op == Prim::wait) waits_.insert(positions_.size());
      has_updates_ |= node->op == Prim::update;
      positions_.emplace(node.get(), positions_.size());
    }
  }

  std::unordered_set<const Node*> plan() {
    for (const auto& node : graph_.nodes) store_what_it_requires(*node);
    // Later anchors choose first: what joins two of them can only follow the second.
    for (const auto& node : std::views::reverse(graph_.nodes))
      if (node->is(Family::anchor)) place_anchor(*node);
    for (const auto& node : graph_.nodes)
      if (node->op == Prim::to_cells) (is_quantized_by_reader(*node) ? anchored_ : stored_).insert(node.get());
    for (const auto& node : graph_.nodes) note_index_math(*node);
    for (const auto& node : std::views::reverse(graph_.nodes)) store_or_inline(*node);
    return std::move(stored_);
  }

 private:
  void place_anchor(const Node& anchor) {
    const Node* end = claim_epilogue(anchor);
    if (!expands_for_depthwise(anchor, *end)) {
      stored_.insert(claim_cells(anchor, *end));
    } else if (anchor.operands[0]->op == Prim::to_cells) {
      // Each block of channels reads them again.
      stored_.insert(anchor.operands[0]);
    }
  }

  void store_what_it_requires(const Node& node) {
    if (node.is(Family::storage) || node.op == Prim::input || node.op == Prim::constant) stored_.insert(&node);
    if (may_fault(node) && !is_checked_while_scattering(node)) stored_.insert(&node);
    // A copy that alone reads it is its storage.
    if (is_wide_concat(node) && (users_.at(&node).size() != 1 || users_.at(&node)[0]->op != Prim::copy))
      stored_.insert(&node);
    // A GPU brings its operands into shared memory, through any view.
    if (node.op == Prim::matmul && !for_gpu_ && !claim_dequantization(node))
      if (const Node* rows = node.operands[broadcast_operand(node)]; !has_windows(rows) && !scales_rows(*viewed(rows)))
        store_as_matrix(rows);
    if (node.op == Prim::attention && !claim_pages(node) && !for_gpu_)
      for (int keys_or_values : {1, 2}) store_as_matrix(node.operands[keys_or_values]);
    if (node.op == Prim::from_cells) stored_.insert(node.operands[0]);
    if (node.op == Prim::update) store_readers(*node.operands[0], node);
  }

  /// A scatter visits all of its indices, and after a bad one nobody sees the copy that it wrote to.
  bool is_checked_while_scattering(const Node& node) const {
    const auto only_user = [&](const Node* value) {
      return value != nullptr && users_.at(value).size() == 1 ? users_.at(value)[0] : nullptr;
    };
    const Node* gather = only_user(&node);
    const Node* update = only_user(gather);
    return !for_gpu_ && node.op == Prim::check_index && update != nullptr && update->op == Prim::update &&
           update->operands[0]->op == Prim::copy && update->operands[1] == gather && gather->op == Prim::gather;
  }

  /// Has a matmul with few columns work out its rows as it packs them, if they follow from an input in bytes by cheap
  /// steps. Only those bytes then come from memory.
  bool claim_dequantization(const Node& matmul) {
    const int which = broadcast_operand(matmul);
    const Node* link = matmul.operands[which];
    const int depth = link->rank() - 1 - which;
    if (link->innermost_dim() != depth || matmul.sizes()[depth].hint() > most_columns_to_dequantize) return false;
    std::vector<const Node*> steps;
    for (; link->is(Family::view) || (link->is(Family::elementwise) && link->traits().cost <= 1);
         link = link->operands[0])
      steps.push_back(link);
    if (link->op != Prim::input || (link->type.dtype != DType::i8 && link->type.dtype != DType::u8)) return false;
    read_in_place_.insert(steps.begin(), steps.end());
    counter("rewrites.dequantize_in_matmul") += 1;
    return true;
  }

  /// Has an attention read gathered keys and values from their tables. A CPU does so for one query. For several, it
  /// reads each key many times, and a copy hardly counts.
  bool claim_pages(const Node& attention) {
    const auto paged = std::span(attention.operands).subspan(1, 2);
    if (!std::ranges::all_of(paged, has_gathered_rows) || !(for_gpu_ || attends_by_steps(attention, target_)))
      return false;
    for (const Node* link : paged) {
      // A view that is stored for another reader need not have its rows together.
      for (; link->op != Prim::gather; link = link->operands[0])
        if (stored_.contains(link)) return false;
      read_in_place_.insert(link);
    }
    counter("rewrites.read_pages_in_place") += 1;
    return true;
  }

  void store_as_matrix(const Node* operand) {
    stored_.insert(viewed(operand));
    if (!matrix_strides(operand)) stored_.insert(operand);
  }

  static bool is_destination(const Node* node, const Node& update) {
    for (const Node* link = update.operands[1]; link != update.operands[0]; link = link->operands[0])
      if (link == node) return true;
    return false;
  }

  /// Whether an update's value reads only the very element that it replaces, as in `x += 1`.
  bool works_in_place(const Node& reader, const Node& update) const {
    const Node* base = update.operands[0];
    const Node* destination = update.operands[1];
    for (const Node* link = destination; link != base; link = link->operands[0])
      if (!only_renames(*link) && link->op != Prim::slice) return false;
    return &reader == update.operands[2] && reader.is(Family::elementwise) && users_.at(&reader).size() == 1 &&
           std::ranges::all_of(reader.operands,
                               [&](const Node* operand) { return operand == destination || viewed(operand) != base; });
  }

  /// What reads the old contents must be computed where it stands, and not inside a kernel that runs later.
  void store_readers(const Node& old, const Node& update) {
    if (&old == update.operands[2] && old.is(Family::view)) stored_.insert(&old);
    for (const Node* user : users_.at(&old)) {
      if (user == &update) continue;
      if (user->is(Family::view)) {
        store_readers(*user, update);
      } else if (!works_in_place(*user, update) && !(is_destination(user, update) && users_.at(user).size() == 1)) {
        stored_.insert(user);
      }
    }
  }

  /// Follows an anchor's users to the last node that every path from it passes through, element for element.
  const Node* claim_epilogue(const Node& anchor) {
    std::map<size_t, const Node*> frontier{{positions_.at(&anchor), &anchor}};
    std::vector<const Node*> taken;
    size_t kept = 1;
    // A kernel runs where its last node stands, and an anchor before a wait is there to fill the time.
    const auto wait = waits_.upper_bound(positions_.at(&anchor));
    const size_t end = wait == waits_.end() ? positions_.size() : *wait;
    while (!frontier.empty() && frontier.begin()->first < end && std::ssize(taken) < longest_epilogue) {
      const Node* node = frontier.extract(frontier.begin()).mapped();
      const bool alone = frontier.empty();
      const bool fits = node->is(Family::elementwise)
                            ? !may_fault(*node)
                            : alone && (only_renames(*node) || can_store_as(anchor, *node, for_gpu_));
      if (node != &anchor && (!fits || anchored_.contains(node))) break;
      taken.push_back(node);
      // The readers can widen a value, which is then stored in fewer bytes.
      if (alone && !only_renames(*node) && (!widens(*node) || stored_.contains(node))) kept = taken.size();
      if (stored_.contains(node)) break;
      for (const Node* user : users_.at(node)) frontier.emplace(positions_.at(user), user);
    }
    taken.resize(kept);
    anchored_.insert(taken.begin(), taken.end());
    for (size_t i = 1; i < taken.size(); ++i) earlier_in_epilogue_[taken[i]] = taken[i - 1];
    if (anchor.op == Prim::matmul) after_matmul_.insert(taken.back());
    return taken.back();
  }

  /// Null unless a value has one user, and need not be stored.
  const Node* only_user(const Node& node) const {
    return users_.at(&node).size() == 1 && !stored_.contains(&node) ? users_.at(&node)[0] : nullptr;
  }

  /// The element of an anchor from which that of `end`, in its epilogue, follows.
  Index index_in(const Node& anchor, const Node& end, Index index) const {
    for (const Node* node = &end; node != &anchor; node = earlier_in_epilogue_.at(node))
      if (node->is(Family::view)) index = source_index(*node, index);
    return index;
  }

  /// If only `to_cells` reads an epilogue's `end`, and its rows are the anchor's, the epilogue goes on to there.
  /// Returns where it ends.
  const Node* claim_cells(const Node& anchor, const Node& end) {
    const Node* cells = only_user(end);
    while (cells != nullptr && only_renames(*cells)) cells = only_user(*cells);
    if (cells == nullptr || cells->op != Prim::to_cells || has_updates_between(end, *cells)) return &end;
    const Shape& sizes = cells->operands[0]->sizes();
    const int last = anchor.rank() - 1;
    const bool is_norm = (anchor.op == Prim::layer_norm || anchor.op == Prim::rms_norm) &&
                         anchor.dims() == Dims{last} && anchor.innermost_dim() == last;
    const bool is_product = anchor.op == Prim::packed_matmul && product(sizes).hint() >= fewest_values_for_epilogue;
    if (!(is_norm || is_product) || anchor.sizes().back() != sizes[1]) return &end;
    const Index place = every_position(sizes);
    Index index = place;
    for (const Node* view = cells->operands[0]; view != &end; view = view->operands[0])
      index = source_index(*view, index);
    index = index_in(anchor, end, index);
    if (recombine(offset_of(index, contiguous_strides(anchor.sizes()))) != place[0] * sizes[1] + place[1]) return &end;
    counter("rewrites.quantize_in_epilogue") += 1;
    return cells;
  }

  /// A kernel runs where its last node stands, and must not read there what has been overwritten on the way.
  bool has_updates_between(const Node& first, const Node& last) const {
    return has_updates_ && std::any_of(graph_.nodes.begin() + std::ptrdiff_t(positions_.at(&first)),
                                       graph_.nodes.begin() + std::ptrdiff_t(positions_.at(&last)),
                                       [](const auto& node) { return node->op == Prim::update; });
  }

  /// Whether the one matmul that reads these cells makes them as it packs its rows. That pays if they are few, or if
  /// its weights are so few that each task takes all of them, and rows of its own.
  bool is_quantized_by_reader(const Node& cells) const {
    const Node* reader = only_user(cells);
    if (reader == nullptr || reader->op != Prim::packed_matmul || has_updates_between(cells, *reader)) return false;
    const Node* values = cells.operands[0];
    const int64_t columns = reader->sizes()[1].hint();
    const bool has_own_rows =
        columns <= 4 * values->sizes()[0].hint() && columns * depth_of(*reader).hint() <= target_.level2_bytes / 4;
    const Node& source = *viewed(values);
    const bool is_at_hand = stored_.contains(&source) || users_.at(&source).size() > 1 || scales_rows(source);
    return values->sizes()[0] == 1 ||
           (is_at_hand && (has_own_rows || product(values->sizes()).hint() <= most_values_to_repeat));
  }

  /// Whether a matmul, with its epilogue up to `end`, gives an image far too large for level 1 that only a depthwise
  /// convolution reads. That kernel then computes each patch of the image as it needs it.
  bool expands_for_depthwise(const Node& matmul, const Node& end) const {
    const bool has_plain_panels =
        matmul.op == Prim::packed_matmul
            ? matmul.format() == "f32" || (matmul.cell_size() > 0 && !weight_format(matmul.format()).has_cell_scales())
            : matmul.op == Prim::matmul && matmul.rank() == 2 && matmul.type.dtype == DType::f32 &&
                  broadcast_operand(matmul) == 0;
    if (for_gpu_ || !has_plain_panels || has_runs(matmul) || end.rank() != 4 || end.type.dtype != DType::f32 ||
        product(end.sizes()).hint() * byte_size(DType::f32) < target_.level2_bytes / 8 ||
        !proves_at_most(depth_of(matmul), deepest_expansion))
      return false;
    const Node* link = &end;
    while (only_user(*link) != nullptr && pads_image(*only_user(*link))) link = only_user(*link);
    const Node* reader = only_user(*link);
    if (reader == nullptr || reader->op != Prim::convolution || reader->operands[0] != link || has_updates_)
      return false;

    // The matmul's rows must be the image's pixels in order, and its columns the channels.
    const Index pixel = every_position(end.sizes());
    const bool fits = index_in(matmul, end, pixel) == pixel_in_matrix(pixel, end.sizes());
    counter("rewrites.fuse_expansions") += fits ? 1 : 0;
    return fits;
  }

  /// Values that follow from positions alone are quicker to compute again than to load.
  void note_index_math(const Node& node) {
    if (stored_.contains(&node) || anchored_.contains(&node)) return;
    int cost = node.traits().cost;
    for (const Node* operand : node.operands) {
      const auto found = index_math_cost_.find(operand);
      if (found == index_math_cost_.end()) return;
      cost += found->second;
    }
    if (cost <= dearest_index_math) index_math_cost_[&node] = cost;
  }

  bool is_free_to_repeat(const Node& node) const {
    if (index_math_cost_.contains(&node) || read_in_place_.contains(&node)) return true;
    return widens(node) || node.op == Prim::dequantize || node.op == Prim::from_cells || is_padding(node) ||
           scales_rows(node) || joins_masks(node);
  }

  /// Whether a node joins a bias and a mask that are both broadcast, for attentions alone. Stored, it would have an
  /// entry for every sequence, head, query and key.
  bool joins_masks(const Node& node) const {
    const auto is_broadcast = [](const Node* operand) {
      return operand->op == Prim::expand || operand->op == Prim::full;
    };
    return !for_gpu_ && (node.op == Prim::add || node.op == Prim::where) &&
           std::ranges::all_of(node.operands, is_broadcast) &&
           std::ranges::all_of(users_.at(&node), [&](const Node* user) {
             return user->op == Prim::attention && user->operands.size() > 3 && user->operands[3] == &node;
           });
  }

  /// Whether a node is a product by factors that repeat, as in squeeze-excite, and only a convolution of 1 x 1 or a
  /// packed matmul reads it. That applies them as it packs its rows, which saves a pass over memory.
  bool scales_rows(const Node& node) const {
    const auto repeats = [](const Node* operand) {
      return operand->op == Prim::expand && operand->sizes() != operand->operands[0]->sizes();
    };
    if (for_gpu_ || node.op != Prim::mul || std::ranges::none_of(node.operands, repeats)) return false;
    const Node* link = &node;
    while (users_.at(link).size() == 1 && only_renames(*users_.at(link)[0])) link = users_.at(link)[0];
    if (users_.at(link).size() != 1) return false;
    const Node& reader = *users_.at(link)[0];
    const bool packs = reader.op == Prim::packed_matmul || reader.op == Prim::to_cells ||
                       (reader.op == Prim::matmul && broadcast_operand(reader) == 0 && reader.operands[1] != link);
    return packs && reader.operands[0] == link && link->innermost_dim() == link->rank() - 1;
  }

  static bool rereads(const Node& node, size_t operand) {
    // Of a packed batch's mask, only the spans are read.
    if (node.op == Prim::attention) return operand != 0 && !(has_spans(node) && operand == 3);
    // Each thread lays out the activations by itself. For one row, that is quicker than a kernel of their own.
    if (node.op == Prim::packed_matmul) return node.sizes()[0] != 1;
    if (node.op == Prim::expand) return node.sizes() != node.operands[0]->sizes();
    return node.op == Prim::matmul || node.op == Prim::winograd || node.op == Prim::convolution ||
           node.op == Prim::window || (node.op == Prim::gather && operand == 0);
  }

  /// Whether an `expand` repeats one value along each row of a matmul's epilogue.
  bool repeats_along_rows(const Node& node, const Demand& demand) const {
    if (node.op != Prim::expand || demand.route != nullptr || !after_matmul_.contains(demand.kernel)) return false;
    // A GPU works these out while it waits for the kernel before, which is quicker than a launch of their own.
    if (for_gpu_) return node.sizes() == demand.kernel->sizes();
    const int dim = demand.kernel->innermost_dim();
    return dim >= 0 && node.sizes() == demand.kernel->sizes() && node.operands[0]->sizes()[dim] == 1;
  }

  bool must_store(const Node& node, const Demand& demand) {
    if (anchored_.contains(&node) || node.is(Family::source) || node.is(Family::view) || is_update_destination(node))
      return false;
    if (is_wide_concat(node)) return false;
    if (++group_sizes_[demand.kernel] > largest_group) return true;
    if (node.op == Prim::concat || node.op == Prim::slice_scatter)
      if ((choices_[demand.kernel] += node.operands.size() - 1) > most_choices) return true;
    if (demand.per_row && (node.is(Family::assembly) || node.traits().cost > traits_of(Prim::div).cost)) return true;
    return demand.repeats && !is_free_to_repeat(node);
  }

  void store_or_inline(const Node& node) {
    Demand demand = demands_[&node];
    if (demand.kernel == nullptr && !stored_.contains(&node)) return;
    if (stored_.contains(&node) || must_store(node, demand)) {
      stored_.insert(&node);
      demand = {.kernel = &node};
    }
    const bool starts_row = repeats_along_rows(node, demand);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Demand passed = demand;
      // The first part of a run stands for the run's kernel. A part that comes again would be computed again.
      if (is_wide_concat(node))
        passed = {.kernel = node.operands[i - i % parts_per_kernel], .repeats = demands_.contains(node.operands[i])};
      // Each part of a concat is read at an index of its own, but both parts of a complex number at the same.
      const bool lifts_part = node.op == Prim::reshape && demand.route != nullptr && is_pair(*demand.route);
      if (!node.is(Family::elementwise) && node.op != Prim::copy && !lifts_part) passed.route = &node;
      if (node.op == Prim::concat && !is_pair(node)) passed.route = node.operands[i];
      passed.repeats |= rereads(node, i) && !starts_row;
      passed.per_row |= starts_row;
      const auto [entry, is_first] = demands_.try_emplace(node.operands[i], passed);
      Demand& merged = entry->second;
      const bool same_element = merged.route == passed.route || (merged.per_row && passed.per_row);
      merged.repeats |= passed.repeats || (!is_first && (merged.kernel != passed.kernel || !same_element));
    }
  }

  bool is_update_destination(const Node& node) const {
    const Node* kernel = demands_.at(&node).kernel;
    return kernel != nullptr && kernel->op == Prim::update && is_destination(&node, *kernel);
  }

  const Graph& graph_;
  const Target& target_;
  const bool for_gpu_;
  bool has_updates_ = false;
  const Users users_;
  std::unordered_map<const Node*, size_t> positions_;
  std::set<size_t> waits_;
  std::unordered_set<const Node*> stored_;
  /// What a matmul or an attention works out from an input as it reads that, however often.
  std::unordered_set<const Node*> read_in_place_;
  /// Anchors and their epilogues.
  std::unordered_set<const Node*> anchored_;
  /// For each node of an epilogue, the one before it.
  std::unordered_map<const Node*, const Node*> earlier_in_epilogue_;
  /// The nodes in which matmuls' epilogues end.
  std::unordered_set<const Node*> after_matmul_;
  std::unordered_map<const Node*, int> index_math_cost_;
  std::unordered_map<const Node*, Demand> demands_;
  std::unordered_map<const Node*, int> group_sizes_;
  std::unordered_map<const Node*, size_t> choices_;
};

}  // namespace

bool is_wide_concat(const Node& node) {
  if (node.op != Prim::concat || node.operands.size() <= parts_per_kernel) return false;
  return std::max(node.operands.size(), node.sizes()[node.dim()].terms().size()) > widest_inlined_concat;
}

std::vector<std::span<Node* const>> parts_by_kernel(const Node& concat) {
  const std::span<Node* const> parts = concat.operands;
  std::vector<std::span<Node* const>> runs;
  for (size_t first = 0; first < parts.size(); first += parts_per_kernel)
    runs.push_back(parts.subspan(first, std::min(parts_per_kernel, parts.size() - first)));
  return runs;
}

bool may_fault(const Node& node) {
  if (node.op == Prim::check_index) return true;
  if ((node.op != Prim::div && node.op != Prim::rem) || is_float(node.type.dtype)) return false;
  const double divisor = node.operands[1]->number().value_or(0);
  return divisor == 0 || divisor < static_cast<double>(lowest_integer(node.type.dtype)) ||
         divisor > static_cast<double>(highest_integer(node.type.dtype));
}

std::unordered_set<const Node*> choose_stored(const Graph& graph, const Target& target,
                                              std::unordered_set<const Node*> required) {
  return Planner(graph, target, std::move(required)).plan();
}

}  // namespace fusee::kernel
