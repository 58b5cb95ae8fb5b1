#include "dispatch/control_flow.h"

#include <algorithm>

#include "core/size_ids.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/control_flow_state.h"
#include "dispatch/functionalize.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

using Nodes = std::vector<Node*>;

ControlFlow& flow() {
  ControlFlow* state = traced_control_flow();
  require<Unsupported>(state != nullptr, "it depends on data, which only a whole graph can");
  return *state;
}

Nodes nodes_of(const Tensors& tensors) {
  Nodes nodes;
  for (const Tensor& tensor : tensors) nodes.push_back(read(tensor));
  return nodes;
}

/// Each is complex if its counterpart in `like` is.
Tensors tensors_of(const Nodes& nodes, const Tensors& like) {
  Tensors tensors;
  for (Node* node : nodes) tensors.push_back(from_pairs(traced_tensor(node), like.at(tensors.size()).dtype()));
  return tensors;
}

Tensors present_values(const Tensors& tensors) { return tensors_of(nodes_of(tensors), tensors); }

Nodes add_for_each(Prim op, const Nodes& operands, const Attributes& attributes = {}) {
  Nodes added;
  for (Node* operand : operands) added.push_back(traced_graph().add(op, {operand}, attributes));
  return added;
}

/// What one side of a branch gives, and what it has left in the storages from outside that it wrote.
struct Side {
  Tensors results;
  std::vector<std::pair<std::shared_ptr<Storage>, Node*>> written;

  Node* contents_of(const std::shared_ptr<Storage>& storage) const {
    const auto found = std::ranges::find(written, storage, &decltype(written)::value_type::first);
    return found != written.end() ? found->second : storage->contents;
  }
};

/// Undoes the side's writes, which the other side must not see.
Side record_side(FunctionRef<Tensors()> body) {
  const ControlFlow::Body scope(flow());
  Side side{present_values(body())};
  for (const auto& [storage, before] : scope.writes) {
    side.written.emplace_back(storage, std::exchange(storage->contents, before));
    ++storage->writes;
  }
  return side;
}

/// A size that differs between the sides becomes a number from data.
Node* merge(Node* a, Node* b, std::vector<std::array<Sym, 3>>& merged_sizes) {
  require<Unsupported>(a->type.dtype == b->type.dtype && a->rank() == b->rank(),
                       "one branch gives {}, and the other {}", a->type.str(), b->type.str());
  Graph& graph = traced_graph();
  Shape sizes = a->sizes();
  for (int dim = 0; dim < a->rank(); ++dim) {
    const Sym& first = a->sizes()[dim];
    const Sym& second = b->sizes()[dim];
    if (first == second) continue;
    auto found = std::ranges::find_if(merged_sizes, [&](const auto& it) { return it[0] == first && it[1] == second; });
    if (found == merged_sizes.end()) {
      const auto scalar = [&](const Sym& size) { return graph.add(Prim::full, {}, {DType::i64, Shape(), size}); };
      Node* size = graph.add(Prim::merge, {scalar(first), scalar(second)}, {Shape()});
      const Expectation expected{std::max<int64_t>({first.hint(), second.hint(), 2}), 0};
      found = merged_sizes.insert(found, {first, second, read_number(traced_tensor(size), expected)});
    }
    sizes[dim] = (*found)[2];
  }
  return graph.add(Prim::merge, {a, b}, {sizes});
}

void end_loop(const Nodes& carried, const Nodes& next) {
  require(carried.size() == next.size(), "a loop's body gives {} values for {}", next.size(), carried.size());
  for (size_t i = 0; i < carried.size(); ++i) {
    require<Unsupported>(carried[i]->type.dtype == next[i]->type.dtype &&
                             std::ranges::equal(carried[i]->sizes(), next[i]->sizes(), assume_equal),
                         "a loop's body turns {} into {}", carried[i]->type.str(), next[i]->type.str());
    traced_graph().add(Prim::carry, {carried[i], next[i]});
  }
  traced_graph().add(Prim::end, {});
}

/// Returns the carried values. A storage from outside that the body writes has to be carried too, which shows only once
/// the body is recorded. It is then recorded again.
Nodes record_loop(const Attributes& attributes, const Nodes& initial,
                  FunctionRef<Nodes(const Nodes& carried, const ControlFlow::Body& scope)> body) {
  Graph& graph = traced_graph();
  std::vector<ControlFlow::Write> written;
  for (;;) {
    const size_t first = graph.nodes.size();
    graph.add(Prim::loop, {}, attributes);
    std::optional<ControlFlow::Body> scope(std::in_place, flow());
    const Nodes own = add_for_each(Prim::carried, initial);
    Nodes carried = own;
    for (const auto& [storage, before] : written)
      Alias{storage}.write(carried.emplace_back(graph.add(Prim::carried, {before})));
    Nodes next = body(own, *scope);
    const size_t known = std::exchange(written, scope->writes).size();
    for (const auto& [storage, before] : written) {
      next.push_back(std::exchange(storage->contents, before));
      ++storage->writes;
    }
    if (written.size() > known) {
      flow().discard_from(first);
      continue;
    }
    end_loop(carried, next);
    scope.reset();
    for (size_t i = 0; i < known; ++i) Alias{written[i].storage}.write(carried[own.size() + i]);
    return own;
  }
}

}  // namespace

