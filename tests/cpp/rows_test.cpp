#include <gtest/gtest.h>

#include "graph/text.h"
#include "graph_checks.h"
#include "passes/rows/axes.h"
#include "passes/rows/skip_dead_rows.h"

namespace fusee {
namespace {

const std::string layer = R"(size s0 >= 2 hint 3 size s1 >= 2 hint 6
  %x = input(f32, [s0, s1, 4], [4*s1, 4, 1]) %w = input(f32, [4, 5], [5, 1]) )";
const std::string product = "%r = reshape(%x; [s0*s1, 4]) %m = matmul(%r, %w) %y = reshape(%m; [s0, s1, 5]) ";

TEST(Axes, FollowTokensThroughMergedDimensions) {
  const Graph graph = parse_graph(layer + R"(%h = reshape(%x; [s0, s1, 2, 2]) %p = permute(%h; [0, 2, 1, 3])
    %f = reshape(%p; [2*s0, s1, 2]) %g = reshape(%f; [2*s0*s1, 2]) return)");
  const Shape& sizes = graph.nodes[0]->sizes();
  Axes axes{axis_at(sizes, 0), axis_at(sizes, 1)};
  for (const auto& node : std::span(graph.nodes).subspan(2)) axes = result_axes(*node, 0, axes).value_or(Axes{});
  EXPECT_EQ(axes, (Axes{Axis{0, 2 * sizes[1], sizes[0]}, Axis{0, 1, sizes[1]}}));
  EXPECT_EQ(split_shape(graph.nodes.back()->sizes(), axes).sizes, (Shape{sizes[0], 2, sizes[1], 2}));
}

TEST(Axes, EndAtAReshapeThatMixesThem) {
  const Graph graph = parse_graph("%x = input(f32, [2, 6], [6, 1]) %r = reshape(%x; [3, 4]) return");
  EXPECT_FALSE(result_axes(*graph.nodes[1], 0, {.token = axis_at({2, 6}, 1)}));
}

TEST(SkipDeadRows, TakesTheRowsBeforeTheProduct) {
  expect_rewrite(skip_dead_rows, layer + product + "%s = slice(%y; 1, 0, 1, 1) %o = copy(%s; [5, 5, 1]) return %o",
                 layer + R"(%a = reshape(%x; [1, s0, s1, 4]) %s = slice(%a; 2, 0, 1, 1) %b = reshape(%s; [s0, 1, 4])
                   %r = reshape(%b; [s0, 4]) %m = matmul(%r, %w) %y = reshape(%m; [s0, 1, 5])
                   %o = copy(%y; [5, 5, 1]) return %o)",
                 1e-6);
}

TEST(SkipDeadRows, KeepsRowsThatOthersNeed) {
  expect_unchanged(skip_dead_rows, layer + product + R"(%s = slice(%y; 1, 0, 1, 1) %o = copy(%s; [5, 5, 1])
    %all = copy(%m; [5, 1]) return %o, %all)");
  expect_unchanged(skip_dead_rows, layer + product + R"(%n = softmax(%y; [1], false) %s = slice(%n; 1, 0, 1, 1)
    %o = copy(%s; [5, 5, 1]) return %o)");
}

}  // namespace
}  // namespace fusee
