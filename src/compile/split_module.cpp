// Numbers are read as early as their operands allow, all that are ready at once, and other work is done as late as its
// users allow. That gives few parts, and keeps most of a model in one of them, where it can be fused.
//
// A value that a later part needs is stored in a temporary. Views and constants are not: each part repeats them.

#include "compile/split_module.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "compile/part_graph.h"
#include "core/interrupts.h"
#include "core/size_ids.h"

namespace fusee {
namespace {

using Nodes = std::vector<const Node*>;
using Space = BufferId::Space;

bool is_repeated(const Node& node) {
  return node.is(Family::view) || (node.is(Family::source) && node.op != Prim::input);
}
bool is_effect(const Node& node) { return node.is(Family::storage) && node.op != Prim::copy; }
bool is_written_by_host(const Node& node) { return node.op == Prim::update && node.operands[2] == node.operands[0]; }
int size_read_by(const Node& read) { return read.size().symbol().id; }

/// A branch or a loop, by positions among the graph's nodes.
struct Region {
  size_t begin = 0;
  /// The `otherwise` of a branch.
  size_t middle = 0;
  size_t end = 0;
  /// Its `carried`, `element` and `carry` nodes, and the `merge` and `stack` nodes that follow it.
  Nodes joints;
};

/// A tensor that a part must write to a certain buffer, for a control node.
struct Delivery {
  const Node* value;
  BufferId buffer;
};

class Splitter {
 public:
  explicit Splitter(const Graph& graph) : graph_(graph), users_(users_of(graph)) {
    for (const auto& node : graph.nodes) {
      positions_.emplace(node.get(), positions_.size());
      if (node->op == Prim::input)
        stored_.emplace(node.get(), BufferId{Space::input, static_cast<int>(stored_.size())});
      if (node->op == Prim::read) split_.module.guesses.push_back(node->size().hint());
    }
    split_.given_sizes = static_cast<int>(graph.sizes.size() - split_.module.guesses.size());
    for (const Sym& size : graph.sizes) lowest_.push_back(size.symbol().lowest);
    find_live();
    find_regions();
    find_levels();
  }

  SplitModule run() {
    add_steps(0, graph_.nodes.size());
    std::vector<Delivery> outputs;
    for (const Node* output : graph_.outputs)
      outputs.push_back({output, {Space::output, static_cast<int>(outputs.size())}});
    add_call({}, outputs, {}, Effects::all, true);
    return std::move(split_);
  }

 private:
  enum class Effects : bool { needed, all };

  const Node& at(size_t position) const { return *graph_.nodes[position]; }
  BufferId new_temporary() { return {Space::temporary, split_.module.temporary_count++}; }

  void find_live() {
    live_.insert(graph_.outputs.begin(), graph_.outputs.end());
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      const Prim op = (*node)->op;
      const bool is_optional = op == Prim::merge || op == Prim::element || op == Prim::stack;
      if (is_effect(**node) || ((*node)->is(Family::control) && !is_optional)) live_.insert(node->get());
      if (live_.contains(node->get())) live_.insert((*node)->operands.begin(), (*node)->operands.end());
    }
  }

  void find_regions() {
    std::vector<Region*> open;
    Region* closed = nullptr;
    for (size_t position = 0; position < graph_.nodes.size(); ++position) {
      const Node& node = at(position);
      if (!live_.contains(&node)) continue;
      if (node.op == Prim::branch || node.op == Prim::loop) open.push_back(&(regions_[position] = {position}));
      if (node.op == Prim::otherwise) open.back()->middle = position;
      if (node.op == Prim::carried || node.op == Prim::element || node.op == Prim::carry)
        open.back()->joints.push_back(&node);
      if (node.op == Prim::merge || node.op == Prim::stack) closed->joints.push_back(&node);
      if (node.op != Prim::end) continue;
      closed = open.back();
      closed->end = position;
      open.pop_back();
    }
  }