Sym read_number(const Tensor& number, const Expectation& expected) {
  Graph& graph = traced_graph();
  Node* value = read(number);
  if (value->op == Prim::full && value->type.dtype == DType::i64 && !expected.lowest)
    return std::get<Sym>(value->value());
  if (value->type.dtype != DType::i64) value = graph.add(Prim::cast, {value}, {DType::i64});
  const Sym size = flow().add_number(expected.lowest, expected.guess);
  graph.add(Prim::read, {graph.reshape(value, {})}, {size});
  if (!expected.problem.empty()) flow().add_check(size - expected.lowest.value(), expected.problem);
  return size;
}

Sym read_number(const Tensor& source, std::string_view topic, const Expectation& expected,
                FunctionRef<Tensor()> compute) {
  const Node* node = read(source);
  // A complex tensor has the same node as its pairs of reals.
  const std::string question = fmt::format("{} of {}", topic, name_of(source.dtype()));
  if (const std::optional<Sym> known = flow().number_of(node, question)) return *known;
  const Sym number = read_number(compute(), expected);
  flow().remember(node, question, number);
  return number;
}

bool depends_on_data(const Sym& size) {
  const ControlFlow* state = traced_control_flow();
  return state != nullptr && state->depends_on_data(size);
}

bool is_known_at_most(const Sym& a, const Sym& b) {
  return proves_at_most(a, b) || (depends_on_data(b - a) && flow().is_established(b - a));
}

void assert_that(const Sym& margin, const std::string& problem) {
  if (is_known_at_most(0, margin) || flow().is_waived(margin)) return;
  if (!depends_on_data(margin)) {
    // In a body that may never run, the failure has to wait.
    if (flow().region() != 0) return flow().add_check(margin, problem);
    return require(assume_at_most(0, margin), "{}", problem);
  }
  if (margin.hint() < 0) {
    flow().note_refusal({margin});
    fail("{}", problem);
  }
  flow().add_check(margin, problem);
}

void waive_assertion(const Sym& margin) { flow().waive(margin); }

void prefer(const Shape& margins) {
  const auto is_broken = [](const Sym& margin) { return margin.hint() < 0 && depends_on_data(margin); };
  if (std::ranges::any_of(margins, is_broken) && flow().can_prefer(margins)) fail("it would suit other numbers better");
}

Tensors branch(const Sym& margin, FunctionRef<Tensors()> if_true, FunctionRef<Tensors()> if_false) {
  if (!depends_on_data(margin)) return present_values(is_at_most(0, margin) ? if_true() : if_false());
  Graph& graph = traced_graph();
  const auto origin = graph.origin;
  graph.add(Prim::branch, {}, {margin});
  const Side first = record_side(if_true);
  graph.add(Prim::otherwise, {});
  const Side second = record_side(if_false);
  graph.origin = origin;
  graph.add(Prim::end, {});

  require(first.results.size() == second.results.size(), "one branch gives {} values, and the other {}",
          first.results.size(), second.results.size());
  std::vector<std::array<Sym, 3>> merged_sizes;
  Nodes results;
  for (size_t i = 0; i < first.results.size(); ++i)
    results.push_back(merge(first.results[i].node, second.results[i].node, merged_sizes));
  std::vector<std::shared_ptr<Storage>> storages;
  for (const Side* side : {&first, &second})
    for (const auto& [storage, contents] : side->written)
      if (std::ranges::count(storages, storage) == 0) storages.push_back(storage);
  for (const std::shared_ptr<Storage>& storage : storages) {
    const Shape& sizes = storage->contents->sizes();
    Alias{storage}.write(graph.add(Prim::merge, {first.contents_of(storage), second.contents_of(storage)}, {sizes}));
  }
  return tensors_of(results, first.results);
}

Tensors loop_while(const Tensors& initial, FunctionRef<Sym(const Tensors&)> goes_on,
                   FunctionRef<Tensors(const Tensors&)> step) {
  const auto body = [&](const Nodes& carried, const ControlFlow::Body& scope) {
    const int writes = scope.write_count;
    traced_graph().add(Prim::exit_unless, {}, {goes_on(tensors_of(carried, initial))});
    require<Unsupported>(scope.write_count == writes, "a loop's condition writes to a tensor from outside it");
    return nodes_of(step(tensors_of(carried, initial)));
  };
  return tensors_of(record_loop({Sym(INT64_MAX), false}, nodes_of(initial), body), initial);
}

ScanResults scan(const Sym& count, const Tensors& initial, const Tensors& sequences, bool reverses,
                 FunctionRef<ScanResults(const Tensors& carried, const Tensors& rows)> step) {
  const Nodes wholes = nodes_of(sequences);
  for (const Node* whole : wholes)
    require(whole->rank() > 0 && assume_equal(whole->sizes()[0], count), "the sequences of a scan differ in length");
  const int first_inner_size = static_cast<int>(traced_graph().sizes.size());
  ScanResults results;
  Nodes outputs;
  const Nodes carried = record_loop({count, reverses}, nodes_of(initial), [&](const Nodes& before, const auto&) {
    results = step(tensors_of(before, initial), tensors_of(add_for_each(Prim::element, wholes), sequences));
    outputs = nodes_of(results.outputs);
    return nodes_of(results.carried);
  });
  for (const Node* output : outputs) {
    const std::set<int> ids = size_ids(output->sizes());
    require<Unsupported>(ids.lower_bound(first_inner_size) == ids.end(),
                         "a scan's iterations give results of different sizes");
  }
  return {tensors_of(carried, initial), tensors_of(add_for_each(Prim::stack, outputs, {count}), results.outputs)};
}

}  // namespace fusee
