#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "graph_checks.h"
#include "simulation_checks.h"

namespace fusee {
namespace {

class LibraryMatmuls : public testing::Test {
 protected:
  void SetUp() override { setenv("FUSEE_MATMUL", "cublaslt", 1); }
  void TearDown() override { unsetenv("FUSEE_MATMUL"); }
};

/// Checks the values, and gives the steps: L for the library's and k for a kernel.
std::string steps_of(const std::string& text, double tolerance = 1e-5,
                     const std::vector<std::vector<int64_t>>& sizes = {{}}) {
  expect_simulation_agrees(text, cuda(90), tolerance, sizes);
  std::string steps;
  for (const Step& step : gpu_steps_for(text, cuda(90)).program.steps)
    steps += std::holds_alternative<MatmulStep>(step) ? 'L' : 'k';
  return steps;
}

const std::string product = "%a = input(f32, [6, 5], [5, 1]) %b = input(f32, [5, 8], [1, 5]) %p = matmul(%a, %b) ";
const std::string row_bias = "%c = input(f32, [1, 8], [8, 1]) %bias = expand(%c; [6, 8]) ";
const std::string column_bias = "%c = input(f32, [6, 1], [1, 1]) %bias = expand(%c; [6, 8]) ";
const std::string zero = "%zero = full(f32, [6, 8], 0.0) ";

TEST_F(LibraryMatmuls, TakeEveryStridedLayout) {
  const auto batched = [](int rows, int columns, int depth, const char* left, const char* right, const char* order) {
    return steps_of(
        fmt::format("%a = input(f32, [2, {0}, {2}], {3}) %b = input(f32, [2, {2}, {1}], {4}) "
                    "%p = matmul(%a, %b) %y = permute(%p; {5}) return %y",
                    rows, columns, depth, left, right, order));
  };
  EXPECT_EQ(batched(3, 4, 5, "[70, 7, 1]", "[50, 9, 1]", "[0, 2, 1]"), "L");
  EXPECT_EQ(batched(3, 4, 5, "[70, 1, 6]", "[50, 1, 5]", "[1, 0, 2]"), "L");
  EXPECT_EQ(batched(3, 4, 5, "[0, 1, 6]", "[50, 9, 1]", "[0, 2, 1]"), "L");
  EXPECT_EQ(batched(1, 4, 5, "[70, 1, 6]", "[50, 1, 5]", "[0, 1, 2]"), "L");
  EXPECT_EQ(batched(3, 1, 5, "[70, 7, 1]", "[50, 9, 1]", "[0, 1, 2]"), "L");
}

TEST_F(LibraryMatmuls, IgnoreTheStridesOfSingleRowsAndBatches) {
  EXPECT_EQ(
      steps_of("%a = input(f32, [1, 1, 5], [99, 77, 1]) %b = input(f32, [1, 5, 8], [55, 8, 1]) %p = matmul(%a, %b) "
               "%bias = input(f32, [1, 1, 8], [3, 3, 1]) %y = add(%p, %bias) return %y"),
      "L");
}

TEST_F(LibraryMatmuls, ReadSlicesWhereTheyLie) {
  EXPECT_EQ(steps_of("%x = input(f32, [9, 12], [12, 1]) %r = slice(%x; 0, 1, 4, 2) %a = slice(%r; 1, 3, 5, 1) "
                     "%b = input(f32, [5, 8], [8, 1]) %p = matmul(%a, %b) %c = input(f32, [1, 12], [12, 1]) "
                     "%s = slice(%c; 1, 4, 8, 1) %bias = expand(%s; [4, 8]) %y = add(%bias, %p) return %y"),
            "L");
}

TEST_F(LibraryMatmuls, LeaveOtherOperandsToGeneratedCode) {
  const std::string rest = "%b = input(f32, [5, 8], [8, 1]) %p = matmul(%a, %b) return %p";
  for (const char* strides : {"[10, 2]", "[0, 1]", "[1, 1]"})
    EXPECT_EQ(steps_of(fmt::format("%a = input(f32, [6, 5], {}) {}", strides, rest)), "k") << strides;
  EXPECT_EQ(steps_of("%x = input(f32, [6, 5], [5, 1]) %a = exp(%x) " + rest), "kL");
}

TEST_F(LibraryMatmuls, TakeInABiasAlongTheResultsRows) {
  const std::string sum = "%y = add(%p, %bias) ", turned = "%t = permute(%y; [1, 0]) return %t";
  EXPECT_EQ(steps_of(product + row_bias + sum + "return %y"), "L");
  EXPECT_EQ(steps_of(product + column_bias + sum + "return %y"), "Lk");
  EXPECT_EQ(steps_of(product + column_bias + sum + turned), "L");
}

TEST_F(LibraryMatmuls, TakeInOneActivationAfterTheBias) {
  const std::string start = product + row_bias + zero;
  EXPECT_EQ(steps_of(start + "%s = add(%p, %bias) %y = maximum(%s, %zero) return %y"), "L");
  EXPECT_EQ(steps_of(start + "%s = add(%p, %bias) %y = gelu(%s; true) return %y"), "L");
  EXPECT_EQ(steps_of(start + "%s = maximum(%p, %zero) %y = add(%s, %bias) return %y"), "Lk");
  EXPECT_EQ(steps_of(start + "%s = gelu(%p; true) %y = maximum(%s, %zero) return %y"), "Lk");
  EXPECT_EQ(steps_of(start + "%s = maximum(%p, %zero) %y = add(%s, %p) return %y"), "Lk");
}

TEST_F(LibraryMatmuls, RoundWhereTheGraphDoes) {
  const std::string start =
      "%x = input(bf16, [6, 5], [5, 1]) %a = cast(%x; f32) %w = input(bf16, [5, 8], [8, 1]) %b = cast(%w; f32) "
      "%p = matmul(%a, %b) %c = input(bf16, [1, 8], [8, 1]) %wide = cast(%c; f32) %bias = expand(%wide; [6, 8]) " +
      zero;
  const std::string rounded = "%r = cast(%p; bf16) %q = cast(%r; f32) ", end = "%y = cast(%s; bf16) return %y";
  EXPECT_EQ(steps_of(start + "return %p"), "L");
  EXPECT_EQ(steps_of(start + "%s = add(%p, %bias) " + end), "L");
  EXPECT_EQ(steps_of(start + rounded + "%s = maximum(%q, %zero) " + end), "L");
  EXPECT_EQ(steps_of(start + rounded + "%s = add(%q, %bias) " + end), "Lk");
  EXPECT_EQ(steps_of(start + rounded + "return %q"), "Lk");
}

/// A product in fp8 of 6 rows, with two scales and a bias to choose from. Two kernels make the factors.
std::string fp8_product(int columns = 16, int depth = 32, const char* dtypes = "e4m3") {
  return fmt::format(
      "%x = input(f32, [6, {1}], [{1}, 1]) %a = cast(%x; {2}) %w = input(f32, [{0}, {1}], [{1}, 1]) "
      "%v = cast(%w; {2}) %b = permute(%v; [1, 0]) %p = matmul(%a, %b) "
      "%i = input(f32, [1, 1], [1, 1]) %first = expand(%i; [6, {0}]) "
      "%j = input(f32, [1, 1], [1, 1]) %second = expand(%j; [6, {0}]) "
      "%c = input(bf16, [1, {0}], [{0}, 1]) %wide = cast(%c; f32) %bias = expand(%wide; [6, {0}]) ",
      columns, depth, dtypes);
}

/// Those from the library's on, or none.
std::string fp8_steps_of(const std::string& text) {
  const std::string steps = steps_of(text, 1e-2);
  return steps.substr(std::min(steps.find('L'), steps.size()));
}

TEST_F(LibraryMatmuls, TakeInScalesABiasAndARoundingInFp8) {
  const std::string scaled = fp8_product() + "%once = mul(%p, %first) %s = mul(%once, %second) ";
  EXPECT_EQ(fp8_steps_of(scaled + "return %s"), "L");
  EXPECT_EQ(fp8_steps_of(scaled + "%y = cast(%s; f16) return %y"), "L");
  EXPECT_EQ(fp8_steps_of(scaled + "%t = add(%s, %bias) %y = cast(%t; bf16) return %y"), "L");
  EXPECT_EQ(fp8_steps_of(scaled + "%t = add(%s, %bias) %y = cast(%t; f16) return %y"), "Lk");
  EXPECT_EQ(fp8_steps_of(scaled + "%y = add(%s, %bias) return %y"), "Lk");
  EXPECT_EQ(fp8_steps_of(scaled + "%y = mul(%s, %first) return %y"), "Lk");
  EXPECT_EQ(fp8_steps_of(fp8_product() + "%y = mul(%p, %bias) return %y"), "Lk");
  EXPECT_EQ(fp8_steps_of(fp8_product() + "%t = add(%p, %bias) %s = mul(%t, %first) %y = cast(%s; bf16) return %y"),
            "Lk");
}

TEST_F(LibraryMatmuls, LeaveOtherProductsInFp8ToGeneratedCode) {
  for (const std::string& start : {fp8_product(24), fp8_product(16, 40), fp8_product(16, 32, "e5m2")})
    EXPECT_EQ(fp8_steps_of(start + "%y = mul(%p, %first) return %y"), "") << start;
}

TEST_F(LibraryMatmuls, KeepWidenedFp8FromItsTensorCores) {
  const GpuSteps steps = gpu_steps_for(
      "%x = input(e4m3, [6, 32], [32, 1]) %a = cast(%x; f32) %w = input(e4m3, [32, 16], [1, 32]) %b = cast(%w; f32) "
      "%p = matmul(%a, %b) return %p",
      cuda(90));
  EXPECT_EQ(std::get<MatmulStep>(steps.program.steps.back()).left.dtype, DType::f16);
}

std::string product_in(const char* dtype) {
  return fmt::format("%a = input({0}, [8, 8], [8, 1]) %b = input({0}, [8, 8], [8, 1]) %p = matmul(%a, %b) return %p",
                     dtype);
}

TEST_F(LibraryMatmuls, ServeF16ButNotBf16BeforeAmpere) {
  const auto is_librarys = [](const char* dtype) {
    return std::holds_alternative<MatmulStep>(gpu_steps_for(product_in(dtype), cuda(75)).program.steps.back());
  };
  EXPECT_TRUE(is_librarys("f16"));
  EXPECT_FALSE(is_librarys("bf16"));
  setenv("FUSEE_MATMUL", "cutlass", 1);
  EXPECT_FALSE(is_librarys("f16"));
}

TEST_F(LibraryMatmuls, UseTf32OnlyForF32FromAmpereOnWhenAllowed) {
  const auto uses_tf32 = [](const char* dtype, int architecture, bool is_allowed) {
    const GpuSteps steps =
        plan_gpu_steps(runnable_graph(product_in(dtype)), cuda(architecture), true, {.allows_tf32 = is_allowed});
    return std::get<MatmulStep>(steps.program.steps.back()).allows_tf32;
  };
  EXPECT_TRUE(uses_tf32("f32", 80, true));
  EXPECT_FALSE(uses_tf32("f32", 80, false));
  EXPECT_FALSE(uses_tf32("f32", 75, true));
  EXPECT_FALSE(uses_tf32("f64", 80, true));
}

TEST_F(LibraryMatmuls, ServeOtherSizes) {
  EXPECT_EQ(
      steps_of("size s0 >= 2 hint 3 size s1 >= 2 hint 7 size s2 >= 2 hint 9 "
               "%a = input(f32, [s0, s1], [s2, 1]) %b = input(f32, [s1, 4], [4, 1]) %p = matmul(%a, %b) return %p",
               1e-5, {{3, 7, 9}, {5, 2, 2}}),
      "L");
}

TEST_F(LibraryMatmuls, ReadAnOperandBeforeItIsUpdated) {
  const std::string steps = steps_of(product + row_bias +
                                     "%one = full(f32, [6, 5], 1.0) %u = update(%a, %a, %one; \"replace\") "
                                     "%y = add(%p, %bias) return %y");
  EXPECT_EQ(std::ranges::count(steps, 'L'), 1);
}

}  // namespace
}  // namespace fusee
