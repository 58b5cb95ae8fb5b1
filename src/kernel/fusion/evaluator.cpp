#include "kernel/fusion/evaluator.h"

#include <algorithm>

#include "core/error.h"
#include "graph/cells.h"
#include "graph/index_values.h"
#include "graph/pairs.h"
#include "kernel/fusion/fusion.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// A GPU runs on after a fault, with this in place of the index. It stays out of range through sums and products.
constexpr int64_t bad_index = -(int64_t{1} << 40);

/// In a longer concat few vectors straddle two parts, so a part is skipped where no lane takes it. Its masked loads
/// would lie far outside their buffer there, which is slow if no page does.
constexpr int64_t shortest_skipping_concat = 1024;

Index through(const Node& view, const Index& index) {
  return view.op == Prim::permute ? pick(index, view.dims())
                                  : reshape_index(index, view.operands[0]->sizes(), view.sizes());
}

}  // namespace

/// The values of nodes within one loop body, each computed once.
class Evaluator::Evaluation {
 public:
  explicit Evaluation(Evaluator& out, Value anchor = {}, SideValues ready = {})
      : out_(out), anchor_(anchor), ready_(std::move(ready)), known_(out.given) {}

  Value at(const Node* node, const Index& index) {
    if (node == out_.group.anchor) return anchor_;
    if (node->is(Family::view)) return at(node->operands[0], source_index(*node, index));
    const auto same = [&](const Known& known) { return known.node == node && known.index == index; };
    if (const auto found = std::ranges::find_if(known_, same); found != known_.end()) return found->value;
    const Value value = compute(*node, index);
    known_.push_back({node, index, value});
    return value;
  }

  void store_root(const Node& root, const Index& index) {
    const Value value = at(root.operands.back(), index);
    at_destination(root, index, [&](const Buffer& buffer, const Sym& offset) {
      if (root.op != Prim::update || !root.accumulates()) return out_.write(buffer, offset, value);
      out_.accumulate(buffer, offset, value, root.combine());
    });
  }

  void at_destination(const Node& root, Index place, FunctionRef<void(const Buffer&, const Sym&)> body) {
    if (root.op == Prim::copy) return body(out_.buffer_of(&root), offset_of(place, root.strides()));
    const Node* link = root.operands[1];
    Mask in_range;
    for (; link->op != Prim::input; link = link->operands[0])
      place = link->op == Prim::gather ? gathered_index(*link, place, in_range) : source_index(*link, place);
    const auto visit = [&] { body(out_.buffer_of(link), offset_of(place, strides_of(*link))); };
    in_range ? out_.with_lanes(*in_range, visit) : visit();
  }

 private:
  Value compute(const Node& node, const Index& index) {
    switch (node.op) {
      case Prim::input:
        return out_.read(out_.buffer_of(&node), offset_of(index, strides_of(node)));
      case Prim::iota:
        return cast(out_.position_of(index[0]), DType::i64);
      case Prim::full:
        if (std::holds_alternative<double>(node.value()))
          return out_.number(std::get<double>(node.value()), node.type.dtype);
        return cast(out_.value_of(std::get<Sym>(node.value())), node.type.dtype);
      case Prim::gather:
        return gathered(node, index);
      case Prim::concat:
        return is_pair(node) ? either_part(node, index) : concatenated(node, index, 0, node.operands.size(), 0);
      case Prim::slice_scatter:
        return overlaid(node, index);
      case Prim::from_cells:
        return value_in_cell(node, index);
      case Prim::reduce:
        return out_.statistics.at(&node)({});
      case Prim::rms_norm:
        return out_.statistics.at(&node)(at(node.operands[0], index));
      case Prim::check_index:
        return checked(node, at(node.operands[0], index));
      default:
        break;
    }
    require(node.is(Family::elementwise), "there is no kernel for {}", node.traits().name);
    std::vector<Value> operands;
    for (const Node* operand : node.operands) {
      const auto found = ready_.find({&node, operands.size()});
      operands.push_back(found != ready_.end() ? found->second : at(operand, index));
    }
    if (may_fault(node)) fault_if(equal(operands[1], operands[1].like(0)));
    return apply_elementwise(node, operands);
  }

  Value value_in_cell(const Node& from_cells, const Index& index) {
    const int cell = from_cells.cell_size();
    const Location first = locate(from_cells.operands[0], {index[0], index[1] / cell * words_in_cell(cell)});
    const Buffer& words = out_.buffer_of(first.base);
    const Value byte =
        out_.read({words.base, from_cells.weight_zero() == 0 ? DType::u8 : DType::i8, words.never_changes},
                  first.offset * 4 + index[1] % cell);
    return cast(byte, DType::f32) * out_.read({words.base, DType::f32, words.never_changes}, first.offset + cell / 4);
  }