  /// A node's level is how many rounds of reading must come before it. Effects keep their order.
  void find_levels() {
    std::vector<int> size_levels(graph_.sizes.size());
    int last_effect = 0;
    for (const auto& node : graph_.nodes) {
      if (!live_.contains(node.get())) continue;
      int level = is_effect(*node) ? last_effect : 0;
      for (const Node* operand : node->operands) level = std::max(level, levels_.at(operand));
      for (const int id : sizes_used_by(*node)) level = std::max(level, size_levels[id]);
      levels_[node.get()] = level;
      if (is_effect(*node)) last_effect = level;
      if (node->op == Prim::read) size_levels[size_read_by(*node)] = level + 1;
    }
  }

  /// Leaves the effects that nothing has needed yet in `effects_`.
  void add_steps(size_t begin, size_t end) {
    std::map<int, Nodes> by_level;
    for (size_t position = begin; position < end; ++position) {
      const Node& node = at(position);
      if (!live_.contains(&node)) continue;
      if (is_written_by_host(node)) {
        store(&node, stored_.at(node.operands[0]));
        done_.insert(&node);
      } else if (is_effect(node)) {
        effects_.push_back(&node);
      }
      has_written_inputs_ |= is_written_by_host(node);
      if (node.op == Prim::read || node.op == Prim::check) by_level[levels_.at(&node)].push_back(&node);
      if (node.op != Prim::exit_unless && node.op != Prim::cut && !regions_.contains(position)) continue;
      add_reads_and_checks(std::exchange(by_level, {}));
      if (node.op == Prim::exit_unless) {
        add_call({}, {}, {}, Effects::all);
        split_.module.steps.emplace_back(ExitStep{node.margin()});
      } else if (node.op == Prim::cut) {
        add_call(live_between(begin, position), {}, {}, Effects::all);
      } else {
        const Region& region = regions_.at(position);
        node.op == Prim::branch ? add_branch(region) : add_loop(region);
        position = region.end;
      }
    }
    add_reads_and_checks(by_level);
  }

  Nodes live_between(size_t begin, size_t end) const {
    Nodes nodes;
    for (size_t position = begin; position < end; ++position) {
      if (regions_.contains(position)) position = regions_.at(position).end;
      const Node& node = at(position);
      if (live_.contains(&node) && !node.is(Family::control) && !is_repeated(node) && !done_.contains(&node))
        nodes.push_back(&node);
    }
    return nodes;
  }

  void add_reads_and_checks(const std::map<int, Nodes>& by_level) {
    for (const auto& [level, nodes] : by_level) {
      Nodes reads;
      for (const Node* node : nodes) node->op == Prim::read ? reads.push_back(node) : add_check(*node);
      add_call({}, {}, reads, Effects::needed);
    }
  }

  void add_check(const Node& check) {
    const Sym& margin = check.margin();
    // A call that has changed its inputs cannot start over.
    const std::string problem = check.problem().empty() && has_written_inputs_
                                    ? "the data need another trace, but an earlier piece has written to a tensor"
                                    : check.problem();
    split_.module.steps.emplace_back(CheckStep{margin, check.origin ? *check.origin : "", problem});
    // Kernels simplify more if they know that a number is not negative.
    if (const std::set<int> ids = size_ids(margin); ids.size() == 1)
      if (const Sym bound = graph_.sizes[*ids.begin()] - margin; bound.is_constant())
        lowest_[*ids.begin()] = std::max(lowest_[*ids.begin()], bound.constant());
  }

  /// The values from before a region that its nodes use.
  Nodes captured_by(const Region& region) const {
    Nodes users = region.joints;
    for (size_t position = region.begin; position < region.end; ++position)
      if (live_.contains(&at(position))) users.push_back(&at(position));
    Nodes captured;
    std::unordered_set<const Node*> seen;
    while (!users.empty()) {
      const Node* user = users.back();
      users.pop_back();
      for (const Node* operand : user->operands) {
        if (!seen.insert(operand).second) continue;
        if (is_repeated(*operand)) users.push_back(operand);
        if (!is_repeated(*operand) && positions_.at(operand) < region.begin) captured.push_back(operand);
      }
    }
    return captured;
  }

