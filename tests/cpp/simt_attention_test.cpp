#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "graph/text.h"
#include "simulation_checks.h"

namespace fusee {
namespace {

/// Any of the sizes may be `s0` or `s1`.
struct Case {
  std::string dtype = "bf16";
  std::string batch = "2";
  std::string queries = "20";
  std::string keys = "40";
  std::string depth = "32";
  std::string features = depth;
  /// Defines `%mask`, from `{all}`: the sizes of the scores, which are `{batch}`, `{queries}` and `{keys}`.
  std::string mask;
  bool is_causal = false;
  bool zeroes_masked_rows = true;
  std::string fill = "-inf";
  std::string sizes;

  std::string text() const;
};

Shape shape_of(const std::string& declarations, const std::string& sizes) {
  return parse_graph(fmt::format("{} %x = full(f32, [{}], 0.0) return %x", declarations, sizes)).outputs[0]->sizes();
}

std::string input(const std::string& dtype, const Shape& sizes) {
  return fmt::format("input({}, {}, {})", dtype, text_of(sizes), text_of(contiguous_strides(sizes)));
}

std::string Case::text() const {
  const std::string leading = batch.empty() ? "" : batch + ", ";
  const auto operand = [&](const char* name, const std::string& rows, const std::string& columns) {
    return fmt::format("%{0}0 = {1} %{0} = cast(%{0}0; {2})\n", name,
                       input(dtype, shape_of(sizes, leading + rows + ", " + columns)), dtype == "f64" ? dtype : "f32");
  };
  return fmt::format("{}\n{}{}{}{}\n%a = attention(%q, %k, %v{}; 0.25, {}, {}, {}) %y = cast(%a; {}) return %y", sizes,
                     operand("q", queries, depth), operand("k", keys, depth), operand("v", keys, features),
                     fmt::format(fmt::runtime(mask), fmt::arg("all", leading + queries + ", " + keys),
                                 fmt::arg("queries", queries), fmt::arg("keys", keys)),
                     mask.empty() ? "" : ", %mask", is_causal, zeroes_masked_rows, fill, dtype);
}

/// One rounding of the result, or that of a sum of many terms.
double tolerance_for(const std::string& dtype) {
  return dtype == "bf16" ? 0x1p-7 : dtype == "f16" ? 0x1p-10 : dtype == "f32" ? 1e-5 : 1e-13;
}

/// On tensor cores, and in f32 without them.
void expect_both_forms_agree(Case sample, const std::vector<std::vector<int64_t>>& sizes = {{}}) {
  expect_simulation_agrees(sample.text(), cuda(90), tolerance_for(sample.dtype), sizes);
  sample.dtype = "f32";
  expect_simulation_agrees(sample.text(), plain_gpu(), tolerance_for(sample.dtype), sizes);
}

bool uses_tensor_cores(const kernel::simt::Kernel& kernel) {
  return std::ranges::count(kernel.function.body, kernel::Intrinsic::multiply_bf16, &kernel::Instruction::intrinsic) >
         0;
}

/// Few processors, so that small problems take the tiles of large ones.
Target small_card(int processors) {
  Target target = cuda(80);
  target.gpu->processors = processors;
  return target;
}

const std::string by_key = "%m = input(bool, [1, 1, {keys}], [0, 0, 1]) %mask = expand(%m; [{all}])";
const std::string by_score = "%m = input(bool, [1, {queries}, {keys}], [0, {keys}, 1]) %mask = expand(%m; [{all}])";
const std::string by_query = "%m = input(bool, [1, {queries}, 1], [0, 1, 0]) %mask = expand(%m; [{all}])";
const std::string biased =
    "%m = input(f16, [1, {queries}, {keys}], [0, {keys}, 1]) %w = cast(%m; f32) %mask = expand(%w; [{all}])";

TEST(SimtAttention, TakesAnyLengths) {
  const std::pair<const char*, const char*> lengths[] = {{"1", "1"},    {"16", "16"}, {"32", "128"},
                                                         {"17", "197"}, {"3", "300"}, {"70", "7"}};
  for (const auto& [queries, keys] : lengths) expect_both_forms_agree({.queries = queries, .keys = keys});
}

TEST(SimtAttention, TakesAnyHeadSizes) {
  const std::pair<const char*, const char*> heads[] = {{"1", "1"},     {"5", "3"},   {"80", "40"},
                                                       {"256", "256"}, {"300", "8"}, {"8", "300"}};
  for (const auto& [depth, features] : heads)
    expect_both_forms_agree({.batch = "", .queries = "9", .keys = "70", .depth = depth, .features = features});
}

TEST(SimtAttention, TakesEveryDTypeAndSmallBlocks) {
  for (const char* dtype : {"f16", "bf16", "f32", "f64"})
    for (const Target& target : {cuda(80), plain_gpu(), plain_gpu(8)})
      expect_simulation_agrees(Case{.dtype = dtype, .batch = "2, 1", .keys = "70"}.text(), target,
                               tolerance_for(dtype));
  expect_simulation_agrees(Case{.dtype = "f64", .depth = "256"}.text(), plain_gpu(), tolerance_for("f64"));
}

TEST(SimtAttention, UsesTensorCoresForHalfPrecision) {
  EXPECT_TRUE(uses_tensor_cores(gpu_steps_for(Case{}.text(), cuda(80)).kernels.at(0)));
  EXPECT_FALSE(uses_tensor_cores(gpu_steps_for(Case{}.text(), cuda(75)).kernels.at(0)));
}

TEST(SimtAttention, AppliesMasks) {
  for (const std::string& mask : {by_key, by_score, biased})
    for (const char* keys : {"64", "37", "270"}) expect_both_forms_agree({.keys = keys, .mask = mask});
  expect_both_forms_agree({.mask = by_score, .fill = "-1.5"});
  expect_both_forms_agree({.mask = by_score, .is_causal = true, .fill = "2.0"});
}

TEST(SimtAttention, GivesZerosOrNaNOrTheMeanForMaskedRows) {
  for (const char* keys : {"40", "1100"}) {
    expect_both_forms_agree({.batch = "1", .keys = keys, .depth = "8", .mask = by_query});
    expect_both_forms_agree({.batch = "1", .keys = keys, .depth = "8", .mask = by_query, .zeroes_masked_rows = false});
  }
  expect_both_forms_agree({.mask = by_query, .fill = "-3.4e38"});
}

TEST(SimtAttention, PassesNaNOnToItsRowAlone) {
  const std::string mask = R"(%m = input(f32, [1, {queries}, {keys}], [0, {keys}, 1])
    %c = full(f32, [1, {queries}, {keys}], 1.95) %s = add(%m, %c) %r = sqrt(%s) %mask = expand(%r; [{all}]))";
  expect_both_forms_agree({.mask = mask});
}

TEST(SimtAttention, SkipsStepsThatTheMaskHides) {
  const std::string band = R"(%i = iota({queries}) %j = iota({keys}) %c = full(i64, [{queries}], 12) %s = mul(%i, %c)
    %ir = reshape(%s; [1, {queries}, 1]) %jr = reshape(%j; [1, 1, {keys}])
    %ie = expand(%ir; [{all}]) %je = expand(%jr; [{all}]) %mask = less(%ie, %je))";
  for (const char* fill : {"-inf", "0.5"})
    expect_simulation_agrees(
        Case{.batch = "1", .queries = "50", .keys = "520", .depth = "16", .mask = band, .fill = fill}.text(), cuda(90),
        tolerance_for("bf16"));
}

