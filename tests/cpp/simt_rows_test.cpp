// Reductions, norms, softmax, scans and sorts on simulated GPUs, with and without warps.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "simulation_checks.h"

namespace fusee {
namespace {

using Sizes = std::vector<std::vector<int64_t>>;

constexpr const char* symbols = "size s0 >= 1 hint 6\nsize s1 >= 1 hint 40\n";
const Sizes several_sizes{{6, 40}, {1, 1}, {3, 7}, {33, 130}, {2, 1500}};

/// Small tensors fill it, and so take the schedules of large ones.
Target small_cuda() {
  Target target = cuda(90);
  target.gpu->processors = 1;
  return target;
}

template <class Size>
std::string of_matrix(const std::string& dtype, Size rows, Size columns, const std::string& body) {
  return fmt::format("%x = input({0}, [{1}, {2}], [{2}, 1])\n{3}\nreturn %y\n", dtype, rows, columns, body);
}

void expect_all_agree(const std::string& text, double tolerance, const Sizes& sizes = {{}}) {
  for (const Target& target : {cuda(90), small_cuda(), plain_gpu()})
    expect_simulation_agrees(text, target, tolerance, sizes);
}

/// `operation` has `{}` in place of the dimension.
void expect_agreement_at_any_shape(const std::string& dtype, const std::string& operation, double tolerance) {
  constexpr std::pair<int, int> shapes[] = {{5, 3}, {37, 96}, {300, 20}, {3, 1001}, {2, 9000}, {2100, 4}};
  for (const int dim : {0, 1}) {
    const std::string body = "%y = " + fmt::format(fmt::runtime(operation), dim);
    for (const auto& [rows, columns] : shapes) expect_all_agree(of_matrix(dtype, rows, columns, body), tolerance);
    expect_all_agree(symbols + of_matrix(dtype, "s0", "s1", body), tolerance, several_sizes);
  }
}

int count_of(const kernel::simt::Kernel& kernel, kernel::Intrinsic intrinsic) {
  return static_cast<int>(std::ranges::count_if(kernel.function.body, [&](const kernel::Instruction& instruction) {
    return instruction.op == kernel::Op::intrinsic && instruction.intrinsic == intrinsic;
  }));
}

TEST(SimtRows, Means) { expect_agreement_at_any_shape("f32", R"(reduce(%x; [{}], "mean"))", 1e-5); }
TEST(SimtRows, FirstOfEqualMaxima) { expect_agreement_at_any_shape("i16", R"(reduce(%x; [{}], "argmax"))", 0); }
TEST(SimtRows, LayerNorms) { expect_agreement_at_any_shape("f32", "layer_norm(%x; [{}], 1e-05)", 1e-5); }
TEST(SimtRows, Softmax) { expect_agreement_at_any_shape("f32", "softmax(%x; [{}], true)", 1e-5); }
TEST(SimtRows, Scans) { expect_agreement_at_any_shape("f32", R"(scan(%x; [{}], "sum"))", 1e-6); }

TEST(SimtRows, EveryKindAndWidth) {
  for (const char* dtype : {"u8", "i64", "f64"})
    for (const int dim : {0, 1}) {
      for (const char* kind : {"sum", "prod", "max", "min", "argmin"})
        expect_all_agree(of_matrix(dtype, 40, 72, fmt::format(R"(%y = reduce(%x; [{}], "{}"))", dim, kind)), 1e-12);
      expect_all_agree(of_matrix(dtype, 40, 72, fmt::format(R"(%y = scan(%x; [{}], "prod"))", dim)), 1e-12);
    }
}

TEST(SimtRows, FewLongRowsAreCutIntoParts) {
  for (const char* operation :
       {R"(reduce(%x; [{}], "sum"))", R"(reduce(%x; [{}], "argmin"))", R"(scan(%x; [{}], "sum"))"})
    for (const int dim : {0, 1}) {
      const std::string body = "%y = " + fmt::format(fmt::runtime(operation), dim);
      const std::string text = "size s0 >= 1 hint 20001\n" + of_matrix("f32", dim ? "2" : "s0", dim ? "s0" : "3", body);
      EXPECT_EQ(gpu_steps_for(text, cuda(90)).kernels.size(), 2U);
      expect_all_agree(text, 1e-5, {{20001}, {5}});
      expect_all_agree(of_matrix("f32", dim ? 1 : 20001, dim ? 20001 : 3, body), 1e-5);
    }
}

TEST(SimtRows, ColumnSumsOfHalvesTakeWholeLoads) {
  const std::string body = R"(%a = cast(%x; f32) %s = reduce(%a; [0], "sum") %y = cast(%s; bf16))";
  const GpuSteps steps = gpu_steps_for(of_matrix("bf16", 32768, 4096, body), cuda(90));
  const auto first = std::ranges::find(steps.kernels[0].function.body, kernel::Op::load, &kernel::Instruction::op);
  EXPECT_EQ(first->type.lanes, 8);
  EXPECT_EQ(first->alignment, 16);
  // With symbolic sizes, small tensors get the same loads.
  expect_all_agree("size s0 >= 1 hint 32768\n" + of_matrix("bf16", "s0", "72", body), 1.0 / 128, {{1}, {37}, {2100}});
}

TEST(SimtRows, HugeExamplesGetWideOffsets) {
  const std::string huge = "size s0 >= 1 hint 3000000\nsize s1 >= 1 hint 2000\n";
  for (const char* body :
       {R"(%y = reduce(%x; [0], "argmax"))", R"(%y = scan(%x; [1], "sum"))", "%y = softmax(%x; [1], false)",
        "%y = argsort(%x; [1], false)", "%y = permute(%x; [1, 0])", "%y = neg(%x)"})
    expect_simulation_agrees(huge + of_matrix("f32", "s0", "s1", body), cuda(90), 1e-5, {{5, 301}});
}

TEST(SimtRows, WindowsOfChannelsLastImages) {
  for (const int side : {2, 3, 5, 7})
    expect_all_agree(fmt::format(R"(%x = input(f32, [24, 15, 15], [1, 360, 24])
%a = window(%x; 1, 5, 2, {0}, 1)
%b = window(%a; 2, 5, 2, {0}, 1)
%y = reduce(%b; [3, 4], "max")
return %y)",
                                 side),
                     0);
}

TEST(SimtRows, HalfPrecisionNormMeetsOnceAndLoadsItsWeightsEarly) {
  for (const char* norm : {"layer_norm", "rms_norm"}) {
    const std::string text = of_matrix("bf16", 19, 768,
                                       fmt::format(R"(%w = input(bf16, [1, 768], [768, 1])
%a = cast(%x; f32)
%b = {}(%a; [1], 1e-05)
%c = cast(%w; f32)
%d = expand(%c; [19, 768])
%e = mul(%b, %d)
%y = cast(%e; bf16))",
                                                   norm));
    expect_all_agree(text, 1.0 / 128);
    const GpuSteps steps = gpu_steps_for(text, cuda(90));
    ASSERT_EQ(steps.kernels.size(), 1U);
    EXPECT_EQ(count_of(steps.kernels[0], kernel::Intrinsic::barrier), 1);
    const auto& body = steps.kernels[0].function.body;
    EXPECT_LT(std::ranges::find(body, kernel::Op::load, &kernel::Instruction::op),
              std::ranges::find(body, kernel::Intrinsic::await_predecessor, &kernel::Instruction::intrinsic));
  }
}

