#include "compile/recipes.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "graph/text.h"
#include "graph_checks.h"
#include "passes/freeze/slice_recipe.h"
#include "runtime/footprint.h"

namespace fusee {
namespace {

/// Expects positions 1 and 2 of the first dimension to be those of the whole, and gives the sliced graph.
Graph expect_same_slice(const std::string& text) {
  const Graph whole = runnable_graph(text);
  Graph sliced = slice_recipe(whole, 2);
  verify(sliced);
  const Executable executable(compile(parse_graph(to_text(sliced)), {}));
  const std::vector<double> part = run_seeded(sliced, {1, 2}, [&](const Call& call) { executable.run(call); })[0];
  const std::vector<double> all = run_graph(runnable_graph(text))[0];
  const int64_t row = std::ssize(all) / whole.outputs[0]->sizes()[0].constant();
  expect_same_values({part}, {{all.begin() + row, all.begin() + 3 * row}}, 1e-6);
  return sliced;
}

bool computes_only_parts(const Graph& sliced) {
  return std::ranges::all_of(sliced.nodes, [](const auto& node) {
    return viewed(node.get())->is(Family::source) || !product(node->sizes()).is_constant();
  });
}

TEST(SliceRecipe, PassesThroughViewsReductionsAndProducts) {
  EXPECT_TRUE(computes_only_parts(expect_same_slice(R"(
    %0 = input(; f32, [12, 8], [8, 1])
    %1 = input(; f32, [8, 8], [8, 1])
    %2 = matmul(%0, %1)
    %3 = reshape(%2; [4, 3, 8])
    %4 = permute(%3; [2, 0, 1])
    %5 = reduce(%4; [0], "max")
    %6 = expand(%5; [8, 4, 3])
    %7 = sub(%4, %6)
    %8 = concat(%7, %5; 0)
    %9 = permute(%8; [1, 0, 2])
    return %9)")));
}

TEST(SliceRecipe, PassesThroughAPickAmongTrials) {
  EXPECT_TRUE(computes_only_parts(expect_same_slice(R"(
    %0 = input(; f32, [4, 5], [5, 1])
    %1 = exp(%0)
    %2 = reduce(%0; [1], "argmin")
    %3 = iota(; 4)
    %4 = reshape(%3; [4, 1])
    %5 = gather(%1, %4, %2)
    return %5)")));
}

TEST(SliceRecipe, KeepsWholeWhatMixesThePositions) {
  EXPECT_FALSE(computes_only_parts(expect_same_slice(R"(
    %0 = input(; f32, [2, 6], [6, 1])
    %1 = concat(%0, %0; 0)
    %2 = softmax(%1; [0], false)
    %3 = reshape(%2; [3, 8])
    %4 = exp(%3)
    return %4)")));
}

TEST(Recipes, TheTemporariesOfALargeOneStaySmall) {
  const Recipe recipe = compile_recipes({to_text(runnable_graph(R"(
    %0 = input(; f32, [100001, 1024], [1024, 1])
    %1 = copy(%0; [1, 100001])
    %2 = reduce(%1; [1], "max")
    return %2)"))},
                                        {})[0];
  int64_t next = 0;
  for (const Recipe::Run& run : recipe.runs) {
    EXPECT_EQ(run.sizes[0], next);
    EXPECT_EQ(run.offsets[0], 4 * next);
    EXPECT_LT(footprint_of(recipe.program, run.sizes).arena, 16 << 20);
    next += run.sizes[1];
  }
  EXPECT_EQ(next, 100001);
}

}  // namespace
}  // namespace fusee