  /// Adds a body's steps, and returns their number. What it stores and checks does not count after it.
  int add_body(size_t begin, size_t end, const std::vector<Delivery>& deliveries, const Nodes& served) {
    const size_t first_step = split_.module.steps.size();
    const size_t first_stored = stored_in_order_.size();
    const std::vector<int64_t> lowest = lowest_;
    add_steps(begin, end);
    done_.insert(served.begin(), served.end());
    add_call({}, deliveries, {}, Effects::all);
    for (const Node* node : served) done_.erase(node);
    for (; stored_in_order_.size() > first_stored; stored_in_order_.pop_back()) stored_.erase(stored_in_order_.back());
    lowest_ = lowest;
    return static_cast<int>(split_.module.steps.size() - first_step);
  }

  void store(const Node* node, BufferId buffer) {
    stored_[node] = buffer;
    stored_in_order_.push_back(node);
  }

  void add_branch(const Region& region) {
    add_call(captured_by(region), {}, {}, Effects::all);
    std::vector<Delivery> sides[2];
    for (const Node* merge : region.joints) {
      store(merge, new_temporary());
      for (const int side : {0, 1}) sides[side].push_back({merge->operands[side], stored_.at(merge)});
    }
    const size_t position = split_.module.steps.size();
    split_.module.steps.emplace_back();
    const int true_steps = add_body(region.begin + 1, region.middle, sides[0], region.joints);
    const int false_steps = add_body(region.middle + 1, region.end, sides[1], region.joints);
    split_.module.steps[position] = BranchStep{at(region.begin).margin(), true_steps, false_steps};
  }

  void add_loop(const Region& region) {
    LoopStep loop{at(region.begin).size(), at(region.begin).reverses()};
    std::vector<Delivery> before;
    std::vector<Delivery> after_each;
    Nodes served_after_each;
    for (const Node* joint : region.joints) {
      const BufferId buffer = new_temporary();
      if (joint->op == Prim::carried || joint->op == Prim::element) {
        before.push_back({joint->operands[0], buffer});
        done_.insert(joint);
      } else {
        after_each.push_back({joint->operands.back(), buffer});
        served_after_each.push_back(joint);
      }
      if (joint->op == Prim::carry) {
        loop.carries.push_back({stored_.at(joint->operands[0]).index, buffer.index});
        continue;
      }
      store(joint, joint->op == Prim::carried ? buffer : new_temporary());
      const int own = stored_.at(joint).index;
      if (joint->op == Prim::element) loop.elements.push_back({buffer.index, own, joint->type});
      if (joint->op == Prim::stack) loop.stacks.push_back({own, buffer.index, joint->operands[0]->type});
    }
    add_call(captured_by(region), before, {}, Effects::all);
    const size_t position = split_.module.steps.size();
    split_.module.steps.emplace_back();
    loop.body_steps = add_body(region.begin + 1, region.end, after_each, served_after_each);
    split_.module.steps[position] = std::move(loop);
  }

  /// Whether a node that no part has computed yet uses this one, directly or through views.
  bool is_needed_later(const Node* node) const {
    return std::ranges::count(graph_.outputs, node) > 0 || std::ranges::any_of(users_.at(node), [&](const Node* user) {
             return live_.contains(user) && (is_repeated(*user) ? is_needed_later(user) : !done_.contains(user));
           });
  }

  /// The nodes that must be computed for `roots`, and the stored ones that they start from, in the graph's order.
  Nodes closure_of(Nodes roots, Effects effects) {
    std::map<size_t, const Node*> found;
    size_t effect_count = 0;
    const auto take_effects_until = [&](size_t position) {
      while (effect_count < effects_.size() &&
             (positions_.at(effects_[effect_count]) <= position || effects_[effect_count]->op == Prim::result ||
              effects_[effect_count]->op == Prim::wait))
        roots.push_back(effects_[effect_count++]);
    };
    if (effects == Effects::all) take_effects_until(SIZE_MAX);
    while (!roots.empty()) {
      const Node* node = roots.back();
      roots.pop_back();
      if (!found.emplace(positions_.at(node), node).second || stored_.contains(node)) continue;
      roots.insert(roots.end(), node->operands.begin(), node->operands.end());
      if (is_effect(*node)) take_effects_until(positions_.at(node));
    }
    effects_.erase(effects_.begin(), effects_.begin() + static_cast<ptrdiff_t>(effect_count));
    Nodes nodes;
    for (const auto& [position, node] : found) nodes.push_back(node);
    return nodes;
  }