TEST(SimtAttention, StopsAfterTheLastVisibleKey) {
  const std::string filled = R"(%i = iota({queries}) %j = iota({keys}) %c = full(i64, [{queries}], s1) %s = add(%i, %c)
    %ir = reshape(%s; [1, {queries}, 1]) %jr = reshape(%j; [1, 1, {keys}])
    %ie = expand(%ir; [{all}]) %je = expand(%jr; [{all}]) %mask = less(%je, %ie))";
  const std::string sizes = "size s0 >= 1 hint 64 size s1 >= 0 hint 5";
  expect_both_forms_agree({.batch = "1", .queries = "2", .keys = "s0", .depth = "16", .mask = filled, .sizes = sizes},
                          {{64, 0}, {300, 127}, {300, 128}, {1100, 600}, {70, 70}});
}

TEST(SimtAttention, IsCausal) {
  expect_both_forms_agree({.queries = "50", .keys = "50", .is_causal = true});
  expect_both_forms_agree({.batch = "1", .queries = "290", .keys = "270", .depth = "16", .is_causal = true});
  expect_both_forms_agree({.queries = "5", .keys = "300", .is_causal = true});
}

TEST(SimtAttention, GrowsItsTilesWithTheWork) {
  for (const int processors : {2, 4, 8})
    for (const char* dtype : {"bf16", "f32"})
      expect_simulation_agrees(Case{.dtype = dtype, .queries = "130", .keys = "100", .mask = by_score}.text(),
                               small_card(processors), tolerance_for(dtype));
  expect_simulation_agrees(
      Case{.batch = "1", .queries = "200", .keys = "1030", .depth = "16", .is_causal = true}.text(), small_card(1),
      tolerance_for("bf16"));
}

TEST(SimtAttention, ServesOtherSizesThanItWasTracedWith) {
  const std::string sizes = "size s0 >= 1 hint 16 size s1 >= 1 hint 24";
  expect_both_forms_agree({.queries = "s0", .keys = "s1", .mask = by_score, .sizes = sizes}, {{}, {1, 1}, {35, 290}});
  expect_both_forms_agree({.batch = "s1", .queries = "s0", .keys = "s0", .is_causal = true, .sizes = sizes},
                          {{3, 2}, {140, 1}});
  expect_both_forms_agree({.depth = "s0", .features = "s1", .sizes = sizes}, {{}, {3, 1}, {9, 70}});
}

