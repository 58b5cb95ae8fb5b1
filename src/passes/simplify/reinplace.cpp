// The front end gives a mutated input's final contents as a pure value: a chain of scatters that starts at the input.
// Each link of such a chain is a version of the input's storage, seen through some views. A chain that starts at
// another value needs one copy of that first, which is repaid if the chain is long.

#include "passes/simplify/reinplace.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "passes/analysis/regions.h"

namespace fusee {
namespace {

/// Up to so many writes are left to be fused into one kernel, which chooses among them for each element.
constexpr int64_t longest_fused_chain = 16;

struct View {
  Prim op;
  Attributes attributes;
  /// The sizes of what it looks at.
  Shape from;
};

using Views = std::vector<View>;

/// Appends a reshape or a permute, merged with the last view where it can be, so that a way there and back is no view.
void append(Views& views, const Node& node) {
  View view{node.op, node.attributes, node.operands[0]->sizes()};
  if (!views.empty() && views.back().op == node.op) {
    if (node.op == Prim::permute) view.attributes = {pick(std::get<Shape>(views.back().attributes[0]), node.dims())};
    view.from = views.back().from;
    views.pop_back();
  }
  const Shape identity = node.op == Prim::permute ? as_shape(all_dims(node.rank())) : view.from;
  if (std::get<Shape>(view.attributes[0]) != identity) views.push_back(std::move(view));
}

View slice_written_by(const Node& scatter) {
  const Region region = region_of(scatter);
  return {Prim::slice, {Sym(region.dim), region.start, region.size, region.step}, scatter.operands[0]->sizes()};
}

Views joined(Views outer, const Views& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

bool is_scatter(const Node& node) { return node.op == Prim::slice_scatter || node.op == Prim::scatter; }

struct Link {
  Node* node;
  /// The way from the input's storage to this node's contents.
  Views views;
  /// False for a view, and for a slice_scatter whose value is itself a chain that starts at its slice.
  bool writes = false;
};

using Chain = std::vector<Link>;

/// The links from a start to `value`, where the start is the storage under `place`. Empty if there is no such chain.
/// Unless it `may_end_in_view`, the views along the way must cancel out.
Chain trace_chain(Node* value, const Views& place, FunctionRef<bool(const Node&)> is_start,
                  bool may_end_in_view = false) {
  std::vector<Node*> backwards;
  for (; !is_start(*value); value = value->operands[0]) {
    if (!is_scatter(*value) && value->op != Prim::reshape && value->op != Prim::permute) return {};
    backwards.push_back(value);
  }
  Chain chain{{value, place}};
  Views views;
  for (; !backwards.empty(); backwards.pop_back()) {
    Node* node = backwards.back();
    Chain inner;
    if (node->is(Family::view)) append(views, *node);
    if (node->op == Prim::slice_scatter) {
      inner = trace_chain(node->operands[1], joined(joined(place, views), {slice_written_by(*node)}),
                          [&](const Node& start) {
                            return start.op == Prim::slice && start.operands[0] == node->operands[0] &&
                                   region_of(start) == region_of(*node);
                          });
      chain.insert(chain.end(), inner.begin(), inner.end());
    }
    chain.push_back({node, joined(place, views), is_scatter(*node) && inner.empty()});
  }
  return views.empty() || may_end_in_view ? chain : Chain();
}

/// How one input is written back, or how a long chain writes its buffer.
struct Plan {
  Chain chain;
  /// Whether each write happens where its link stood, rather than where the write-back did.
  bool hoisted = false;
  /// The newest version of the storage, while the graph is rebuilt.
  Node* storage = nullptr;
  /// The buffer's, which is made at the first write.
  Shape strides;
};

class Reinplacer {
 public:
  explicit Reinplacer(Graph& graph) : graph_(graph), users_(users_of(graph)) {
    for (const auto& node : graph.nodes) positions_.emplace(node.get(), positions_.size());
  }

  int run(const std::vector<Node*>& write_backs) {
    // Chains go first: a value that is one input's link and another's new contents belongs to the chain.
    for (Node* update : write_backs) plan_chain(update);
    for (Node* update : write_backs)
      if (!plans_.contains(update)) plan_whole(update);
    for (const auto& node : std::views::reverse(graph_.nodes))
      if (is_scatter(*node) && is_unclaimed(node.get())) plan_buffer(node.get());
    if (!plans_.empty() || !buffers_.empty()) rebuild();
    return static_cast<int>(plans_.size() + buffers_.size());
  }

 private:
  /// The position of the last node that reads `value`, itself or through views, but for the structure of a chain.
  size_t last_read(const Node* value, const Node* update, const std::unordered_map<const Node*, bool>& links) const {
    size_t last = 0;
    for (const Node* user : users_.at(value)) {
      if (user == update) continue;
      if (const auto link = links.find(user); link != links.end()) {
        const bool writes = link->second;
        if (!writes || std::find(user->operands.begin() + 1, user->operands.end(), value) == user->operands.end())
          continue;
      }
      last = std::max({last, positions_.at(user), user->is(Family::view) ? last_read(user, update, links) : 0});
    }
    return last;
  }

  /// Whether nothing reads a version of the storage after the write that ends it.
  bool can_hoist(const Chain& chain, const Node* update) const {
    std::unordered_map<const Node*, bool> links;
    for (const Link& link : chain) links.emplace(link.node, link.writes);
    size_t next_write = positions_.size();
    for (size_t i = chain.size(); i-- > 0;) {
      if (last_read(chain[i].node, update, links) > next_write) return false;
      if (chain[i].writes) next_write = positions_.at(chain[i].node);
    }
    return true;
  }

  void plan_chain(Node* update) {
    Node* input = update->operands[0];
    Chain chain = trace_chain(update->operands[2], {}, [&](const Node& start) { return &start == input; });
    if (chain.empty()) return;
    const bool hoisted = can_hoist(chain, update);
    Plan& plan = plans_[update] = {std::move(chain), hoisted, input};
    for (Link& link : plan.chain)
      if (link.node != input && (hoisted || link.writes)) links_[link.node] = {&plan, &link};
  }

  void plan_whole(Node* update) {
    Node* input = update->operands[0];
    Node* value = update->operands[2];
    const bool is_computed = value->is(Family::elementwise) || value->is(Family::assembly) || value->is(Family::anchor);
    if (!is_computed || links_.contains(value) || value->type != input->type) return;
    if (std::max(positions_.at(input), last_read(input, update, {})) > positions_.at(value)) return;
    // A gather may be another update's destination, which has to stay a way into that update's base.
    if (value->op == Prim::gather) return;
    links_[value] = {&(plans_[update] = {{}, true, input}), nullptr};
  }

  bool is_unclaimed(const Node* node) const { return !links_.contains(node) && !considered_.contains(node); }

  void plan_buffer(Node* end) {
    const Node* start = nullptr;
    for (const Node* node = end; is_unclaimed(node); node = node->operands[0]) {
      if (is_scatter(*node)) {
        considered_.insert(node);
        start = node->operands[0];
      } else if (node->op != Prim::reshape && node->op != Prim::permute) {
        break;
      }
    }
    Chain chain = trace_chain(end, {}, [&](const Node& node) { return &node == start; }, true);
    if (std::ranges::count(chain, true, &Link::writes) <= longest_fused_chain) return;
    // Until the first write, the links go on reading the start itself.
    const Link origin = chain.front();
    chain.erase(chain.begin(), std::ranges::find(chain, true, &Link::writes));
    if (std::ranges::any_of(chain, [&](const Link& link) { return links_.contains(link.node); }) ||
        !can_hoist(chain, nullptr))
      return;
    chain.insert(chain.begin(), origin);
    Plan& plan = buffers_[end] = {std::move(chain), true, nullptr, contiguous_strides(origin.node->sizes())};
    for (Link& link : plan.chain | std::views::drop(1)) links_[link.node] = {&plan, &link};
    if (!plan.chain.back().views.empty()) return;
    // An output that copies the final contents can be the buffer itself.
    for (const Node* user : users_.at(end))
      if (user->op == Prim::copy && users_.at(user).empty() && user->sizes() == origin.node->sizes()) {
        plan.strides = user->strides();
        outputs_[user] = &plan;
        break;
      }
  }

  Node* current(Node* value) const {
    const auto found = moved_.find(value);
    return found == moved_.end() ? value : found->second;
  }

  Node* look(Node* storage, const Views& views) {
    for (const View& view : views) storage = graph_.add(view.op, {storage}, view.attributes);
    return storage;
  }

  /// `operands` are those of the link's scatter.
  void write(Plan& plan, const Link& link, std::vector<Node*> operands) {
    graph_.origin = link.node->origin;
    if (plan.storage == nullptr) plan.storage = graph_.add(Prim::copy, {current(plan.chain[0].node)}, {plan.strides});
    Node* value = operands[1];
    Node* destination = look(plan.storage, link.views);
    if (link.node->op == Prim::slice_scatter) {
      destination = look(destination, {slice_written_by(*link.node)});
    } else {
      operands.erase(operands.begin());
      operands[0] = destination;
      destination = graph_.add(Prim::gather, std::move(operands));
    }
    const std::string combine = link.node->op == Prim::scatter ? link.node->combine() : replacing;
    plan.storage = graph_.add(Prim::update, {plan.storage, destination, value}, {combine});
  }

  /// A write that waits for the write-back needs its own copy of whatever an update may overwrite before then.
  void set_aside(const Node& scatter) {
    std::vector<Node*>& operands = deferred_[&scatter] = scatter.operands;
    for (size_t i = 1; i < operands.size(); ++i) {
      const Node* source = viewed(operands[i]);
      if (source->op == Prim::input || source->is(Family::storage)) operands[i] = graph_.copy(operands[i]);
    }
  }

  /// Adds what stands for `owned` to the graph, and returns the node that holds its value.
  Node* place(std::unique_ptr<Node>& owned) {
    Node* node = owned.get();
    if (const auto found = plans_.find(node); found != plans_.end()) {
      Plan& plan = found->second;
      for (const Link& link : plan.chain)
        if (link.writes && !plan.hoisted) write(plan, link, deferred_.at(link.node));
      return plan.storage;
    }
    if (const auto found = outputs_.find(node); found != outputs_.end()) return found->second->storage;
    const auto found = links_.find(node);
    const auto [plan, link] = found != links_.end() ? found->second : Role();
    if (link != nullptr && plan->hoisted) {
      if (link->writes) write(*plan, *link, node->operands);
      return graph_.reshape(look(plan->storage, link->views), node->sizes());
    }
    graph_.nodes.push_back(std::move(owned));
    if (link != nullptr) set_aside(*node);
    if (plan == nullptr || link != nullptr) return node;
    return plan->storage = graph_.add(Prim::update, {plan->storage, plan->storage, node}, {replacing});
  }

  /// Links must leave the graph at once, since they read what is now overwritten. So this is no `rewrite`.
  void rebuild() {
    const auto redirect = [&](std::vector<Node*>& values) {
      for (Node*& value : values) value = current(value);
    };
    for (auto& owned : std::exchange(graph_.nodes, {})) {
      Node* node = owned.get();
      redirect(node->operands);
      graph_.origin = node->origin;
      if (Node* holder = place(owned); holder != node) moved_[node] = holder;
    }
    redirect(graph_.outputs);
  }

  /// A node's part in a plan. With no link, it is the input's whole new contents.
  struct Role {
    Plan* plan = nullptr;
    const Link* link = nullptr;
  };

  Graph& graph_;
  const Users users_;
  std::unordered_map<const Node*, size_t> positions_;
  /// By write-back.
  std::unordered_map<const Node*, Plan> plans_;
  /// By the end of the chain.
  std::unordered_map<const Node*, Plan> buffers_;
  /// The scatters of all chains that were considered for a buffer.
  std::unordered_set<const Node*> considered_;
  /// The copies for which buffers stand.
  std::unordered_map<const Node*, const Plan*> outputs_;
  std::unordered_map<const Node*, Role> links_;
  std::unordered_map<const Node*, Node*> moved_;
  std::unordered_map<const Node*, std::vector<Node*>> deferred_;
};

}  // namespace

int reinplace(Graph& graph) {
  std::vector<Node*> write_backs;
  for (const auto& node : graph.nodes) {
    if (node->op != Prim::update) continue;
    Node* base = node->operands[0];
    if (base->op == Prim::input && node->operands[1] == base && !node->accumulates()) write_backs.push_back(node.get());
    // Hoisting lets the final contents stand for the storage, which holds only if no later update changes it.
    if (base->op == Prim::update) std::erase(write_backs, base);
  }
  const auto scatters = std::ranges::count_if(graph.nodes, [](const auto& node) { return is_scatter(*node); });
  return write_backs.empty() && scatters <= longest_fused_chain ? 0 : Reinplacer(graph).run(write_backs);
}

}  // namespace fusee
