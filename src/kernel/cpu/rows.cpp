// Reductions, scans, norms and softmax, alone or fused: see `row_parts.h`. A task takes its share of each part's rows.
// The vector lanes run either along a row or across neighbouring rows, whichever is contiguous in memory.

#include <algorithm>
#include <numeric>

#include "kernel/cpu/quantizer.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_parts.h"
#include "kernel/fusion/row_space.h"
#include "kernel/fusion/row_statistics.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// Beyond this many terms in a lane, an f32 sum would drift from PyTorch's pairwise one. Such blocks are added in f64.
constexpr int64_t terms_per_block = 64;
constexpr int64_t widest_unrolled_window = 7;
/// Above this many instructions, a value is cheaper to keep in level 1 than to work out again.
constexpr int worth_keeping = 16;

struct Lanes {
  bool run_along_row = true;
  int count = 1;

  int rows() const { return run_along_row ? 1 : count; }
};

Lanes choose_lanes(const Emitter& out, const RowPart& part, const RowLoops& statistic) {
  const int native = out.target.lanes();
  const Node& node = *statistic.node;
  const Sym& along = statistic.extents.back();
  const Sym& across = part.rows.back();
  const auto is_short = [&](const Sym& extent) { return proves_at_most(extent, native / 2 - 1); };
  bool along_row = part.lies_along_rows;
  if (&node == out.group.anchor && out.group.cells() == nullptr)
    along_row =
        along_row ? !is_short(along) || across.hint() <= along.hint() : is_short(across) && along.hint() >= native;
  // Within a vector a scan is reassociated, which only a sum that is kept wider than its terms, or a maximum, can bear.
  if (node.op == Prim::scan) {
    const bool reassociates = node.kind() == "max" || (node.kind() == "sum" && node.type.dtype != DType::f64);
    if (along_row && reassociates && along != 1) return {true, native};
    along_row = false;
  }
  // A reduction across rows reads several cache lines at each position, for one address and one test of the padding.
  if (!along_row && part.is_contiguous_across && node.op == Prim::reduce && !node.kind().starts_with("arg"))
    for (int vectors : {4, 2})
      if (proves_multiple(across, vectors * native)) return {false, vectors * native};
  // Two vectors at a time hide the latency of adding to one.
  const Sym& extent = along_row ? along : across;
  return {along_row, extent == 1 ? 1 : extent.hint() >= 8 * native ? 2 * native : native};
}

int cost_of(const Node* node, std::unordered_set<const Node*>& seen) {
  if (!seen.insert(node).second || !(node->is(Family::elementwise) || node->is(Family::view))) return 0;
  int cost = node->traits().cost;
  for (const Node* operand : node->operands) cost += cost_of(operand, seen);
  return cost;
}

/// The value that a statistic's first pass leaves in scratch for the later passes, or null.
const Node* choose_kept(const Group& group, const RowLevel& level, const Node& statistic) {
  const Node* node = statistic.operands[0];
  if (statistic.op == Prim::softmax) return viewed(node);
  if (level.outputs.empty()) {
    const bool rereads = statistic.op == Prim::layer_norm || statistic.op == Prim::rms_norm;
    return rereads && &statistic == group.anchor && viewed(node)->op != Prim::input ? viewed(node) : nullptr;
  }
  // An output may need what lies further up, as with SiLU before the `abs` of a scale.
  const Users users = users_of(group.graph);
  while (statistic.op == Prim::reduce && users.at(node).size() == 1 && node->operands.size() == 1 &&
         (node->is(Family::elementwise) || node->is(Family::view)))
    node = node->operands[0];
  std::unordered_set<const Node*> seen;
  return node->type.dtype == DType::f32 && cost_of(node, seen) > worth_keeping ? viewed(node) : nullptr;
}

/// The passes over the rows of one statistic.
class Passes final : public Row {
 public:
  Passes(Emitter& out, const RowPart& part, const RowLevel& level, const RowLoops& loops)
      : out_(out),
        loops_(loops),
        node_(*loops.node),
        lanes_(choose_lanes(out, part, loops)),
        kept_(choose_kept(out.group, level, node_)) {
    if (kept_ != nullptr) memory_ = out.scratch(kept_->type.dtype, loops.length() * lanes_.rows());
  }

  int rows_at_once() const { return lanes_.rows(); }

  void emit(const Index& place, const Sym& row_in_vector) {
    place_ = place;
    row_in_vector_ = row_in_vector;
    is_kept_ = false;
    if (node_.op == Prim::scan) return scan();
    const Evaluator::Statistic& result = out_.statistics[&node_] = compute_statistic(out_, node_, *this);
    if (&node_ != out_.group.anchor) return;
    if (node_.op == Prim::reduce)
      return out_.store_anchor(loops_.index_at(place, Index(loops_.extents.size())), result({}));
    if (out_.group.cells() == nullptr)
      return for_each([&](const Index& index, Value x) { out_.store_anchor(index, result(x)); });
    const Sym row = out_.root_index(loops_.index_at(place, {0}))[0];
    store_cells(out_, {row, row + 1, out_.group.cells()->sizes()[0]}, whole(loops_.length()), loops_.length(),
                [&](const Sym&, const Buffer& to, const Sym& offset) {
                  for_each([&](const Index& index, Value x) {
                    out_.write_padded(to, offset + index.back(), out_.before_cells(index, result(x)));
                  });
                });
  }

