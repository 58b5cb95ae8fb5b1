#include "passes/pipeline.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/counters.h"
#include "graph/text.h"
#include "graph_checks.h"

namespace fusee {
namespace {

constexpr const char* encoder_layer = R"(size s0 >= 2 hint 19
  %x = input(f32, [s0, 32], [32, 1]) %w = input(f32, [32, 32], [1, 32])
  %n = layer_norm(%x; [1], 1e-05) %p = matmul(%n, %w) %split = reshape(%p; [s0, 2, 16]) %heads = permute(%split; [1, 0, 2])
  %a = attention(%heads, %heads, %heads; 0.25, true, false, -inf) %back = permute(%a; [1, 0, 2]) %joined = reshape(%back; [s0, 32])
  %one = full(f32, [s0, 32], 1.0) %same = mul(%joined, %one) %g = gelu(%same; false) %t = tanh(%x) %e = exp(%t)
  %y = add(%g, %e) %h = cast(%y; bf16) %f = cast(%y; f16) return %y, %h, %f)";

TEST(Pipeline, CompilesForEveryInstructionSet) {
  std::vector<std::vector<std::byte>> codes;
  for (const char* instruction_set : {"avx2", "avx512", "neon"}) {
    const Program program = compile(runnable_graph(encoder_layer), {.instruction_set = instruction_set});
    EXPECT_FALSE(program.code.functions.empty());
    for (const std::vector<std::byte>& other : codes) EXPECT_FALSE(program.code.bytes == other) << instruction_set;
    codes.push_back(program.code.bytes);
  }
}

TEST(Pipeline, UsesTheInstructionForPairsOfBf16) {
  const auto count_in = [](const char* instruction_set) {
    Graph graph = runnable_graph(R"(%x = input(bf16, [64, 32], [32, 1]) %w = input(bf16, [32, 12], [1, 32])
      %a = cast(%x; f32) %b = cast(%w; f32) %y = matmul(%a, %b) return %y)");
    const std::vector<std::byte> code = compile(std::move(graph), {.instruction_set = instruction_set}).code.bytes;
    // vdpbf16ps: an EVEX prefix with the map 0F38 and the prefix F3, and then the opcode 52.
    const auto has = [&](size_t at, int mask, int bits) { return (std::to_integer<int>(code[at]) & mask) == bits; };
    int count = 0;
    for (size_t at = 0; at + 4 < code.size(); ++at)
      count += has(at, 0xff, 0x62) && has(at + 1, 7, 2) && has(at + 2, 0x83, 2) && has(at + 4, 0xff, 0x52) ? 1 : 0;
    return count;
  };
  EXPECT_GE(count_in("avx512bf16"), 24);
  EXPECT_EQ(count_in("avx512"), 0);
}

TEST(Pipeline, ListsTheValidPasses) {
  for (const char* name : {"remove_everything", "lower_scatter"}) {
    const std::string error = error_of([&] { validate({.enabled = {{name, false}}}); });
    EXPECT_NE(error.find(name), std::string::npos);
    for (const auto& [valid, enabled] : without_passes().passes.enabled)
      EXPECT_NE(error.find(valid), std::string::npos);
  }
}

TEST(Pipeline, CountsTheRewritesOfPassesThatAreOn) {
  for (const bool enabled : {false, true}) {
    const double before = counter("rewrites.remove_noops");
    Graph graph = runnable_graph(encoder_layer);
    run_passes(graph, {.enabled = {{"remove_noops", enabled}}});
    EXPECT_EQ(counter("rewrites.remove_noops") > before, enabled);
    EXPECT_EQ(to_text(graph).find("= mul(") == std::string::npos, enabled);
  }
}

TEST(Pipeline, DumpsEachGraphApartInTextThatParses) {
  std::string root = testing::TempDir() + "fusee-dump-XXXXXX";
  ASSERT_NE(mkdtemp(root.data()), nullptr);
  setenv("FUSEE_DUMP_DIR", (root + "/new/folder").c_str(), 1);
  for (int i = 0; i < 2; ++i) {
    Graph graph = runnable_graph(encoder_layer);
    run_passes(graph, {});
  }
  unsetenv("FUSEE_DUMP_DIR");
  std::map<std::string, int> files_by_stage;
  for (const auto& file : std::filesystem::directory_iterator(root + "/new/folder")) {
    std::string text;
    std::getline(std::ifstream(file.path()), text, '\0');
    EXPECT_EQ(to_text(parse_graph(text)), text);
    const std::string name = file.path().stem();
    ++files_by_stage[name.substr(name.rfind('-') + 1)];
  }
  std::filesystem::remove_all(root);
  EXPECT_EQ(files_by_stage["recorded"], 2);
  EXPECT_EQ(files_by_stage["reinplace"], 2);
}

}  // namespace
}  // namespace fusee
