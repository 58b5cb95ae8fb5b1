// What the passes make of collectives. Their values need real ranks, and are tested in Python.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "compile/strategies.h"
#include "graph/text.h"
#include "graph_checks.h"
#include "passes/collective_fusion.h"
#include "passes/overlap_collectives.h"
#include "passes/sequence_parallel.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"

namespace fusee {
namespace {

const ProcessGroup second_of_two{"g", 1, 2};

int shard(Graph& graph) { return sequence_parallel(graph, second_of_two); }
int chunk(Graph& graph) { return collective_fusion(graph, second_of_two); }

/// Sends `%value`, which has 8 columns, and names what arrives `%result`.
std::string sent(const std::string& result, const std::string& value, const std::string& kind = "all_reduce",
                 const std::string& how = "sum", const std::string& group = "g") {
  return fmt::format(
      R"( %{0}_sent = copy(%{1}; [8, 1]) %{0}_start = collective(%{0}_sent; "{2}", "{3}", "{4}", 1, 2, [])
                         %{0} = wait(%{0}_start) )",
      result, value, kind, how, group);
}

/// The anchors and the transfers, in their order.
std::string outline_after(PassFunction pass, const std::string& text) {
  Graph graph = runnable_graph(text);
  EXPECT_GT(pass(graph), 0);
  for (const PassFunction next : {remove_noops, remove_dead_code, overlap_collectives}) next(graph);
  verify(graph);
  std::string outline;
  for (const auto& node : graph.nodes) {
    if (node->op == Prim::collective) outline += collective_of(*node).kind + " " + node->operands[0]->type.str() + "; ";
    if (node->op == Prim::wait) outline += "wait; ";
    if (node->is(Family::anchor)) outline += fmt::format("{} {}; ", node->traits().name, node->type.str());
  }
  return outline;
}

const std::string inputs = "%x = input(f32, [6, 8], [8, 1]) %w = input(f32, [8, 8], [8, 1]) ";
const std::string norm = "%n = rms_norm(%s; [1], 0.5) ";

TEST(SequenceParallel, NormalisesOwnRowsAndGathersTheFewestBytes) {
  EXPECT_EQ(outline_after(shard, inputs + sent("s", "x") + norm + "%q = cast(%n; e4m3) return %q"),
            "reduce_scatter f32[6, 8]; wait; rms_norm f32[3, 8]; all_gather e4m3[3, 8]; wait; ");
}

TEST(SequenceParallel, PadsRowsThatTheRanksDoNotDivide) {
  EXPECT_EQ(outline_after(shard, "%x = input(f32, [5, 8], [8, 1])" + sent("s", "x") + norm + "return %n"),
            "reduce_scatter f32[6, 8]; wait; rms_norm f32[3, 8]; all_gather f32[3, 8]; wait; ");
}

TEST(SequenceParallel, KeepsTheResidualShardedBetweenLayers) {
  const std::string layer = "%p = matmul(%n, %w)" + sent("t", "p") + "%r = add(%s, %t) %m = rms_norm(%r; [1], 0.5)";
  const std::string normed = "reduce_scatter f32[6, 8]; wait; rms_norm f32[3, 8]; all_gather f32[3, 8]; wait; ";
  EXPECT_EQ(outline_after(shard, inputs + sent("s", "x") + norm + layer + " return %m"),
            normed + "matmul f32[6, 8]; " + normed);
}

TEST(SequenceParallel, LeavesNearMisses) {
  expect_unchanged(shard, inputs + sent("s", "x", "all_reduce", "max") + norm + "return %n");
  expect_unchanged(shard, inputs + sent("s", "x", "all_reduce", "sum", "other") + norm + "return %n");
  expect_unchanged(shard, inputs + sent("s", "x") + "%n = rms_norm(%s; [0, 1], 0.5) return %n");
  expect_unchanged(shard, inputs + sent("s", "x") + "%y = exp(%s) return %y");
}

TEST(CollectiveFusion, ComputesItsOwnChunkWhileTheOtherTravels) {
  EXPECT_EQ(outline_after(chunk, inputs + "%p = matmul(%x, %w)" + sent("s", "p", "reduce_scatter") + "return %s"),
            "matmul f32[3, 8]; shift f32[3, 8]; matmul f32[3, 8]; wait; ");
  EXPECT_EQ(outline_after(chunk, inputs + sent("g", "x", "all_gather", "") + "%p = matmul(%g, %w) return %p"),
            "shift f32[6, 8]; matmul f32[6, 8]; wait; matmul f32[6, 8]; ");
}

TEST(CollectiveFusion, LeavesNearMisses) {
  const std::string product = inputs + "%p = matmul(%x, %w)";
  expect_unchanged(chunk, product + sent("s", "p", "reduce_scatter", "max") + "return %s");
  expect_unchanged(chunk, product + sent("s", "p", "reduce_scatter") + "%c = copy(%p; [8, 1]) return %s, %c");
  expect_unchanged(
      chunk, inputs + sent("g", "x", "all_gather", "") + "%t = permute(%g; [1, 0]) %p = matmul(%t, %g) return %p");
}

TEST(OverlapCollectives, StartsEarlyAndWaitsLateButKeepsTheirOrder) {
  EXPECT_EQ(outline_after(overlap_collectives, inputs + "%p = matmul(%x, %w)" + sent("a", "x") + sent("b", "w") +
                                                   "%q = matmul(%a, %b) return %p, %q"),
            "all_reduce f32[6, 8]; all_reduce f32[8, 8]; matmul f32[6, 8]; wait; wait; matmul f32[6, 8]; ");
}

TEST(Collectives, AreNeitherDeadNorMerged) {
  const std::string twice = inputs + sent("a", "x") + sent("b", "x") + "return %w";
  expect_unchanged(remove_dead_code, twice);
  expect_unchanged(merge_duplicates, twice);
}

TEST(Collectives, KeepTheirBuffersWhileInFlight) {
  Program program =
      compile(runnable_graph(inputs + sent("s", "x") + "%p = matmul(%x, %w) %y = add(%s, %p) return %y"), {});
  const auto refusal = [&] { return error_of([&] { verify(program); }); };
  ASSERT_EQ(program.steps.size(), 5);
  EXPECT_EQ(refusal(), "");
  Temporary& in_flight = program.temporaries[std::get<CallOutStep>(program.steps[1]).results[0].buffer.index];
  const int slot = std::exchange(in_flight.slot, 1 - in_flight.slot);
  EXPECT_NE(refusal().find("the memory plan overlaps"), std::string::npos);
  in_flight.slot = slot;
  std::swap(program.steps[3], program.steps[4]);
  EXPECT_EQ(refusal(), "step 3 uses a buffer that is in flight");
  program.steps.resize(3);
  EXPECT_EQ(refusal(), "a transfer is never waited for");
}

TEST(CostModel, CountsBytesAndHidesOnlyWhatComputeCovers) {
  const Graph graph = parse_graph(inputs + "%p = matmul(%x, %w)" + sent("s", "p", "reduce_scatter") + "return %s");
  const std::vector<Strategy> strategies = strategies_for(graph, {});
  ASSERT_EQ(strategies.size(), 2);
  // The product takes 768 seconds, and each byte that leaves a rank takes one.
  Link link{{{"reduce_scatter", {0, 0.5}}, {"shift", {0, 1}}}, 1, 1, 1e9};
  for (const Strategy& strategy : strategies) EXPECT_EQ(strategy.costs.bytes_sent({}), 96);
  EXPECT_EQ(strategies[0].costs.predict_seconds({}, link), 768 + 96);
  EXPECT_EQ(strategies[1].costs.predict_seconds({}, link), 768);
  link.hidden = 0.25;
  EXPECT_EQ(strategies[1].costs.predict_seconds({}, link), 768 + 72);
  EXPECT_EQ(strategies_for(graph, {{"collective_fusion", true}})[0].rewrites.at("collective_fusion"), 1);
  EXPECT_EQ(strategies_for(graph, {{"collective_fusion", false}}).size(), 1);
}

}  // namespace
}  // namespace fusee