TEST(SimtSort, IsStableAtAnyLength) {
  for (const char* dtype : {"i64", "f32"})
    for (const char* body : {"%y = argsort(%x; [1], false)", "%y = argsort(%x; [0], true)"}) {
      for (const auto& [rows, columns] : {std::pair(5, 3), std::pair(2, 1100), std::pair(300, 2)})
        expect_simulation_agrees(of_matrix(dtype, rows, columns, body), cuda(90), 0);
      expect_simulation_agrees(symbols + of_matrix(dtype, "s0", "s1", body), plain_gpu(32), 0,
                               {{6, 40}, {1, 1}, {1, 4500}});
    }
}

TEST(SimtRows, FusesANormWithItsQuantisation) {
  const std::string text = R"(size s0 >= 1 hint 6
    %x = input(f32, [s0, 640], [640, 1]) %r = input(f32, [s0, 640], [640, 1]) %sum = add(%x, %r)
    %n = rms_norm(%sum; [1], 1e-05) %g = reshape(%n; [s0, 10, 64]) %a = abs(%g) %top = reduce(%a; [2], "max")
    %each = expand(%top; [s0, 10, 64]) %q = div(%g, %each) %y = cast(%q; e4m3) return %y, %top, %sum)";
  EXPECT_EQ(gpu_steps_for(text, cuda(90)).program.steps.size(), 1);
  expect_all_agree(text, 1e-5, {{6}, {1}, {37}});
}

}  // namespace
}  // namespace fusee