  /// Offers the kept value to an output of the same length.
  void offer_kept(const RowLoops& output, const Sym& position) {
    if (kept_ != nullptr && output.extents == loops_.extents)
      out_.given.push_back({kept_, kept_index(loops_.index_at(place_, {position})), out_.read(memory_, position)});
  }

  Partial fold(const Fold& how, Term term) override {
    const Running running(how.identity, lanes_.count);
    const auto add = [&](const Index& index, Value x) {
      const Value position = node_.type.dtype == DType::i64 ? out_.value_of(position_in_row(node_, index)) : Value();
      const bool is_in_order = how.append && node_.dims().size() == 1;
      const Partial next = (is_in_order ? how.append : how.combine)(running.get(), term(x, position));
      running.set(lanes_.run_along_row && out_.mask() ? select(*out_.mask(), next, running.get()) : next);
    };
    const auto across_lanes = [&](const Partial& own) { return lanes_.run_along_row ? fold_lanes(how, own) : own; };
    const std::optional<Blocks> blocks = blocks_for_sums();
    if (!how.drifts || node_.type.dtype != DType::f32 || !blocks) {
      for_each(add);
      return across_lanes(running.get());
    }
    const auto as = [](DType dtype, const Partial& own) {
      return each_of(own, [&](Value x) { return cast(x, dtype); });
    };
    const Running total(as(DType::f64, how.identity), lanes_.count);
    for_each(add, blocks, [&] {
      total.set(how.combine(total.get(), as(DType::f64, running.get())));
      running.set(each_of(how.identity, [&](Value zero) { return splat(zero, lanes_.count); }));
    });
    return as(DType::f32, across_lanes(total.get()));
  }

  void exponentiate(Value highest) override { highest_ = highest; }

 private:
  using Visit = FunctionRef<void(const Index&, Value)>;

  /// The loop at `depth` is cut into pieces of `length`.
  struct Blocks {
    size_t depth = 0;
    int64_t length = 0;
  };

  int step_at(size_t depth) const {
    return lanes_.run_along_row && depth + 1 == loops_.extents.size() ? lanes_.count : 1;
  }

  /// Empty if the whole row is one block.
  std::optional<Blocks> blocks_for_sums() const {
    int64_t most = terms_per_block;
    for (size_t depth = loops_.extents.size(); depth-- > 0;) {
      const Sym steps = ceil_div(loops_.extents[depth], step_at(depth));
      if (!steps.is_constant() || steps.constant() > most) return Blocks{depth, most * step_at(depth)};
      most /= std::max<int64_t>(steps.constant(), 1);
    }
    return std::nullopt;
  }

  void for_each(Visit visit, const std::optional<Blocks>& blocks = {}, FunctionRef<void()> after_block = [] {}) {
    Index counters(loops_.extents.size());
    const std::function<void(size_t)> descend = [&](size_t depth) {
      if (depth == counters.size()) {
        const Index index = loops_.index_at(place_, counters);
        return visit(index, element(index, counters));
      }
      const Sym& extent = loops_.extents[depth];
      const auto body = [&](const Sym& counter) {
        counters[depth] = counter;
        descend(depth + 1);
      };
      if (blocks && blocks->depth == depth)
        return out_.loop(whole(ceil_div(extent, blocks->length)), [&](const Sym& block) {
          out_.vector_loop(piece(block, blocks->length, extent), step_at(depth), body);
          after_block();
        });
      // With a window's columns unrolled, their masks are worked out once for all its rows.
      const bool is_window_row = !lanes_.run_along_row && depth > 0 && depth + 1 == counters.size();
      if (!is_window_row || !extent.is_constant() || extent.constant() > widest_unrolled_window)
        return out_.vector_loop(whole(extent), step_at(depth), body);
      for (int64_t column = 0; column < extent.constant(); ++column) body(column);
    };
    descend(0);
    is_kept_ = true;
    highest_.reset();
  }

  Index kept_index(Index index) const {
    for (const Node* user = node_.operands[0]; user != kept_; user = user->operands[0])
      if (user->is(Family::view)) index = source_index(*user, index);
    return index;
  }

  Value element(const Index& index, const Index& counters) {
    if (kept_ != nullptr) {
      const Sym offset = offset_of(counters, contiguous_strides(loops_.extents)) * lanes_.rows() + row_in_vector_;
      const Index there = kept_index(index);
      Value value = is_kept_ ? out_.read(memory_, offset) : out_.evaluate(kept_, there);
      if (highest_) value = exp_of_negative(value - *highest_);
      if (highest_ || !is_kept_) out_.write(memory_, offset, value);
      out_.given = {{kept_, there, value}};
    }
    const Value x = out_.evaluate(node_.operands[0], index);
    out_.given.clear();
    return x;
  }