  void fault_if(Value condition) {
    out_.rarely(any(out_.if_active(condition, condition.like(0))),
                [&] { store(out_.fault_, out_.integer(1, DType::i32)); });
  }

  Value checked(const Node& check, Value position) {
    const Value size = out_.value_of(check.size());
    if (check.wraps_negative()) position = select(position < position.like(0), position + size, position);
    // Without its sign, a negative position is a huge one.
    const Value is_bad = out_.for_gpu ? (position < position.like(0)) | (size <= position)
                                      : bitcast(size, DType::u64) <= bitcast(position, DType::u64);
    fault_if(is_bad);
    return select(is_bad, out_.integer(out_.for_gpu ? bad_index : 0), position);
  }

  /// On a GPU, `in_range` is narrowed to the lanes whose indices are.
  Index gathered_index(const Node& gather, const Index& index, Mask& in_range) {
    Index source;
    for (const Sym& size : gather.operands[0]->sizes()) {
      const Node* positions = gather.operands[source.size() + 1];
      // As an expression in the loop counters, an index takes part in simplifying the offset.
      if (const std::optional<Sym> expression = index_value(*positions, index)) {
        source.push_back(*expression);
        continue;
      }
      const Value position = at(positions, index);
      source.push_back(out_.bind(position, size));
      if (!out_.for_gpu) continue;
      const Value fits = (position.like(0) <= position) & (position < out_.value_of(size));
      in_range = in_range ? *in_range & fits : fits;
    }
    return source;
  }

  Value gathered(const Node& gather, const Index& index) {
    Mask in_range;
    const Index source = gathered_index(gather, index, in_range);
    const auto element = [&] { return at(gather.operands[0], source); };
    if (!in_range && resamples(gather)) {
      Value value;
      out_.with_near_lanes([&] { value = element(); });
      return value;
    }
    if (!in_range) return element();
    return choose(*in_range, gather.type.dtype, element, [&] { return out_.number(0, gather.type.dtype); });
  }

  /// Each side is evaluated only where it is chosen, since elsewhere its index is out of range.
  Value choose(Value condition, DType dtype, FunctionRef<Value()> if_true, FunctionRef<Value()> if_false,
               bool has_many_sides = false) {
    const Instruction& decision = out_.instruction(condition);
    if (decision.op == Op::constant) return decision.integer != 0 ? if_true() : if_false();
    const size_t known_outside = known_.size();
    const auto take = [&](FunctionRef<Value()> side) {
      const Value value = side();
      known_.resize(known_outside);
      return value;
    };
    // Under masks, a GPU thread has the loads of both sides, and those around them, under way together.
    if (condition.lanes() == 1 && (!out_.for_gpu || has_many_sides)) {
      const Variable result(splat(out_.number(0, dtype), out_.lanes()));
      out_.branch(condition, [&] { result.set(take(if_true)); }, [&] { result.set(take(if_false)); });
      return result.get();
    }
    Value chosen;
    out_.with_lanes(condition, [&] { chosen = take(if_true); });
    out_.with_lanes(!condition, [&] { chosen = select(condition, chosen, take(if_false)); });
    return chosen;
  }

  /// Both parts are in range wherever one is, so a vector computes them without masks, and they share their operands.
  Value either_part(const Node& pair, Index index) {
    const Value is_first = out_.is_less(std::exchange(index.back(), 0), 1);
    const auto first = [&] { return at(pair.operands[0], index); };
    const auto second = [&] { return at(pair.operands[1], index); };
    if (is_first.lanes() == 1) return choose(is_first, pair.type.dtype, first, second);
    const Value value = first();
    return select(is_first, value, second());
  }

  /// A binary search among the parts from `first` up to `last`, which begin at `start`.
  Value concatenated(const Node& concat, Index index, size_t first, size_t last, const Sym& start) {
    const int dim = concat.dim();
    if (last - first == 1) {
      index[dim] = index[dim] - start;
      return at(concat.operands[first], index);
    }
    const size_t middle = (first + last) / 2;
    Sym boundary = start;
    for (size_t part = first; part < middle; ++part) boundary = boundary + concat.operands[part]->sizes()[dim];
    const auto lower = [&] { return concatenated(concat, index, first, middle, start); };
    const auto upper = [&] { return concatenated(concat, index, middle, last, boundary); };
    const Value is_lower = out_.is_less(index[dim], boundary);
    const DType dtype = concat.type.dtype;
    if (out_.for_gpu || is_lower.lanes() == 1 || concat.sizes()[dim].hint() < shortest_skipping_concat)
      return choose(is_lower, dtype, lower, upper, last - first > 2);
    return choose(
        is_lower, dtype, [&] { return unless_inactive(dtype, lower); }, [&] { return unless_inactive(dtype, upper); });
  }

