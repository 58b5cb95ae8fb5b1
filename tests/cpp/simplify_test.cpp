#include <gtest/gtest.h>

#include <cmath>

#include "graph/text.h"
#include "graph_checks.h"
#include "passes/analysis/elements.h"
#include "passes/lower/read_outputs.h"
#include "passes/simplify/fold_constants.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"

namespace fusee {
namespace {

const std::string x = "size s0 >= 2 hint 6 %x = input(f32, [s0, 8], [8, 1]) ";
const std::string x_and_row = x + "%row = input(f32, [1, 8], [8, 1]) ";

TEST(RemoveNoops, ShortensChainsOfViews) {
  expect_rewrite(remove_noops, x + "%a = reshape(%x; [8*s0]) %b = reshape(%a; [s0, 2, 4]) return %b",
                 x + "%b = reshape(%x; [s0, 2, 4]) return %b");
  expect_rewrite(remove_noops, x + "%a = reshape(%x; [8*s0]) %b = reshape(%a; [s0, 8]) return %b", x + "return %x");
  expect_rewrite(remove_noops,
                 x + "%a = reshape(%x; [s0, 2, 4]) %b = permute(%a; [1, 0, 2]) %c = permute(%b; [0, 2, 1]) return %c",
                 x + "%a = reshape(%x; [s0, 2, 4]) %c = permute(%a; [1, 2, 0]) return %c");
  expect_rewrite(remove_noops, x + "%a = slice(%x; 1, 7, 4, -2) %b = slice(%a; 1, 1, 2, 2) return %b",
                 x + "%b = slice(%x; 1, 5, 2, -4) return %b");
  expect_rewrite(remove_noops,
                 x + "%a = reshape(%x; [s0, 1, 8]) %b = permute(%a; [0, 2, 1]) %c = reshape(%b; [s0, 8]) return %c",
                 x + "return %x");
  const std::string one = "%x = input(f32, [1, 1], [1, 1]) ";
  expect_rewrite(remove_noops, one + "%a = expand(%x; [3, 1]) %b = expand(%a; [3, 4]) return %b",
                 one + "%b = expand(%x; [3, 4]) return %b");
  expect_unchanged(remove_noops, x + "%a = slice(%x; 1, 0, 4, 1) %b = slice(%a; 0, 0, 2, 1) return %b");
}

TEST(RemoveNoops, DecidesComparisonsOfPositions) {
  const std::string positions = "size s0 >= 2 hint 6 %i = iota(s0) %zero = full(i64, [s0], 0) ";
  expect_rewrite(remove_noops, positions + "%a = less_equal(%zero, %i) %b = less(%i, %zero) return %a, %b",
                 "size s0 >= 2 hint 6 %a = full(bool, [s0], 1) %b = full(bool, [s0], 0) return %a, %b");
  expect_unchanged(remove_noops, positions + "%a = less(%zero, %i) %b = less_equal(%i, %zero) return %a, %b");
}

TEST(RemoveNoops, RemovesOnlyFullSlices) {
  expect_rewrite(remove_noops,
                 x + "%a = slice(%x; 0, 0, s0, 1) %e = exp(%x) %b = slice_scatter(%e, %a; 0, 0, 1) return %b",
                 x + "return %x");
  expect_unchanged(remove_noops, x + "%a = slice(%x; 0, 0, s0 + -1, 1) return %a");
  expect_unchanged(remove_noops, x + "%a = slice(%x; 0, 0, 6, 1) return %a");
  expect_unchanged(remove_noops, x + "%a = slice(%x; 1, 7, 8, -1) return %a");
}

TEST(RemoveNoops, ReadsWhatAScatterWrote) {
  const std::string written = x_and_row + "%w = slice_scatter(%x, %row; 0, 1, 1) ";
  expect_rewrite(remove_noops, written + "%r = slice(%w; 0, 1, 1, 1) return %r", x_and_row + "return %row");
  expect_unchanged(remove_noops, written + "%r = slice(%w; 0, 0, 1, 1) return %r");
  expect_rewrite(remove_noops, written + "%n = neg(%row) %v = slice_scatter(%w, %n; 0, 1, 1) return %v",
                 x_and_row + "%n = neg(%row) %v = slice_scatter(%x, %n; 0, 1, 1) return %v");
  expect_rewrite(remove_noops, x + "%r = slice(%x; 1, 2, 3, 2) %w = slice_scatter(%x, %r; 1, 2, 2) return %w",
                 x + "return %x");
  expect_unchanged(remove_noops, x + "%r = slice(%x; 1, 2, 3, 2) %w = slice_scatter(%x, %r; 1, 2, 1) return %w");
}

TEST(RemoveNoops, DropsEmptyPartsOfAConcat) {
  const std::string start = x_and_row + "%none = slice(%x; 0, 0, 0, 1) ";
  expect_rewrite(remove_noops, start + "%c = concat(%none, %x; 0) return %c", x_and_row + "return %x");
  expect_rewrite(remove_noops, start + "%c = concat(%x, %none, %row; 0) return %c",
                 x_and_row + "%c = concat(%x, %row; 0) return %c");
}

TEST(RemoveNoops, KeepsCastsThatRound) {
  expect_rewrite(remove_noops, x + "%a = cast(%x; f64) %b = cast(%a; f32) return %b", x + "return %x");
  expect_unchanged(remove_noops, x + "%a = cast(%x; bf16) %b = cast(%a; f32) return %b");
  expect_unchanged(remove_noops, "%x = input(i32, [4], [1]) %a = cast(%x; f32) %b = cast(%a; i32) return %b");
  expect_unchanged(remove_noops, "%x = input(i8, [4], [1]) %a = cast(%x; u8) %b = cast(%a; i32) return %b");
  expect_unchanged(remove_noops, "%x = input(bf16, [4], [1]) %a = cast(%x; f16) %b = cast(%a; f32) return %b");
}

TEST(RemoveNoops, RemovesOnlyExactIdentities) {
  const std::string start = x + "%one = full(f32, [s0, 8], 1.0) %zero = full(f32, [s0, 8], 0.0) ";
  expect_rewrite(remove_noops, start + "%a = mul(%one, %x) %b = div(%a, %one) %c = sub(%b, %zero) return %c",
                 x + "return %x");
  expect_unchanged(remove_noops,
                   start + "%a = add(%x, %zero) %b = div(%one, %x) %c = sub(%zero, %x) %d = mul(%x, %zero) return %a");
  const std::string n = "%n = input(i64, [4], [1]) ";
  expect_rewrite(remove_noops, n + "%zero = full(i64, [4], 0) %a = add(%zero, %n) return %a", n + "return %n");
  expect_unchanged(remove_noops, n + "%one = full(i64, [4], 1) %a = bit_and(%n, %one) return %a");
}

TEST(RemoveNoops, FollowsConstantConditions) {
  const std::string start = x + "%m = input(bool, [s0, 8], [8, 1]) ";
  expect_rewrite(remove_noops, start + R"(
    %two = full(i64, [1, 1], 2) %true = cast(%two; bool) %all = expand(%true; [s0, 8])
    %a = bit_and(%all, %m) %e = exp(%x) %w = where(%all, %x, %e) return %a, %w)",
                 start + "return %m, %x");
}

TEST(RemoveNoops, CastsOfAFullRoundAsKernelsDo) {
  for (const char* fill : {"f32, [1], 0.1", "f16, [1], 0.1", "bf16, [1], -257.0", "f64, [1], 65520.0",
                           "f32, [1], 3e-08", "i64, [1], -129", "u8, [1], 200"})
    for (const char* dtype : {"f16", "bf16", "f32", "f64", "i32", "bool"}) {
      const std::string text = std::string("%a = full(") + fill + ") %b = cast(%a; " + dtype + ") return %b";
      SCOPED_TRACE(text);
      Graph graph = parse_graph(text);
      remove_noops(graph);
      EXPECT_EQ(graph.outputs[0]->op, Prim::full);
      expect_same_values(run_graph(runnable_graph(to_text(graph))), run_graph(runnable_graph(text), without_passes()),
                         0);
    }
}

TEST(Elements, EveryHalfValueKeepsItsBits) {
  for (const DType dtype : {DType::f16, DType::bf16})
    for (int bits = 0; bits < 0x10000; ++bits) {
      const std::string bytes{static_cast<char>(bits), static_cast<char>(bits >> 8)};
      const Node full{.op = Prim::full, .attributes = {dtype, Shape(), fill_value(dtype, bytes)}, .type = {dtype, {}}};
      ASSERT_TRUE(std::isnan(*full.number()) || fill_bytes(full) == bytes) << bits;
    }
  EXPECT_EQ(std::get<double>(fill_value(DType::f16, "\xff\x7b")), 65504);
}

TEST(RemoveNoops, TurnsCountingGathersIntoViews) {
  const std::string start = x + R"(
    %r = iota(s0) %r2 = reshape(%r; [s0, 1]) %rows = expand(%r2; [s0, 8]) %i = check_index(%rows; s0, true)
    %c = iota(8) %c2 = reshape(%c; [1, 8]) %j = expand(%c2; [s0, 8]) )";
  expect_rewrite(remove_noops, start + "%g = gather(%x, %i, %j) return %g", x + "return %x");
  expect_rewrite(remove_noops, start + "%one = full(i64, [s0, 8], 1) %g = gather(%x, %one, %j) return %g",
                 x + "%a = slice(%x; 0, 1, 1, 1) %b = expand(%a; [s0, 8]) return %b");
  expect_unchanged(remove_noops, "%x = input(f32, [4, 4], [4, 1]) %i = iota(4) %g = gather(%x, %i, %i) return %g");
}

