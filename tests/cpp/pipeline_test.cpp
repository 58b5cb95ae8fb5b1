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

/// Bytes of an instruction: a mask for each, and what it leaves.
using Encoding = std::vector<std::pair<int, int>>;

/// How often it occurs in a linear layer's code. With a format, the weights are frozen.
int count_in(const char* instruction_set, const Encoding& encoding, const char* format = nullptr) {
  Graph graph = runnable_graph(R"(%x = input(bf16, [64, 128], [128, 1]) %w = input(bf16, [128, 12], [1, 128])
    %a = cast(%x; f32) %b = cast(%w; f32) %y = matmul(%a, %b) return %y)");
  CompileOptions options{.instruction_set = instruction_set};
  if (format != nullptr) options.passes.freezing = {{1}, format};
  const std::vector<std::byte> code = compile(std::move(graph), options).code.bytes;
  const auto matches = [](std::byte byte, std::pair<int, int> part) {
    return (std::to_integer<int>(byte) & part.first) == part.second;
  };
  int count = 0;
  for (size_t at = 0; at + encoding.size() <= code.size(); ++at)
    count += std::ranges::equal(std::span(code).subspan(at, encoding.size()), encoding, matches) ? 1 : 0;
  return count;
}

TEST(Pipeline, UsesTheInstructionForPairsOfBf16) {
  // An EVEX prefix with the map 0F38 and the prefix F3, and then the opcode 52.
  const Encoding vdpbf16ps{{0xff, 0x62}, {7, 2}, {0x83, 2}, {0, 0}, {0xff, 0x52}};
  EXPECT_GE(count_in("avx512bf16", vdpbf16ps), 24);
  EXPECT_GE(count_in("avx512bf16", vdpbf16ps, "bf16"), 24);
  EXPECT_EQ(count_in("avx512", vdpbf16ps), 0);
}

TEST(Pipeline, UsesTheMatrixUnitForFrozenWeights) {
  // A VEX prefix with the map 0F38 and the prefix F3, and then the opcode 5C.
  const Encoding tdpbf16ps{{0xff, 0xc4}, {0x1f, 2}, {0x87, 2}, {0xff, 0x5c}};
  EXPECT_GE(count_in("amx", tdpbf16ps, "bf16"), 4);
  EXPECT_EQ(count_in("avx512bf16", tdpbf16ps, "bf16"), 0);
  // The products of bytes have the opcode 5E, and a prefix for each pair of signs.
  const Encoding tdpbytes{{0xff, 0xc4}, {0x1f, 2}, {0x84, 0}, {0xff, 0x5e}};
  for (const char* format : {"int8", "int4"}) {
    EXPECT_GE(count_in("amx", tdpbytes, format), 4);
    EXPECT_EQ(count_in("avx512bf16", tdpbytes, format), 0);
  }
  EXPECT_EQ(count_in("amx", tdpbf16ps, "f32"), 0);
}

TEST(Pipeline, UsesTheInstructionsForBytes) {
  // The map 0F38, the prefix 66 and the opcode 50, after an EVEX or a VEX prefix.
  const Encoding wide_vpdpbusd{{0xff, 0x62}, {7, 2}, {0x83, 1}, {0, 0}, {0xff, 0x50}};
  const Encoding vpdpbusd{{0xff, 0xc4}, {0x1f, 2}, {0x83, 1}, {0xff, 0x50}};
  const Encoding sdot{{0, 0}, {0xfc, 0x94}, {0xe0, 0x80}, {0xff, 0x4e}};
  const Encoding smmla{{0, 0}, {0xfc, 0xa4}, {0xe0, 0x80}, {0xff, 0x4e}};
  for (const char* format : {"int8", "int4"}) {
    EXPECT_GE(count_in("avx512vnni", wide_vpdpbusd, format), 32);
    EXPECT_GE(count_in("avxvnni", vpdpbusd, format), 32);
    EXPECT_GE(count_in("neondot", sdot, format), 32);
    EXPECT_GE(count_in("neoni8mm", smmla, format), 32);
    EXPECT_EQ(count_in("neondot", smmla, format), 0);
    EXPECT_EQ(count_in("avx2", vpdpbusd, format) + count_in("neon", sdot, format), 0);
  }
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
    run_passes(graph, Target{}, {.enabled = {{"remove_noops", enabled}}});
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
    run_passes(graph, Target{}, {});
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
