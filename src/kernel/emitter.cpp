#include "kernel/emitter.h"

#include <algorithm>

#include "core/error.h"
#include "graph/index_values.h"
#include "kernel/fusion.h"
#include "kernel/math.h"
#include "kernel/placement.h"

namespace fusee::kernel {
namespace {

constexpr int64_t cache_line = 64;

}  // namespace

/// The values of nodes within one loop body, each computed once.
class Emitter::Evaluation {
 public:
  explicit Evaluation(Emitter& emitter, Value anchor = {}) : out_(emitter), anchor_(anchor) {}

  Value at(const Node* node, const Index& index) {
    if (node == out_.group.anchor) return anchor_;
    if (node->is(Family::view)) return at(node->operands[0], source_index(*node, index));
    const auto same = [&](const Known& known) { return known.node == node && known.index == index; };
    if (const auto found = std::ranges::find_if(known_, same); found != known_.end()) return found->value;
    const Value value = compute(*node, index);
    known_.push_back({node, index, value});
    return value;
  }

  void store_root(const Index& index) {
    const Node& root = out_.group.root();
    if (root.op == Prim::copy)
      return out_.write(out_.buffer_of(&root), offset_of(index, root.shape(0)), at(root.operands[0], index));
    const Node* link = root.operands[1];
    Index place = index;
    for (; link->op != Prim::input; link = link->operands[0])
      place = link->op == Prim::gather ? gathered_index(*link, place) : source_index(*link, place);
    const Value value = at(root.operands[2], index);
    const Sym offset = offset_of(place, strides_of(*link));
    root.flag(0) ? out_.accumulate(out_.buffer_of(link), offset, value)
                 : out_.write(out_.buffer_of(link), offset, value);
  }

 private:
  struct Known {
    const Node* node;
    Index index;
    Value value;
  };

  Value compute(const Node& node, const Index& index) {
    switch (node.op) {
      case Prim::input:
        return out_.read(out_.buffer_of(&node), offset_of(index, strides_of(node)));
      case Prim::iota:
        return out_.value_of(index[0]);
      case Prim::full:
        if (std::holds_alternative<double>(node.attributes[2])) return out_.number(node.real(2), node.type.dtype);
        return cast(out_.value_of(node.sym(2)), node.type.dtype);
      case Prim::gather:
        return at(node.operands[0], gathered_index(node, index));
      case Prim::concat:
        return concatenated(node, index, 0, node.operands.size(), 0);
      case Prim::slice_scatter:
        return overlaid(node, index);
      case Prim::check_index:
        return checked(node, at(node.operands[0], index));
      default:
        break;
    }
    require(node.is(Family::elementwise), "there is no kernel for {}", node.traits().name);
    std::vector<Value> operands;
    for (const Node* operand : node.operands) operands.push_back(at(operand, index));
    if (may_fault(node)) fault_if(equal(operands[1], operands[1].like(0)));
    return apply_elementwise(node, operands);
  }

  void fault_if(Value condition) {
    out_.branch(any(out_.if_active(condition, condition.like(0))),
                [&] { store(out_.fault_, out_.integer(1, DType::i32)); });
  }

  Value checked(const Node& check, Value position) {
    const Value size = out_.value_of(check.sym(0));
    if (check.flag(1)) position = select(position < position.like(0), position + size, position);
    fault_if((position < position.like(0)) | (size <= position));
    return position;
  }

  Index gathered_index(const Node& gather, const Index& index) {
    Index source;
    for (const Sym& size : gather.operands[0]->sizes()) {
      const Node* positions = gather.operands[source.size() + 1];
      // As an expression in the loop counters, an index takes part in simplifying the offset.
      const std::optional<Sym> expression = index_value(*positions, index);
      source.push_back(expression ? *expression : out_.bind(at(positions, index), size));
    }
    return source;
  }

  /// Each side is evaluated only where it is chosen, since elsewhere its index is out of range.
  Value choose(Value condition, DType dtype, FunctionRef<Value()> if_true, FunctionRef<Value()> if_false) {
    const Instruction& decision = out_.instruction(condition);
    if (decision.op == Op::constant) return decision.integer != 0 ? if_true() : if_false();
    const Variable result(splat(out_.number(0, dtype), out_.lanes()));
    const size_t known_outside = known_.size();
    const auto take = [&](FunctionRef<Value()> side) {
      const Value value = side();
      known_.resize(known_outside);
      return value;
    };
    if (condition.lanes() == 1) {
      out_.branch(condition, [&] { result.set(take(if_true)); }, [&] { result.set(take(if_false)); });
    } else {
      out_.with_lanes(condition, [&] { result.set(take(if_true)); });
      out_.with_lanes(!condition, [&] { result.set(select(condition, result.get(), take(if_false))); });
    }
    return result.get();
  }

  /// A binary search among the parts from `first` up to `last`, which begin at `start`.
  Value concatenated(const Node& concat, Index index, size_t first, size_t last, const Sym& start) {
    const int dim = concat.dim(0);
    if (last - first == 1) {
      index[dim] = index[dim] - start;
      return at(concat.operands[first], index);
    }
    const size_t middle = (first + last) / 2;
    Sym boundary = start;
    for (size_t part = first; part < middle; ++part) boundary = boundary + concat.operands[part]->sizes()[dim];
    return choose(
        out_.is_less(index[dim], boundary), concat.type.dtype,
        [&] { return concatenated(concat, index, first, middle, start); },
        [&] { return concatenated(concat, index, middle, last, boundary); });
  }

