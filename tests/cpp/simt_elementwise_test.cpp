// Elementwise work, copies and updates on simulated GPUs.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "graph/text.h"
#include "graph_checks.h"
#include "passes/lower/order_additions.h"
#include "passes/simplify/remove_dead_code.h"
#include "simulation_checks.h"

namespace fusee {
namespace {

using Sizes = std::vector<std::vector<int64_t>>;

constexpr const char* symbols = "size s0 >= 1 hint 150\nsize s1 >= 1 hint 130\n";
const Sizes several_sizes{{150, 130}, {1, 1}, {3, 2}, {65, 63}};

/// Small tensors fill it, and so take the schedules of large ones.
Target small(Target target) {
  target.gpu->processors = 1;
  return target;
}

void expect_all_agree(const std::string& text, const Sizes& sizes = {{}}) {
  for (const Target& target : {cuda(90), small(cuda(90)), plain_gpu(64)})
    expect_simulation_agrees(text, target, 0, sizes);
}

std::string with_bias(const std::string& dtype, const std::string& rows, const std::string& columns) {
  return fmt::format(R"(%x = input({0}, [{1}, {2}], [{2}, 1])
%b = input(f32, [1, {2}], [{2}, 1])
%c = cast(%x; f32)
%e = expand(%b; [{1}, {2}])
%s = add(%c, %e)
%y = cast(%s; bf16)
return %y)",
                     dtype, rows, columns);
}

std::string transposed(const std::string& dtype, const std::string& rows, const std::string& columns) {
  return fmt::format("%x = input({0}, [{1}, {2}], [{2}, 1])\n%y = permute(%x; [1, 0])\nreturn %y", dtype, rows,
                     columns);
}

std::string scattered(const std::string& dtype, bool accumulate) {
  return fmt::format(R"(%x = input({0}, [4], [1])
%v = input({0}, [700], [1])
%i = input(i64, [700], [1])
%y = scatter(%x, %v, %i; {1})
return %y)",
                     dtype, accumulate);
}

TEST(SimtElementwise, VectorsRunOnThroughRowsOfAnyLength) {
  for (const char* dtype : {"u8", "bf16", "f32", "i64"}) {
    expect_all_agree(with_bias(dtype, "700", "96"));
    expect_all_agree(with_bias(dtype, "331", "101"));
    expect_all_agree(symbols + with_bias(dtype, "s0", "s1"), several_sizes);
  }
}

TEST(SimtElementwise, TransposesGoThroughSharedMemory) {
  for (const char* dtype : {"u8", "bf16", "f32", "f64"}) {
    for (const auto& [rows, columns] : {std::pair("128", "72"), {"67", "131"}, {"3", "2000"}, {"1500", "3"}}) {
      expect_all_agree(transposed(dtype, rows, columns));
      EXPECT_GT(gpu_steps_for(transposed(dtype, rows, columns), cuda(90)).kernels.at(0).shared_bytes, 0);
    }
    expect_all_agree(symbols + transposed(dtype, "s0", "s1"), several_sizes);
  }
}

TEST(SimtElementwise, TurnsConvolutionWeights) {
  for (const int channels : {3, 64, 300, 512})
    expect_all_agree(
        fmt::format("%x = input(bf16, [9, {}, 3, 3], [{}, 9, 3, 1])\n%y = permute(%x; [0, 2, 3, 1])\nreturn %y",
                    channels, 9 * channels));
}

TEST(SimtElementwise, CollidingAdditionsAllCount) {
  for (const char* dtype : {"u8", "i32", "i64"}) expect_all_agree(scattered(dtype, true));
  expect_simulation_agrees(scattered("f32", true), cuda(90), 1e-5);
}

Graph with_ordered_additions(const std::string& text) {
  Graph graph = parse_graph(text);
  EXPECT_EQ(order_additions(graph), 1);
  remove_dead_code(graph);
  return graph;
}

TEST(SimtElementwise, OrderedAdditionsLeaveOneAddendForEachPlace) {
  Graph graph = with_ordered_additions(scattered("f32", true));
  expect_same_values(run_graph(runnable_graph(to_text(graph))), run_graph(runnable_graph(scattered("f32", true))),
                     1e-5);
  expect_simulation_agrees(to_text(graph), cuda(90), 1e-5);
  graph.outputs = {graph.outputs[0]->operands[1]};
  const std::vector<double> addends = run_graph(runnable_graph(to_text(graph)))[0];
  EXPECT_LE(addends.size() - std::ranges::count(addends, 0.0), 4);
}

TEST(SimtElementwise, OrderedAdditionsSortRowsOnce) {
  const Graph graph = with_ordered_additions(
      "%x = input(f32, [4, 8], [8, 1]) %v = input(f32, [50, 8], [8, 1]) %i = input(i64, [50, 1], [1, 1]) "
      "%rows = expand(%i; [50, 8]) %j = iota(8) %k = reshape(%j; [1, 8]) %columns = expand(%k; [50, 8]) "
      "%y = scatter(%x, %v, %rows, %columns; true) return %y");
  EXPECT_EQ((*std::ranges::find(graph.nodes, Prim::argsort, &Node::op))->sizes(), (Shape{50, 1}));
  expect_simulation_agrees(to_text(graph), cuda(90), 1e-5);
}

TEST(SimtElementwise, SumsOfIntegersAndPlainWritesNeedNoOrderedAdditions) {
  expect_unchanged(order_additions, scattered("i64", true));
  expect_unchanged(order_additions, scattered("f32", false));
}

TEST(SimtElementwise, LastOfCollidingWritesWinsWhereTheTargetAsks) {
  expect_simulation_agrees(scattered("f32", false), plain_gpu(), 0);
  const auto launches = [](const Target& target) {
    return gpu_steps_for(scattered("f32", false), target).program.steps.size();
  };
  EXPECT_EQ(launches(plain_gpu()), launches(cuda(90)) + 2);
}

}  // namespace
}  // namespace fusee