  Value unless_inactive(DType dtype, FunctionRef<Value()> compute) {
    return choose(any(*out_.mask()), dtype, compute, [&] { return out_.number(0, dtype); });
  }

  Value overlaid(const Node& scatter, const Index& index) {
    const int dim = scatter.dim();
    const Sym distance = index[dim] - scatter.start();
    Index inner = index;
    inner[dim] = distance / scatter.step();
    Value inside = out_.is_less(-1, distance) & out_.is_less(inner[dim], scatter.operands[1]->sizes()[dim]);
    if (scatter.step() != 1) inside = inside & out_.is_less(distance % scatter.step(), 1);
    return choose(
        inside, scatter.type.dtype, [&] { return at(scatter.operands[1], inner); },
        [&] { return at(scatter.operands[0], index); });
  }

  Evaluator& out_;
  Value anchor_;
  const SideValues ready_;
  std::vector<Known> known_;
};

Evaluator::Evaluator(std::string name, const Group& group, const Target& target)
    : Loops(std::move(name), target), group(group), settled_(group.settled) {
  std::unordered_set<const Node*> after_anchor{group.anchor};
  for (const auto& node : group.graph.nodes) {
    if (node->op != Prim::input && std::ranges::all_of(node->operands, [&](const Node* x) { return is_settled(x); }))
      settled_.insert(node.get());
    if (std::ranges::none_of(node->operands, [&](const Node* operand) { return after_anchor.contains(operand); }))
      continue;
    after_anchor.insert(node.get());
    epilogue_.push_back(node.get());
  }
}

void Evaluator::attach_buffers(FunctionRef<Value(int)> base) {
  for (const auto& node : group.graph.nodes) {
    if (node->op != Prim::input && node->op != Prim::copy) continue;
    const bool written = node->op == Prim::copy || std::ranges::any_of(group.graph.outputs, [&](const Node* root) {
                           return root->op == Prim::update && root->operands[0] == node.get();
                         });
    // A GPU kernel may start while the one before it still writes.
    const bool never_changes = for_gpu ? group.settled.contains(node.get()) : !written;
    const Value address = base(static_cast<int>(buffers_.size()));
    buffers_[node.get()] = {address, node->type.dtype, never_changes};
    if (!for_gpu) spans_[address.id] = span_of(node->sizes(), node->strides());
  }
}

Value Evaluator::evaluate(const Node* node, const Index& index) { return Evaluation(*this).at(node, index); }
void Evaluator::store_root(const Index& index) { store_output(group.root(), index); }

void Evaluator::store_output(const Node& root, const Index& index) { Evaluation(*this).store_root(root, index); }

void Evaluator::at_destination(const Node& root, const Index& index,
                               FunctionRef<void(const Buffer&, const Sym&)> body) {
  Evaluation(*this).at_destination(root, index, body);
}

void Evaluator::store_anchor(const Index& index, Value value, const SideValues& ready) {
  // A probe, or the prefetcher, still learns what the epilogue reads.
  if (group.cells() != nullptr) return void(before_cells(index, value));
  Evaluation(*this, value, ready).store_root(group.root(), root_index(index));
}

Value Evaluator::before_cells(const Index& index, Value value) {
  return cast(Evaluation(*this, value).at(group.cells()->operands[0], root_index(index)), DType::f32);
}

void Evaluator::evaluate_sides(const Index& anchor_index, bool settled, SideValues& ready) {
  Evaluation evaluation(*this);
  Index index = anchor_index;
  for (const Node* node : epilogue_) {
    if (node->is(Family::view)) index = through(*node, index);
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const Node* side = node->operands[i];
      if (side != group.anchor && std::ranges::count(epilogue_, side) == 0 && is_settled(side) == settled)
        ready[{node, i}] = evaluation.at(side, index);
    }
  }
}

Sym Evaluator::result_offset(const Index& index) const {
  return offset_of(root_index(index), strides_of(group.root()));
}

Index Evaluator::root_index(Index index) const {
  for (const Node* node : epilogue_)
    if (node->is(Family::view)) index = through(*node, index);
  return index;
}

}  // namespace fusee::kernel
