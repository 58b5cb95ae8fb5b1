#include "kernel/fusion/row_fusion.h"

#include <algorithm>
#include <functional>
#include <set>

#include "core/counters.h"
#include "graph/collective.h"
#include "graph/index_values.h"
#include "kernel/fusion/fusion.h"
#include "kernel/fusion/row_parts.h"

namespace fusee::kernel {
namespace {

/// Each pass over a row works its elements out again, so this bounds a kernel's code and its wasted work.
constexpr int most_nodes = 400;
constexpr int64_t shortest_cached_row = 8;
/// So many instructions, as in Gemma's `1 + weight`, are quicker to repeat for each row than to launch.
constexpr int cheap = 3;

/// One stored node's kernel. Others are named by their positions among the stored nodes.
struct Job {
  const Node* node = nullptr;
  std::set<size_t> sources;
  std::set<size_t> readers;
  /// The update that overwrites it.
  std::optional<size_t> replacement;
  int nodes = 0;
  bool can_fuse = false;
  bool has_statistic = false;
  bool quantizes = false;
  /// It joins parts of a row, as a rotary embedding does.
  bool concatenates = false;
  bool is_dear = false;
  int cost = 0;
};

using Members = std::set<size_t>;

int64_t elements_of(const Node& node) {
  return product((node.op == Prim::update ? *node.operands[1] : node).sizes()).hint();
}

bool varies_along_last(const Node* positions) {
  Index index = every_position(positions->sizes());
  const Sym last = index.back();
  for (; positions->is(Family::view); positions = positions->operands[0]) index = source_index(*positions, index);
  return std::ranges::any_of(index, [&](const Sym& position) { return mentions(position, last); });
}

/// Whether an update replaces whole rows of its base, at places that may come from data.
bool writes_rows(const Node& update) {
  const Node* link = update.operands[1];
  if (update.accumulates() || link == update.operands[0] || link->rank() < 2 ||
      !proves_at_most(shortest_cached_row, link->sizes().back()))
    return false;
  if (link->op == Prim::gather) {
    const Index index = every_position(link->sizes());
    if (index_value(*link->operands.back(), index) != index.back() ||
        std::any_of(link->operands.begin() + 1, link->operands.end() - 1, varies_along_last))
      return false;
    link = link->operands[0];
  }
  for (; link != update.operands[0]; link = link->operands[0])
    if (link->op != Prim::reshape && link->op != Prim::permute && link->op != Prim::slice) return false;
  return true;
}

/// A fused group's lanes run along the rows. Gathering those of many costs more than the launches that it saves.
bool has_many_strided_rows(const Node& statistic) {
  constexpr int64_t many = 64;
  const Shape& sizes = statistic.operands[0]->sizes();
  Dims order = statistic.memory_order();
  std::erase_if(order, [&](int dim) { return sizes[dim] == 1; });
  return !order.empty() && !contains(statistic.dims(), order.back()) && sizes[order.back()].hint() >= many;
}

class Fuser {
 public:
  Fuser(const Graph& graph, std::unordered_set<const Node*>& stored) : graph_(graph), stored_(stored) {
    for (const auto& node : graph.nodes)
      if (stored.contains(node.get())) add_job(*node);
  }

  std::vector<FusedOutputs> run(bool after_collectives) {
    std::vector<FusedOutputs> all;
    for (size_t seed = 0; seed < jobs_.size(); ++seed) {
      const bool follows_all_reduce = after_collectives && is_norm_after_all_reduce(seed);
      if (!jobs_[seed].can_fuse || !(jobs_[seed].quantizes || is_update(seed) || follows_all_reduce)) continue;
      Members members{seed};
      if (!is_possible(members)) continue;
      grow(members, seed);
      if (members.size() < 2) continue;
      const FusedOutputs& outputs = all.emplace_back(outputs_of(members));
      for (size_t member : members) {
        jobs_[member].can_fuse = false;
        runs_at_[member] = *members.rbegin();
        if (std::ranges::count(outputs, jobs_[member].node) == 0) stored_.erase(jobs_[member].node);
      }
      counter("rewrites.fuse_rows") += static_cast<double>(members.size() - 1);
      if (follows_all_reduce) counter("rewrites.collective_fusion") += 1;
    }
    return all;
  }

 private:
  bool is_update(size_t job) const { return jobs_[job].node->op == Prim::update; }

  /// A residual may lie between the two.
  bool is_norm_after_all_reduce(size_t job) const {
    const auto is_wait = [&](size_t x) {
      return jobs_[x].node->op == Prim::wait && collective_of(*jobs_[x].node).kind == "all_reduce";
    };
    const auto is_near_wait = [&](size_t x) { return is_wait(x) || std::ranges::any_of(jobs_[x].sources, is_wait); };
    return jobs_[job].has_statistic && std::ranges::any_of(jobs_[job].sources, is_near_wait);
  }

