#include "graph/graph.h"

#include <gtest/gtest.h>

#include "graph/pattern.h"
#include "graph/rewrite.h"
#include "graph/text.h"
#include "graph_checks.h"

namespace fusee {
namespace {

constexpr const char* every_kind_of_attribute = R"(size s0 >= 2 hint 16
guard -1*s0 + 512 >= 0
guard mod(s0, 2) == 0
%0 = input(f32, [s0, 8], [8, 1]) : f32[s0, 8]
%1 = constant(u8, [4], "\00\22a\5c") : u8[4]
%2 = full(f32, [s0, 8], -inf) : f32[s0, 8]
%3 = full(f64, [], 1e+100) : f64[]
%4 = full(i64, [], 3*s0 + -1) : i64[]
%5 = maximum(%0, %2) : f32[s0, 8] order [1, 0] padded 1
%6 = slice(%5; 0, 0, div(s0, 2), 2) : f32[div(s0, 2), 8]
%7 = reduce(%6; [1], "argmax") : i64[div(s0, 2), 1]
%8 = gelu(%0; true) : f32[s0, 8]
%9 = copy(%8; [8, 1]) : f32[s0, 8]
return %9
)";

TEST(Text, ParsesBack) { EXPECT_EQ(to_text(parse_graph(every_kind_of_attribute)), every_kind_of_attribute); }

TEST(Text, RefusesEveryTruncationOrReadsIt) {
  const std::string text = every_kind_of_attribute;
  for (size_t length = 0; length < text.rfind("return") + 6; ++length)
    EXPECT_NE(error_of([&] { parse_graph(text.substr(0, length)); }), "") << length;
}

void expect_refused(const std::string& rest, const std::string& cause) {
  const std::string error = error_of([&] { parse_graph("%x = input(f32, [4, 8], [8, 1])\n" + rest); });
  EXPECT_NE(error.find(cause), std::string::npos) << rest << "\ngave: " << error;
}

TEST(Text, ErrorsNameTheLine) {
  expect_refused("%y = sine(%x)\nreturn", "line 2: expected a primitive");
  expect_refused("\n%y = exp(%z)\nreturn", "line 3: expected a value that is defined above");
  expect_refused("%y = exp(%x) : f32[4, 9]\nreturn", "line 2: expected the type f32[4, 8]");
  expect_refused("%x = exp(%x)\nreturn", "a name that is not taken");
  expect_refused("%y = iota(s3)\nreturn", "a size that was declared");
  expect_refused("%y = iota(99999999999999999999)\nreturn", "a number");
  expect_refused("return %x extra", "the end");
}

TEST(Verifier, RefusesBadTypes) {
  expect_refused("%y = reshape(%x; [5, 8]) return", "changes the number of elements");
  expect_refused("%y = slice(%x; 0, 2, 3, 1) return", "reaches outside");
  expect_refused("%y = permute(%x; [0, 0]) return", "needs a permutation");
  expect_refused("%y = expand(%x; [8, 8]) return", "size 1");
  expect_refused("%y = matmul(%x, %x) return", "inner sizes");
  expect_refused("%y = add(%x) return", "number of operands");
  expect_refused("%y = cast(%x; 3) return", "wrong kind");
  expect_refused("%y = cast(%x; f64) %z = add(%x, %y) return", "mixes dtypes");
  expect_refused("%y = cast(%x; f16) %z = exp(%y) return", "widened");
  expect_refused("%y = bit_and(%x, %x) return", "needs integers");
}

TEST(Verifier, RefusesBadUpdates) {
  expect_refused("%y = exp(%x) %u = update(%x, %x, %y; \"replace\") %z = neg(%x) return", "overwritten");
  expect_refused("%t = permute(%x; [1, 0]) %y = exp(%x) %u = update(%x, %x, %y; \"replace\") %z = neg(%t) return",
                 "overwritten");
  expect_refused("%y = exp(%x) %u = update(%x, %y, %y; \"replace\") return", "destination");
  expect_refused("%y = exp(%x) %u = update(%y, %y, %x; \"replace\") return", "destination");
}

TEST(Verifier, RefusesAUseBeforeItsDefinition) {
  Graph graph = parse_graph("%x = input(f32, [4], [1]) %y = exp(%x) return");
  std::swap(graph.nodes[0], graph.nodes[1]);
  EXPECT_NE(error_of([&] { verify(graph); }).find("not defined before"), std::string::npos);
}

TEST(Rewrite, NeverMovesAReadPastAnUpdate) {
  const auto drop_double_negation = [](Graph& graph) {
    return rewrite(graph, [&](Node& node) -> Node* {
      if (node.op != Prim::neg || node.operands[0]->op != Prim::neg) return nullptr;
      return graph.add(Prim::reshape, node.operands[0]->operands, {node.sizes()});
    });
  };
  const std::string start = "%x = input(f32, [4], [1]) %e = exp(%x) %a = neg(%x) ";
  for (const char* rest : {"%b = neg(%a) %u = update(%x, %x, %e; \"replace\") %c = copy(%b; [1]) return %c",
                           "%u = update(%x, %x, %e; \"replace\") %b = neg(%a) %c = copy(%b; [1]) return %c"}) {
    Graph graph = parse_graph(start + rest);
    EXPECT_EQ(drop_double_negation(graph), 0);
    EXPECT_EQ(to_text(graph), to_text(parse_graph(start + rest)));
  }
  Graph graph = parse_graph(start + "%b = neg(%a) %c = copy(%b; [1]) %u = update(%x, %x, %e; \"replace\") return %c");
  EXPECT_EQ(drop_double_negation(graph), 1);
}

const std::string two_inputs = "%x = input(f32, [4], [1]) %y = input(f32, [4], [1]) ";

int count_matches(const Pattern& pattern, const std::string& nodes) {
  Graph graph = parse_graph(two_inputs + nodes + " return");
  return apply_rules(graph, {rule(pattern, [&](const Match&) { return graph.nodes[0].get(); })});
}

TEST(Matcher, APatternUsedTwiceIsOneNode) {
  const Pattern a;
  EXPECT_EQ(count_matches(a * a, "%p = mul(%y, %y)"), 1);
  EXPECT_EQ(count_matches(a * a, "%p = mul(%x, %y)"), 0);
}

TEST(Matcher, SwapsOnlyCommutativeOperandsAndBacktracks) {
  const Pattern a, b;
  EXPECT_EQ(count_matches(a * b - a, "%p = mul(%x, %y) %d = sub(%p, %y)"), 1);
  EXPECT_EQ(count_matches(a * b - a, "%p = mul(%x, %y) %d = sub(%y, %p)"), 0);
}

TEST(Matcher, NumbersMatchWithinRounding) {
  const Pattern third = Pattern() * (1.0 / 3);
  EXPECT_EQ(count_matches(third, "%c = full(f32, [4], 0.33333333) %p = mul(%c, %x)"), 1);
  EXPECT_EQ(count_matches(third, "%c = full(f32, [4], 0.3333) %p = mul(%c, %x)"), 0);
}

TEST(Matcher, ReplacesSeveralOutputsTogether) {
  const auto share_the_half = [](Graph& graph) {
    const Pattern a, b;
    const auto replace = [&](const Match& m) {
      Node* half = graph.add(Prim::div, {m[b], graph.full(m[b]->type, 2)});
      return std::vector{graph.add(Prim::add, {m[a], half}), graph.add(Prim::sub, {m[a], half})};
    };
    return apply_rules(graph, {{{a + b * 0.5, a - b * 0.5}, replace}});
  };
  const std::string start =
      two_inputs + "%c = full(f32, [4], 0.5) %h = mul(%y, %c) %s = add(%x, %h) %e = exp(%s) %g = mul(%c, %y)";
  expect_rewrite(share_the_half, start + "%d = sub(%x, %g) return %e, %d", two_inputs + R"(
    %two = full(f32, [4], 2.0) %h = div(%y, %two) %s = add(%x, %h) %d = sub(%x, %h) %e = exp(%s) return %e, %d)");
  expect_unchanged(share_the_half, start + "%d = sub(%y, %g) return %e, %d");
}

}  // namespace
}  // namespace fusee