  /// Adds a part that stores `needed`, makes the deliveries and gives the numbers to read, if any of that is left to
  /// do.
  void add_call(Nodes needed, const std::vector<Delivery>& deliveries, const Nodes& reads, Effects effects,
                bool is_last = false) {
    poll_interrupts();
    std::erase_if(needed, [&](const Node* node) { return stored_.contains(node); });
    for (const Delivery& delivery : deliveries) needed.push_back(delivery.value);
    for (const Node* read : reads) needed.push_back(read->operands[0]);
    const Nodes nodes = closure_of(std::move(needed), effects);
    if (nodes.empty() && !is_last) return;

    CallStep step{.part = static_cast<int>(split_.graphs.size())};
    PartGraph part(graph_, nodes, lowest_);
    done_.insert(reads.begin(), reads.end());
    // Inputs come in the order of their use, so that equal layers give equal parts.
    std::unordered_set<const Node*> taken;
    const auto take = [&](const Node* node) {
      if (!stored_.contains(node) || !taken.insert(node).second) return;
      step.inputs.push_back(stored_.at(node));
      part.add_input(*node);
    };
    for (const Node* node : nodes) {
      done_.insert(node);
      if (stored_.contains(node)) continue;
      std::ranges::for_each(node->operands, take);
      part.add(*node);
    }
    std::ranges::for_each(nodes, take);
    for (const auto& [value, buffer] : deliveries) {
      is_last ? part.add_output(*value) : part.add_copy(*value);
      step.outputs.push_back(buffer);
    }
    for (const Node* node : nodes) {
      has_written_inputs_ |= node->op == Prim::update;
      if (node->op == Prim::update && !stored_.contains(node)) store(node, stored_.at(node->operands[0]));
      if (is_last || stored_.contains(node) || is_repeated(*node) || !is_needed_later(node)) continue;
      has_own_strides(*node) ? part.add_output(*node) : part.add_copy(*node);
      store(node, step.outputs.emplace_back(new_temporary()));
    }
    for (const Node* read : reads) step.reads.push_back(size_read_by(*read));
    if (!reads.empty()) part.add_numbers(reads);
    step.sizes = part.size_ids();
    step.shapes_from_data = shapes_from_data(nodes);
    split_.module.steps.emplace_back(std::move(step));
    split_.graphs.push_back(part.finish());
  }

  std::vector<Shape> shapes_from_data(const Nodes& nodes) const {
    std::vector<Shape> shapes;
    for (const Node* node : nodes)
      if (const std::set<int> ids = size_ids(node->sizes());
          ids.lower_bound(split_.given_sizes) != ids.end() && std::ranges::count(shapes, node->sizes()) == 0)
        shapes.push_back(node->sizes());
    return shapes;
  }

  const Graph& graph_;
  const Users users_;
  std::unordered_map<const Node*, size_t> positions_;
  std::unordered_set<const Node*> live_;
  /// By the position of their first node.
  std::map<size_t, Region> regions_;
  std::unordered_map<const Node*, int> levels_;

  SplitModule split_;
  /// The values that the next part can take as inputs.
  std::unordered_map<const Node*, BufferId> stored_;
  Nodes stored_in_order_;
  /// The nodes that have got their operands.
  std::unordered_set<const Node*> done_;
  /// Those that have been passed but not yet run, in order.
  Nodes effects_;
  /// For each size, the least value that the checks so far allow.
  std::vector<int64_t> lowest_;
  bool has_written_inputs_ = false;
};

}  // namespace

bool has_control_flow(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const auto& node) { return node->is(Family::control); });
}

SplitModule split_module(const Graph& graph) { return Splitter(graph).run(); }

}  // namespace fusee