TEST(RemoveNoops, KeepsIndexChecksThatCanFail) {
  const std::string start = "size s0 >= 2 hint 6 %i = iota(s0) %one = full(i64, [s0], 1) %next = add(%i, %one) ";
  expect_rewrite(remove_noops, start + "%c = check_index(%next; s0 + 1, true) return %c", start + "return %next");
  expect_unchanged(remove_noops, start + "%c = check_index(%next; s0, true) return %c");
  expect_unchanged(remove_noops, start + "%c = check_index(%i; 512, true) return %c");
  expect_unchanged(remove_noops, start + "%before = sub(%i, %one) %c = check_index(%before; s0, true) return %c");
}

TEST(RemoveNoops, KeepsAValueThatOutlivesItsSource) {
  expect_unchanged(remove_noops, x + R"(
    %one = full(f32, [s0, 8], 1.0) %old = mul(%x, %one) %u = update(%x, %x, %one; "replace") %sum = add(%old, %u) return %sum)");
}

TEST(FoldConstants, FoldsFullsOfAnyShape) {
  expect_rewrite(fold_constants, x + R"(
    %c = constant(f32, [], "\00\00\80\41") %r = sqrt(%c) %a = reshape(%r; [1, 1]) %b = expand(%a; [s0, 8])
    %n = neg(%b) %y = mul(%x, %n) return %y)",
                 x + "%n = full(f32, [s0, 8], -4.0) %y = mul(%x, %n) return %y");
}