TEST(SimtAttention, SplitsManyKeysOnceThereAreMany) {
  const Case fixed{.queries = "1", .keys = "1300", .depth = "16", .features = "6", .mask = by_key};
  EXPECT_EQ(gpu_steps_for(fixed.text(), cuda(90)).kernels.size(), 2);
  expect_both_forms_agree(fixed);

  const Case growing{.batch = "1", .queries = "2", .keys = "s0", .depth = "16", .sizes = "size s0 >= 1 hint 17"};
  const GpuSteps steps = gpu_steps_for(growing.text(), cuda(90));
  const Sym combining_blocks = std::get<LaunchStep>(steps.program.steps.at(1)).blocks;
  EXPECT_EQ(combining_blocks.hint(), 0);
  EXPECT_GT(combining_blocks.evaluate(std::vector<int64_t>{3100}), 0);
  expect_both_forms_agree(growing, {{}, {600}, {3100}});
}

// This is slow, and runs only with --gtest_also_run_disabled_tests.
TEST(SimtAttention, DISABLED_AgreesAtRandom) {
  std::mt19937 random(1);
  const auto one_of = [&](const std::vector<std::string>& choices) { return choices[random() % choices.size()]; };
  const auto size = [&](const char* symbol, int most) {
    const int64_t value = 1 + random() % (1 + random() % most);
    return one_of({symbol, std::to_string(value), std::to_string(value), round_up(value, 8).str()});
  };
  for (int round = 0; round < 200 && !HasFailure(); ++round) {
    const Case sample{.dtype = one_of({"bf16", "f16", "f32", "f64"}),
                      .batch = one_of({"1", "2"}),
                      .queries = size("s0", round % 2 == 0 ? 200 : 20),
                      .keys = size("s1", round % 2 == 0 ? 300 : 2500),
                      .depth = size("s2", round % 8 == 0 ? 300 : 70),
                      .features = size("s2", round % 8 == 0 ? 300 : 70),
                      .mask = one_of({"", by_key, by_score, by_query}),
                      .is_causal = random() % 3 == 0,
                      .zeroes_masked_rows = random() % 2 == 0,
                      .sizes = "size s0 >= 1 hint 12 size s1 >= 1 hint 40 size s2 >= 1 hint 20"};
    const Target targets[] = {cuda(90), cuda(75), small_card(1), small_card(6), plain_gpu(), plain_gpu(64)};
    expect_simulation_agrees(sample.text(), targets[random() % std::size(targets)], tolerance_for(sample.dtype),
                             {{1 + round % 70, 1 + round * 7, 1 + round % 24}});
  }
}

/// Heads are interleaved in memory, three query heads share a key head, and both ends have neighbours to fuse.
std::string layer(const char* dtype, int queries, int keys) {
  return fmt::format(R"(
    %x = input({0}, [6, {1}, 32], [32, 192, 1]) %turn = input({0}, [6, {1}, 32], [0, 32, 1])
    %xw = cast(%x; f32) %tw = cast(%turn; f32) %turned = mul(%xw, %tw) %q0 = cast(%turned; {0}) %q = cast(%q0; f32)
    %k0 = input({0}, [2, 1, {2}, 32], [32, 0, 64, 1]) %k1 = expand(%k0; [2, 3, {2}, 32])
    %k2 = reshape(%k1; [6, {2}, 32]) %k = cast(%k2; f32)
    %v0 = input({0}, [2, 1, {2}, 32], [{3}, 0, 1, {2}]) %v1 = expand(%v0; [2, 3, {2}, 32])
    %v2 = reshape(%v1; [6, {2}, 32]) %v = cast(%v2; f32)
    %mask = input(bool, [6, {1}, {2}], [{4}, {2}, 1])
    %a = attention(%q, %k, %v, %mask; 0.125, false, true, -inf) %b = permute(%a; [1, 0, 2]) %c = reshape(%b; [{1}, 192])
    %gate = input(f32, [{1}, 192], [192, 1]) %d = mul(%c, %gate) %y = cast(%d; {0}) return %y)",
                     dtype, queries, keys, 32 * keys, queries * keys);
}

TEST(SimtAttention, FusesNeighboursAndFoldsHeadsThatShareKeys) {
  for (const auto& [queries, keys] : {std::pair{1, 48}, {5, 1040}, {40, 40}}) {
    expect_simulation_agrees(layer("bf16", queries, keys), cuda(90), tolerance_for("bf16"));
    expect_simulation_agrees(layer("f32", queries, keys), plain_gpu(), tolerance_for("f32"));
  }
  const GpuSteps steps = gpu_steps_for(layer("bf16", 1, 48), cuda(90));
  ASSERT_EQ(steps.kernels.size(), 1);
  EXPECT_EQ(steps.kernels[0].blocks, 2);
}

}  // namespace
}  // namespace fusee
