#include "passes/simplify/reinplace.h"

#include <gtest/gtest.h>

#include <random>

#include "graph/text.h"
#include "graph_checks.h"

namespace fusee {
namespace {

const std::string inputs = "%x = input(f32, [4, 8], [8, 1]) %row = input(f32, [1, 8], [8, 1]) ";

TEST(Reinplace, WritesOneRowAndReadsItInPlace) {
  expect_rewrite(
      reinplace,
      inputs +
          "%new = slice_scatter(%x, %row; 0, 2, 1) %y = exp(%new) %u = update(%x, %x, %new; \"replace\") return %y",
      inputs + "%place = slice(%x; 0, 2, 1, 1) %u = update(%x, %place, %row; \"replace\") %y = exp(%u) return %y");
}

TEST(Reinplace, PeelsNestedViews) {
  expect_rewrite(reinplace, inputs + R"(
    %t = permute(%x; [1, 0]) %part = slice(%t; 0, 2, 4, 1) %flat = reshape(%part; [16]) %v = reshape(%row; [8])
    %flat1 = slice_scatter(%flat, %v; 0, 1, 2) %part1 = reshape(%flat1; [4, 4]) %t1 = slice_scatter(%t, %part1; 0, 2, 1)
    %new = permute(%t1; [1, 0]) %u = update(%x, %x, %new; "replace") return)",
                 inputs + R"(
    %v = reshape(%row; [8]) %t = permute(%x; [1, 0]) %part = slice(%t; 0, 2, 4, 1) %flat = reshape(%part; [16])
    %place = slice(%flat; 0, 1, 8, 2) %u = update(%x, %place, %v; "replace") return)");
}

TEST(Reinplace, ScattersThroughAGather) {
  const std::string start =
      "%x = input(f32, [4], [1]) %v = input(f32, [9], [1]) %n = input(i64, [9], [1]) %i = check_index(%n; 4, true) ";
  expect_rewrite(reinplace, start + "%new = scatter(%x, %v, %i; true) %u = update(%x, %x, %new; \"replace\") return",
                 start + "%place = gather(%x, %i) %u = update(%x, %place, %v; \"sum\") return");
}

TEST(Reinplace, WaitsForReadersOfTheOldContents) {
  const std::string start = inputs + "%v = neg(%row) %new = slice_scatter(%x, %v; 0, 2, 1) %change = sub(%new, %x) ";
  expect_rewrite(reinplace, start + "%u = update(%x, %x, %new; \"replace\") return %change",
                 start + "%place = slice(%x; 0, 2, 1, 1) %u = update(%x, %place, %v; \"replace\") return %change");
}

TEST(Reinplace, SwapsRowsByWayOfCopies) {
  expect_rewrite(reinplace, inputs + R"(
    %a = slice(%x; 0, 0, 1, 1) %b = slice(%x; 0, 1, 1, 1) %x1 = slice_scatter(%x, %b; 0, 0, 1) %x2 = slice_scatter(%x1, %a; 0, 1, 1)
    %u = update(%x, %x, %x2; "replace") return)",
                 inputs + R"(
    %a = slice(%x; 0, 0, 1, 1) %b = slice(%x; 0, 1, 1, 1) %old_b = copy(%b; [8, 1]) %old_a = copy(%a; [8, 1])
    %p = slice(%x; 0, 0, 1, 1) %u = update(%x, %p, %old_b; "replace") %q = slice(%u; 0, 1, 1, 1) %v = update(%u, %q, %old_a; "replace") return)");
}

TEST(Reinplace, HoistsAWholeWrite) {
  expect_rewrite(reinplace, inputs + "%new = neg(%x) %y = exp(%new) %u = update(%x, %x, %new; \"replace\") return %y",
                 inputs + "%new = neg(%x) %u = update(%x, %x, %new; \"replace\") %y = exp(%u) return %y");
}