TEST(FoldConstants, FoldsThroughViews) {
  expect_rewrite(fold_constants, R"(
    %c = constant(u8, [2, 2], "\01\02\03\04") %t = permute(%c; [1, 0]) %p = mul(%c, %t) %s = add(%p, %t) return %s)",
                 R"(%s = constant(u8, [2, 2], "\02\09\08\14") return %s)");
}

TEST(FoldConstants, LeavesFaultsIndexArithmeticAndDeadCode) {
  expect_unchanged(fold_constants, "%a = full(i64, [2], 1) %b = full(i64, [2], 0) %q = div(%a, %b) return %q");
  expect_unchanged(fold_constants, "%a = full(i64, [2], 9) %c = check_index(%a; 4, true) return %c");
  expect_unchanged(fold_constants, "%a = full(i64, [2], 1) %i = iota(2) %s = add(%a, %i) return %s");
  expect_unchanged(fold_constants, "%a = full(f32, [2], 1.0) %e = exp(%a) return %a");
  expect_unchanged(fold_constants, "size s0 >= 2 hint 6 %a = full(i64, [2], s0) %n = neg(%a) return %n");
}

TEST(MergeDuplicates, MergesWholeExpressions) {
  expect_rewrite(merge_duplicates, x + "%a = exp(%x) %b = neg(%a) %c = exp(%x) %d = neg(%c) %s = add(%b, %d) return %s",
                 x + "%a = exp(%x) %b = neg(%a) %s = add(%b, %b) return %s");
}

TEST(ReadOutputs, StoresAValueOnce) {
  expect_rewrite(read_outputs,
                 x + "%a = exp(%x) %b = neg(%a) %c = copy(%b; [8, 1]) %d = copy(%a; [8, 1]) return %c, %d",
                 x + "%a = exp(%x) %d = copy(%a; [8, 1]) %b = neg(%d) %c = copy(%b; [8, 1]) return %c, %d");
  expect_unchanged(read_outputs,
                   x + "%a = exp(%x) %b = neg(%a) %c = copy(%b; [8, 1]) %d = copy(%a; [1, s0]) return %c, %d");
}

TEST(MergeDuplicates, KeepsLookAlikes) {
  expect_unchanged(merge_duplicates,
                   x + "%y = input(f32, [s0, 8], [8, 1]) %a = copy(%x; [8, 1]) %b = copy(%x; [8, 1]) return %a, %b");
  expect_unchanged(merge_duplicates,
                   "%a = full(f32, [2], 0.0) %b = full(f32, [2], -0.0) %c = full(f64, [2], 0.0) return");
  expect_unchanged(merge_duplicates, x + "%a = exp(%x) %u = update(%x, %x, %a; \"replace\") %b = exp(%u) return %b");
  expect_unchanged(merge_duplicates, R"(%a = call_out(0, "rand", []) %b = call_out(0, "rand", []) return)");
}

TEST(RemoveDeadCode, KeepsInputsAndEffects) {
  expect_rewrite(
      remove_dead_code,
      x_and_row + "%a = exp(%x) %c = copy(%x; [8, 1]) %u = update(%c, %c, %a; \"sum\") %n = neg(%x) return %n",
      x_and_row + "%n = neg(%x) return %n");
  expect_unchanged(remove_dead_code,
                   x + "%a = exp(%x) %u = update(%x, %x, %a; \"replace\") %v = update(%u, %u, %a; \"sum\") return");
  expect_unchanged(remove_dead_code, R"(%a = call_out(0, "rand", []) %r = result(%a; f32, [2], [1]) return)");
}

}  // namespace
}  // namespace fusee