  Value overlaid(const Node& scatter, const Index& index) {
    const int dim = scatter.dim(0);
    const Sym distance = index[dim] - scatter.sym(1);
    Index inner = index;
    inner[dim] = distance / scatter.sym(2);
    Value inside = out_.is_less(-1, distance) & out_.is_less(inner[dim], scatter.operands[1]->sizes()[dim]);
    if (scatter.sym(2) != 1) inside = inside & out_.is_less(distance % scatter.sym(2), 1);
    return choose(
        inside, scatter.type.dtype, [&] { return at(scatter.operands[1], inner); },
        [&] { return at(scatter.operands[0], index); });
  }

  Emitter& out_;
  Value anchor_;
  std::vector<Known> known_;
};

Emitter::Emitter(std::string name, const Group& group, const Target& target, Subroutines& subroutines)
    : Loops(std::move(name), target), group(group), subroutines(subroutines), scratch_bytes_(cache_line) {
  const Value buffers = parameter(pointer_type);
  const Value sizes = parameter(pointer_type);
  task_ = parameter();
  scratch_ = parameter(pointer_type);
  fault_ = parameter(pointer_type);
  readable_ = buffers;
  while (sizes_.size() < group.graph.sizes.size())
    sizes_.push_back(load(advance(sizes, std::ssize(sizes_) * 8), {}, {}, true));

  const Node& root = group.root();
  std::unordered_set<const Node*> after_anchor{group.anchor};
  for (const auto& node : group.graph.nodes) {
    if (node->op == Prim::input || node->op == Prim::copy) {
      const bool written = node.get() == (root.op == Prim::update ? root.operands[0] : &root);
      const Value base = load(advance(buffers, std::ssize(buffers_) * 8), pointer_type, {}, true);
      buffers_[node.get()] = {base, node->type.dtype, !written};
    }
    if (std::ranges::none_of(node->operands, [&](const Node* operand) { return after_anchor.contains(operand); }))
      continue;
    after_anchor.insert(node.get());
    if (node->is(Family::view)) epilogue_views_.push_back(node.get());
  }
}

Index Emitter::task_in(const Shape& grid) {
  task_count_ = product(grid);
  return place_in(grid, task_);
}

Index Emitter::place_in(const Shape& grid, Value task) {
  Index place = unflatten(bind(task, product(grid)), grid);
  for (size_t dim = 0; dim < grid.size(); ++dim) place[dim] = bind(value_of(place[dim]), grid[dim]);
  return place;
}

Buffer Emitter::scratch(DType dtype, const Sym& elements) {
  const Buffer buffer{advance(scratch_, value_of(scratch_bytes_)), dtype};
  scratch_bytes_ = scratch_bytes_ + round_up(elements * byte_size(dtype), cache_line);
  return buffer;
}

void Emitter::once_per(const Sym& key, FunctionRef<void()> prepare) {
  branch(!equal(load(scratch_, {}), value_of(key)), [&] {
    prepare();
    store(scratch_, value_of(key));
  });
}

Value Emitter::evaluate(const Node* node, const Index& index) { return Evaluation(*this).at(node, index); }
void Emitter::store_root(const Index& index) { Evaluation(*this).store_root(index); }
void Emitter::store_anchor(const Index& index, Value value) { Evaluation(*this, value).store_root(root_index(index)); }
Sym Emitter::result_offset(const Index& index) const { return offset_of(root_index(index), strides_of(group.root())); }

Index Emitter::root_index(Index index) const {
  for (const Node* view : epilogue_views_)
    index = view->op == Prim::permute ? pick(index, view->dims(0))
                                      : reshape_index(index, view->operands[0]->sizes(), view->sizes());
  return index;
}

void Nest::place(const Index& counters, const Shape& sizes, Index& index) const {
  for (size_t level = 0; level < loops.size(); ++level) {
    const Index positions = unflatten(counters[level], pick(sizes, loops[level]));
    for (size_t i = 0; i < positions.size(); ++i) index[loops[level][i]] = positions[i];
  }
}

Probe::Probe(const Emitter& emitter, const Shape& sizes, FunctionRef<void(Emitter&, const Index&)> body)
    : sizes_(sizes) {
  Emitter trial("trial", emitter.group, emitter.target, emitter.subroutines);
  for (const Sym& size : sizes) index_.push_back(trial.bind(trial.integer(0), size));
  body(trial, index_);
  expressions_ = trial.expressions();
}

bool Probe::is_contiguous_along(int dim) const {
  return std::ranges::all_of(expressions_, [&](const Sym& expression) {
    const std::optional<Sym> step = slope(expression, index_[dim]);
    return step == Sym(0) || step == Sym(1);
  });
}

bool Probe::depends_on(int dim) const {
  return std::ranges::any_of(expressions_, [&](const Sym& expression) { return mentions(expression, index_[dim]); });
}

Nest Probe::nest(const Dims& order) const {
  const auto continues = [&](int outer, int inner) {
    return std::ranges::all_of(expressions_, [&](const Sym& expression) {
      const std::optional<Sym> step = slope(expression, index_[inner]);
      return step && slope(expression, index_[outer]) == *step * sizes_[inner];
    });
  };
  Nest nest;
  for (int dim : order) {
    if (sizes_[dim] == 1) continue;
    if (nest.loops.empty() || !continues(nest.loops.back().back(), dim)) nest.loops.emplace_back();
    nest.loops.back().push_back(dim);
  }
  if (nest.loops.empty()) nest.loops.emplace_back();
  for (const Dims& dims : nest.loops) nest.extents.push_back(product(pick(sizes_, dims)));
  return nest;
}

}  // namespace fusee::kernel