TEST(Reinplace, LeavesNearMisses) {
  expect_unchanged(reinplace,
                   inputs + "%new = neg(%x) %y = mul(%new, %x) %u = update(%x, %x, %new; \"replace\") return %y");
  // Every element moves here, though only views and a scatter lead to the new contents.
  expect_unchanged(reinplace, inputs + R"(
    %x1 = slice_scatter(%x, %row; 0, 2, 1) %t = permute(%x1; [1, 0]) %new = reshape(%t; [4, 8]) %u = update(%x, %x, %new; "replace") return)");
}

/// Two inputs, written through random views with values taken from any of their versions.
class RandomMutations {
 public:
  explicit RandomMutations(unsigned seed) : random_(seed) {
    const Type type{DType::f32, {4, 4}};
    const std::vector originals{graph.input(type, {4, 1}), graph.input(type, {1, 4})};
    indices_ = graph.add(Prim::check_index, {graph.input({DType::i64, {16}}, {1})}, {Sym(4), false});
    std::vector current = versions_ = originals;
    for (int steps = 1 + below(4); steps > 0; --steps) {
      Node*& target = current[below(2)];
      versions_.push_back(target = written(target, below(4)));
      if (below(3) == 0) graph.outputs.push_back(graph.copy(value({4, 4})));
    }
    for (Node*& contents : current)
      if (viewed(contents)->op == Prim::input) contents = graph.copy(contents);
    for (size_t i = 0; i < current.size(); ++i)
      graph.add(Prim::update, {originals[i], originals[i], current[i]}, {replacing});
  }

  Graph graph;

 private:
  int below(int64_t limit) { return static_cast<int>(random_() % limit); }

  Node* part(Node* flat, const Shape& sizes) {
    const Sym count = product(sizes);
    return graph.reshape(graph.add(Prim::slice, {flat}, {Sym(0), Sym(below(17 - count.constant())), count, Sym(1)}),
                         sizes);
  }

  Node* value(const Shape& sizes) {
    Node* source = versions_[versions_.size() - 1 - below(below(2) == 0 ? 2 : std::ssize(versions_))];
    Node* taken = part(graph.reshape(source, {16}), sizes);
    return below(2) == 0 ? taken : graph.add(Prim::neg, {taken});
  }

  Node* written(Node* target, int depth) {
    const Shape& sizes = target->sizes();
    if (depth == 0) return below(2) == 0 ? value(sizes) : graph.add(Prim::add, {target, value(sizes)});
    const int kind = below(5);
    if (kind == 0) return graph.permute(written(graph.permute(target, {1, 0}), depth), {1, 0});
    if (kind == 1) return graph.reshape(written(graph.reshape(target, {sizes[1], sizes[0]}), depth), sizes);
    if (kind == 2 && sizes == Shape{4, 4})
      return graph.add(Prim::scatter, {target, value({5}), part(indices_, {5}), part(indices_, {5})}, {below(2) == 0});
    const int dim = below(2);
    const int start = below(sizes[dim].constant());
    Node* slice =
        graph.add(Prim::slice, {target}, {Sym(dim), Sym(start), Sym(1 + below(sizes[dim].constant() - start)), Sym(1)});
    return graph.add(Prim::slice_scatter, {target, written(slice, depth - 1)}, {Sym(dim), Sym(start), Sym(1)});
  }

  std::mt19937 random_;
  Node* indices_;
  std::vector<Node*> versions_;
};

TEST(Reinplace, KeepsTheValuesOfRandomMutations) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    const std::string text = to_text(RandomMutations(seed).graph);
    SCOPED_TRACE(text);
    CompileOptions options = without_passes();
    const auto expected = run_graph(parse_graph(text), options);
    options.passes.enabled["reinplace"] = true;
    expect_same_values(run_graph(parse_graph(text), options), expected, 0);
    expect_same_values(run_graph(parse_graph(text)), expected, 0);
  }
}

}  // namespace
}  // namespace fusee