  void scan() {
    const DType dtype = node_.type.dtype;
    const DType wide = is_float(dtype) && node_.kind() != "max" ? DType::f64 : dtype;
    const Fold how = fold_for(out_, node_.kind(), wide);
    const int lanes = lanes_.count;
    // Of equal maxima the later one stays, which tells the two zeros apart as eager does.
    const auto after = [&](Value earlier, Value later) { return how.combine({later}, {earlier})[0]; };
    const Variable running(splat(how.identity[0], lanes));
    for_each([&](const Index& index, Value x) {
      Value own = splat(cast(x, wide), lanes);
      for (int distance = 1; lanes_.run_along_row && distance < lanes; distance *= 2) {
        std::vector<int> picks(lanes);
        std::iota(picks.begin(), picks.end(), lanes - distance);
        own = after(shuffle(splat(how.identity[0], lanes), own, picks), own);
      }
      const Value before = running.get();
      running.set(after(before, lanes_.run_along_row ? shuffle(own, own, std::vector<int>(lanes, lanes - 1)) : own));
      out_.store_anchor(index, cast(after(before, own), dtype));
    });
  }

  Emitter& out_;
  const RowLoops& loops_;
  const Node& node_;
  const Lanes lanes_;
  const Node* const kept_;
  Buffer memory_;

  Index place_;
  Sym row_in_vector_;
  bool is_kept_ = false;
  /// Set if the next pass is to exponentiate the kept row.
  std::optional<Value> highest_;
};

class Level {
 public:
  Level(Emitter& out, const RowPart& part, const RowLevel& level) : out_(out), level_(level) {
    for (const RowLoops& statistic : level.statistics) statistics_.emplace_back(out, part, level, statistic);
  }

  int rows_at_once() const { return statistics_.empty() ? 1 : statistics_[0].rows_at_once(); }

  void emit(const Index& place, const Sym& row_in_vector = 0) {
    for (Passes& statistic : statistics_) statistic.emit(place, row_in_vector);
    for (const RowLoops& output : level_.outputs)
      out_.vector_loop(whole(output.length()), out_.target.lanes(), [&](const Sym& position) {
        for (Passes& statistic : statistics_) statistic.offer_kept(output, position);
        out_.store_output(*output.node, output.index_at(place, {position}));
        out_.given.clear();
      });
  }

 private:
  Emitter& out_;
  const RowLevel& level_;
  std::vector<Passes> statistics_;
};

/// A unit of work is a row, or a vector of neighbouring rows.
class Part {
 public:
  Part(Emitter& out, const RowPart& part)
      : out_(out), part_(part), per_row_(out, part, part.per_row), per_group_(out, part, part.per_group) {
    grid_.back() = ceil_div(grid_.back(), per_row_.rows_at_once());
  }

  Sym units() const { return product(grid_); }
  Sym elements() const { return units() * per_row_.rows_at_once() * part_.length(); }

  bool scatters() const {
    return std::ranges::any_of(part_.per_row.outputs, [](const RowLoops& output) {
      return output.node->op == Prim::update && output.node->operands[1]->op == Prim::gather;
    });
  }

  void emit(const Range& units) {
    const int rows = per_row_.rows_at_once();
    out_.loop(units, [&](const Sym& unit) {
      Index place = unflatten(unit, grid_);
      const Sym number = out_.bind(out_.value_of(place.back()), grid_.back());
      out_.one_vector(number, whole(part_.rows.back()), rows, [&](const Sym& row) {
        place.back() = row;
        per_row_.emit(place, row - number * rows);
        if (!part_.per_group.statistics.empty())
          out_.loop(whole(part_.groups), [&](const Sym& group) { per_group_.emit({row, group}); });
      });
    });
  }

 private:
  Emitter& out_;
  const RowPart& part_;
  Level per_row_;
  Level per_group_;
  Shape grid_ = part_.rows;
};

}  // namespace

void emit_rows(Emitter& out) {
  const std::vector<RowPart> plan = row_parts(out.group, out.target);
  std::vector<Part> parts;
  Sym elements = 0;
  Sym most_units = 0;
  for (const RowPart& planned : plan) {
    const Part& part = parts.emplace_back(out, planned);
    elements = elements + part.elements();
    most_units = max(most_units, part.units());
  }
  const int64_t per_task = pick_task_length(out.group, elements_per_task / (out.group.is_fused ? 2 : 1));
  const Sym tasks = min(ceil_div(elements, per_task), most_units);
  if (tasks == 0) return void(out.task_in({0}));
  const Sym task = out.task_in({tasks})[0];
  int64_t scattering_parts = 0;
  for (Part& part : parts) {
    if (!part.scatters()) {
      part.emit({task * part.units() / tasks, (task + 1) * part.units() / tasks, part.units()});
      continue;
    }
    // Rows that may go to one place are written in order, by one thread. They take the two ends of the tasks in turn.
    const Sym owner = scattering_parts++ % 2 == 0 ? 0 : tasks - 1;
    out.branch(equal(out.value_of(task), out.value_of(owner)), [&] { part.emit(whole(part.units())); });
  }
}

}  // namespace fusee::kernel
