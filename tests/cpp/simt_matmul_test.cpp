#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "compile/gpu/merge_launches.h"
#include "graph/text.h"
#include "graph_checks.h"
#include "passes/simplify/narrow_products.h"
#include "passes/simplify/remove_dead_code.h"
#include "simulation_checks.h"

namespace fusee {
namespace {

using kernel::Intrinsic;
using kernel::Op;

constexpr double sum_tolerance = 1e-5;

bool uses(const kernel::simt::Kernel& kernel, Intrinsic intrinsic) {
  return std::ranges::any_of(kernel.function.body, [&](const kernel::Instruction& instruction) {
    return instruction.op == Op::intrinsic && instruction.intrinsic == intrinsic;
  });
}

/// `%name`, as f32, with its rows or its columns contiguous in memory.
std::string matrix(const std::string& name, const std::string& dtype, int rows, int columns, bool by_rows = true) {
  return fmt::format("%{0}_in = input({1}, [{2}, {3}], [{4}, {5}]) %{0} = cast(%{0}_in; f32) ", name, dtype, rows,
                     columns, by_rows ? columns : 1, by_rows ? 1 : rows);
}

Target with_processors(Target target, int processors) {
  target.gpu->processors = processors;
  return target;
}

TEST(SimtMatmul, AgreesAtRandomSizesAndLayouts) {
  std::mt19937 random(4);
  const auto among = [&](std::initializer_list<int> choices) { return choices.begin()[random() % choices.size()]; };
  for (int round = 0; round < 48; ++round) {
    const int rows = among({1, 5, 16, 40, 72, 131});
    const int columns = among({1, 7, 24, 64, 136});
    const int depth = among({1, 3, 8, 48, 147, 264, 520});
    const std::string dtype = round % 4 == 3 ? "f32" : round % 4 == 2 ? "f16" : "bf16";
    const std::string text = matrix("a", dtype, rows, depth, among({0, 1}) == 1) +
                             matrix("b", dtype, depth, columns, among({0, 1}) == 1) +
                             matrix("c", dtype, rows, columns) + "%p = matmul(%a, %b) %y = add(%p, %c) " +
                             (among({0, 1}) == 1 ? "%t = permute(%y; [1, 0]) return %t" : "return %y");
    const Target target = with_processors(round % 3 == 0 ? plain_gpu() : cuda(among({80, 90})), among({1, 4, 132}));
    SCOPED_TRACE(fmt::format("{} on {} x {}", text, target.gpu->processors, target.name));
    expect_simulation_agrees(text, target, sum_tolerance);
  }
}

TEST(SimtMatmul, SplitsADeepProductOverACluster) {
  const std::string text =
      matrix("a", "bf16", 20, 8200) + matrix("b", "bf16", 8200, 24, false) + "%p = matmul(%a, %b) return %p";
  const kernel::simt::Kernel kernel = gpu_steps_for(text, cuda(90)).kernels.at(0);
  EXPECT_GT(kernel.cluster, 1);
  EXPECT_TRUE(uses(kernel, Intrinsic::multiply_bf16) && uses(kernel, Intrinsic::copy_async));
  expect_simulation_agrees(text, cuda(90), sum_tolerance);
  EXPECT_EQ(gpu_steps_for(text, cuda(80)).kernels.at(0).cluster, 1);
  expect_simulation_agrees(text, cuda(80), sum_tolerance);
}

TEST(SimtMatmul, ServesSymbolicSizes) {
  const std::string text =
      "size s0 >= 1 hint 3 size s1 >= 1 hint 40 size s2 >= 1 hint 70 "
      "%x = input(bf16, [s0, s1, 8*s2], [8*s1*s2, 8*s2, 1]) %w = input(bf16, [s0, 8*s2, s1], [8*s1*s2, s1, 1]) "
      "%a = cast(%x; f32) %b = cast(%w; f32) %p = matmul(%a, %b) return %p";
  for (const Target& target : {cuda(90), plain_gpu()})
    expect_simulation_agrees(text, target, sum_tolerance, {{3, 40, 70}, {1, 1, 1}, {2, 67, 5}, {1, 9, 200}});
}

std::string padded_convolution(int channels, int groups, int stride) {
  return fmt::format(
      "%x = input(bf16, [2, {0}, 9, 7], [{1}, 63, 7, 1]) %w = input(bf16, [24, {2}, 3, 3], [{3}, 9, 3, 1]) "
      "%a = cast(%x; f32) %b = cast(%w; f32) %z = full(f32, [2, {0}, 11, 7], 0.0) %h = slice_scatter(%z, %a; 2, 1, 1) "
      "%zz = full(f32, [2, {0}, 11, 9], 0.0) %p = slice_scatter(%zz, %h; 3, 1, 1) "
      "%y = convolution(%p, %b; [{4}, {4}], [1, 1], {5}) return %y",
      channels, channels * 63, channels / groups, channels / groups * 9, stride, groups);
}

TEST(SimtMatmul, ConvolvesThroughWindows) {
  for (const Target& target : {cuda(90), plain_gpu()})
    for (const std::string& text :
         {padded_convolution(3, 1, 2), padded_convolution(16, 1, 1), padded_convolution(48, 2, 2)})
      expect_simulation_agrees(text, target, sum_tolerance);
  // Both operands are copied to channels-last in one launch, and the padding is left to the matmul.
  const GpuSteps steps = gpu_steps_for(padded_convolution(16, 1, 1), cuda(90));
  ASSERT_EQ(steps.kernels.size(), 2);
  EXPECT_TRUE(uses(steps.kernels[1], Intrinsic::copy_async));
}

TEST(MergeLaunches, IndependentProductsShareOne) {
  const std::string operands = matrix("x", "bf16", 33, 64) + matrix("u", "bf16", 64, 64) + matrix("v", "bf16", 64, 24) +
                               matrix("w", "bf16", 64, 24);
  const std::string apart = operands + "%a = matmul(%x, %u) %b = matmul(%x, %v) %c = matmul(%x, %w) return %a, %b, %c";
  EXPECT_EQ(gpu_steps_for(apart, cuda(90)).program.steps.size(), 1);
  expect_simulation_agrees(apart, cuda(90), sum_tolerance);

  const std::string chained = operands + "%a = matmul(%x, %u) %b = matmul(%a, %v) return %b";
  EXPECT_EQ(gpu_steps_for(chained, cuda(90)).program.steps.size(), 2);
}

TEST(MergeLaunches, SymbolicGridsShareOne) {
  const std::string text =
      "size s0 >= 1 hint 3000 size s1 >= 1 hint 50 %x = input(f32, [s0], [1]) %y = input(f32, [s0], [1]) "
      "%z = input(f32, [s1, 3], [1, s1]) %a = neg(%x) %b = neg(%y) %c = abs(%z) return %a, %b, %c";
  EXPECT_EQ(gpu_steps_for(text, cuda(90)).program.steps.size(), 1);
  expect_simulation_agrees(text, cuda(90), 0, {{3000, 50}, {1, 999}, {5001, 1}});
}

TEST(MergeLaunches, KeepsTheOrderOfAccessesToOneBuffer) {
  using Sets = std::vector<std::vector<size_t>>;
  const auto job = [](int reads, int writes) {
    return LaunchJob{{{BufferId::Space::temporary, reads}}, {{BufferId::Space::temporary, writes}}, 0};
  };
  EXPECT_EQ(independent_sets({job(0, 1), job(1, 2), job(0, 3)}), (Sets{{0, 2}, {1}}));
  EXPECT_EQ(independent_sets({job(0, 1), job(2, 0)}), (Sets{{0}, {1}}));
  EXPECT_EQ(independent_sets({job(0, 1), job(2, 1)}), (Sets{{0}, {1}}));
  EXPECT_EQ(independent_sets({job(0, 1), {}, job(2, 3)}), (Sets{{0}, {1}, {2}}));
}

TEST(NarrowProducts, TakesOperandsFromBeforeTheirWidening) {
  const std::string inputs = "%x = input(bf16, [4, 8], [8, 1]) %w = input(bf16, [6, 8], [8, 1]) ";
  const std::string left = inputs + "%a = cast(%x; f32) ";
  const std::string widened = left + "%b = cast(%w; f32) %t = permute(%b; [1, 0]) %p = matmul(%a, %t) return %p";
  Graph graph = parse_graph(widened);
  EXPECT_EQ(narrow_products(graph), 1);
  remove_dead_code(graph);
  EXPECT_EQ(to_text(graph), to_text(parse_graph(inputs + "%t = permute(%w; [1, 0]) %p = matmul(%x, %t) return %p")));
  expect_simulation_agrees(widened, cuda(90), sum_tolerance);
  expect_unchanged(narrow_products,
                   left + "%b = cast(%w; f32) %e = exp(%b) %t = permute(%e; [1, 0]) %p = matmul(%a, %t) return %p");
  expect_unchanged(narrow_products,
                   left + "%v = input(f16, [8, 2], [2, 1]) %b = cast(%v; f32) %p = matmul(%a, %b) return %p");
}

}  // namespace
}  // namespace fusee