  void add_job(const Node& root) {
    const size_t number = numbers_[&root] = jobs_.size();
    runs_at_.push_back(number);
    Job job{.node = &root};
    const bool is_kernel =
        root.is(Family::storage) ? root.op == Prim::copy || root.op == Prim::update : !root.is(Family::source);
    job.can_fuse =
        is_kernel && !may_fault(root) && elements_of(root) > 0 && (root.op != Prim::update || writes_rows(root));
    std::unordered_set<const Node*> visited;
    const std::function<void(const Node&)> visit = [&](const Node& node) {
      ++job.nodes;
      job.cost += node.traits().cost;
      job.has_statistic |= is_row_statistic(node);
      job.can_fuse &= (!node.is(Family::anchor) || is_row_statistic(node)) && !is_wide_concat(node);
      job.can_fuse &= node.op != Prim::to_cells && node.op != Prim::from_cells;
      job.can_fuse &= !is_row_statistic(node) || !has_many_strided_rows(node);
      job.quantizes |= node.op == Prim::cast && is_float(node.operands[0]->type.dtype) &&
                       byte_size(node.type.dtype) == 1 && node.type.dtype != DType::boolean;
      job.concatenates |= node.op == Prim::concat && is_float(node.type.dtype);
      job.is_dear |= node.op == Prim::libm;
      for (const Node* operand : node.operands) {
        if (stored_.contains(operand)) {
          job.sources.insert(numbers_.at(operand));
        } else if (visited.insert(operand).second) {
          visit(*operand);
        }
      }
    };
    visit(root);
    for (size_t source : job.sources) jobs_[source].readers.insert(number);
    if (root.op == Prim::update) jobs_[numbers_.at(root.operands[0])].replacement = number;
    jobs_.push_back(std::move(job));
  }

  FusedOutputs outputs_of(const Members& members) const {
    FusedOutputs outputs;
    for (size_t member : members) {
      const Job& job = jobs_[member];
      if (is_update(member) || std::ranges::count(graph_.outputs, job.node) > 0 ||
          !std::ranges::includes(members, job.readers) || member == *members.rbegin())
        outputs.push_back(job.node);
    }
    return outputs;
  }

  /// Whether all can wait for the last, and none reads memory that another writes.
  bool can_run_together(const Members& members) const {
    const size_t last = *members.rbegin();
    int nodes = 0;
    for (size_t member : members) {
      const Job& job = jobs_[member];
      nodes += job.nodes;
      for (size_t reader : job.readers)
        if (members.contains(reader) ? is_update(member) || reader == job.replacement : runs_at_[reader] < last)
          return false;
      for (size_t source : job.sources) {
        const std::optional<size_t> replacement = jobs_[source].replacement;
        if (replacement && replacement != member && runs_at_[*replacement] <= last) return false;
        if (!members.contains(source) && runs_at_[source] > last) return false;
      }
    }
    return nodes <= most_nodes;
  }

  bool is_possible(const Members& members) const {
    return can_run_together(members) &&
           works_row_by_row(extract_fused(graph_, outputs_of(members), inputs_for(members)));
  }

  std::unordered_set<const Node*> inputs_for(const Members& members) const {
    std::unordered_set<const Node*> inputs;
    for (size_t member : members)
      for (size_t source : jobs_[member].sources)
        if (!members.contains(source)) inputs.insert(jobs_[source].node);
    return inputs;
  }

  /// Takes a job in, with those of its readers that could not wait.
  bool try_to_add(Members& members, size_t job) const {
    Members larger = members;
    const size_t last = std::max(job, *members.rbegin());
    for (std::vector<size_t> pending{job}; !pending.empty();) {
      const size_t next = pending.back();
      pending.pop_back();
      if (!larger.insert(next).second) continue;
      if (!jobs_[next].can_fuse) return false;
      pending.insert(pending.end(), jobs_[next].readers.begin(), jobs_[next].readers.lower_bound(last));
    }
    if (larger.size() == members.size() || !is_possible(larger)) return false;
    members = std::move(larger);
    return true;
  }

  /// A small value that many rows read, such as a table of cosines, is better left where it is.
  bool is_worth_repeating(size_t source, size_t reader) const {
    const Job& job = jobs_[source];
    return !job.is_dear &&
           (job.has_statistic || job.cost <= cheap || elements_of(*job.node) >= elements_of(*jobs_[reader].node) ||
            std::ranges::any_of(job.sources, [&](size_t x) { return jobs_[x].has_statistic; }));
  }

  Members neighbours_of(const Members& members, size_t seed) const {
    Members found;
    const auto add_siblings = [&](const std::set<size_t>& jobs) {
      for (size_t job : jobs)
        if (is_update(seed) && (is_update(job) || jobs_[job].concatenates || jobs_[job].has_statistic))
          found.insert(job);
    };
    for (size_t member : members) {
      for (size_t source : jobs_[member].sources) {
        if (is_worth_repeating(source, member) && !is_update(source)) found.insert(source);
        add_siblings(jobs_[source].readers);
      }
      for (size_t reader : jobs_[member].readers) {
        if (jobs_[reader].node->op == Prim::copy || jobs_[reader].quantizes) found.insert(reader);
        if (is_update(member)) add_siblings(jobs_[reader].sources);
      }
    }
    std::erase_if(found, [&](size_t job) { return members.contains(job) || !jobs_[job].can_fuse; });
    return found;
  }

  void grow(Members& members, size_t seed) const {
    for (bool has_grown = true; has_grown;) {
      has_grown = false;
      for (size_t job : neighbours_of(members, seed)) has_grown |= try_to_add(members, job);
    }
  }

  const Graph& graph_;
  std::unordered_set<const Node*>& stored_;
  std::vector<Job> jobs_;
  std::unordered_map<const Node*, size_t> numbers_;
  /// Its own position, or that of the last one that it was fused with.
  std::vector<size_t> runs_at_;
};

}  // namespace

std::vector<FusedOutputs> fuse_rows(const Graph& graph, std::unordered_set<const Node*>& stored,
                                    bool after_collectives) {
  return Fuser(graph, stored).run(after_collectives);
}

}  // namespace fusee::kernel
