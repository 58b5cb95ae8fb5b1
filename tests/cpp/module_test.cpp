#include "runtime/module.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "compile/split_module.h"
#include "dispatch/guesses.h"
#include "format/encoding.h"
#include "graph/text.h"
#include "graph_checks.h"

namespace fusee {
namespace {

/// Doubles the first `x[0]` elements of `x` if `x[1]` is above 0, and then adds 1 to them `x[1]` times.
constexpr const char* branch_and_loop = R"(
size s0 >= 0 hint 3
size s1 >= 0 hint 2
%0 = input(i64, [6], [1]) : i64[6]
%1 = slice(%0; 0, 0, 1, 1) : i64[1]
%2 = reshape(%1; []) : i64[]
%3 = read(%2; s0) : i64[]
%4 = check(-1*s0 + 6, "") : bool[]
%5 = slice(%0; 0, 0, s0, 1) : i64[s0]
%6 = slice(%0; 0, 1, 1, 1) : i64[1]
%7 = reshape(%6; []) : i64[]
%8 = read(%7; s1) : i64[]
%9 = branch(s1 + -1) : bool[]
%10 = add(%5, %5) : i64[s0]
%11 = otherwise() : bool[]
%12 = end() : bool[]
%13 = merge(%10, %5; [s0]) : i64[s0]
%14 = loop(s1, false) : bool[]
%15 = carried(%13) : i64[s0]
%16 = full(i64, [s0], 1) : i64[s0]
%17 = add(%15, %16) : i64[s0]
%18 = carry(%15, %17) : i64[s0]
%19 = end() : bool[]
return %15
)";

const Program& compiled() {
  static const Program program = compile(runnable_graph(branch_and_loop), {});
  return program;
}

std::vector<int64_t> run(const Program& program, std::vector<int64_t> x) {
  std::vector<int64_t> result;
  void* const input = x.data();
  void* output = nullptr;
  Executable(program).run({.inputs = {&input, 1}, .allocate_outputs = [&](std::span<const int64_t> sizes) {
                             result.resize(sizes[0]);
                             output = result.data();
                             return std::span<void* const>(&output, 1);
                           }});
  return result;
}

template <class Step>
Step& first(Module& module) {
  return std::get<Step>(
      *std::ranges::find_if(module.steps, [](const auto& it) { return std::holds_alternative<Step>(it); }));
}

std::string error_after(FunctionRef<void(Module&)> damage) {
  Program program = compiled();
  Module module = *program.module;
  damage(module);
  program.module = std::make_shared<const Module>(module);
  return error_of([&] { verify(program); });
}

TEST(Module, ReadsAllNumbersThatAreReadyInOneCall) {
  const SplitModule split = split_module(runnable_graph(branch_and_loop));
  EXPECT_EQ(std::get<CallStep>(split.module.steps[0]).reads, (std::vector{0, 1}));
  EXPECT_TRUE(std::holds_alternative<CheckStep>(split.module.steps[1]));
  EXPECT_TRUE(std::ranges::none_of(split.graphs, has_control_flow));
}

TEST(Module, BranchesAndLoopsAlsoAfterEncoding) {
  for (const Program& program : {compiled(), decode_program(encode(compiled()))}) {
    EXPECT_EQ(run(program, {3, 0, 7, 0, 0, 0}), (std::vector<int64_t>{3, 0, 7}));
    EXPECT_EQ(run(program, {3, 1, 7, 0, 0, 0}), (std::vector<int64_t>{7, 3, 15}));
    EXPECT_EQ(run(program, {2, 100, 7, 0, 0, 0}), (std::vector<int64_t>{104, 300}));
    EXPECT_TRUE(run(program, {0, 5, 7, 0, 0, 0}).empty());
  }
}

TEST(Module, TellsTheNumbersThatFailedACheck) try {
  run(compiled(), {7, 1, 0, 0, 0, 0});
  FAIL();
} catch (const CheckFailed& failure) {
  EXPECT_EQ(failure.numbers, (std::vector<std::optional<int64_t>>{7, 1}));
}

TEST(Module, IsVerified) {
  const auto expect = [](const char* problem, FunctionRef<void(Module&)> damage) {
    EXPECT_NE(error_after(damage).find(problem), std::string::npos) << problem << ", but: " << error_after(damage);
  };
  EXPECT_EQ(error_after([](Module&) {}), "");
  expect("missing part", [](Module& it) { first<CallStep>(it).part = 99; });
  expect("does not fit its part", [](Module& it) { first<CallStep>(it).reads.pop_back(); });
  expect("missing buffer", [](Module& it) { first<CallStep>(it).inputs[0].index = 1; });
  expect("missing size", [](Module& it) { first<CallStep>(it).reads[0] = 2; });
  expect("has not been read", [](Module& it) { std::swap(it.steps[0], it.steps[1]); });
  expect("reaches past its end", [](Module& it) { first<LoopStep>(it).body_steps = 2; });
  expect("reaches past its end", [](Module& it) { first<BranchStep>(it).true_steps = -1; });
  expect("has no contents", [](Module& it) { first<BranchStep>(it) = {first<BranchStep>(it).margin, 2, 0}; });
  expect("missing temporary", [](Module& it) { first<LoopStep>(it).carries[0].next = -1; });
  expect("leaves a loop", [](Module& it) { it.steps[1] = ExitStep{}; });
  expect("does not end in a call", [](Module& it) { it.steps.emplace_back(CheckStep{}); });
  expect("is a module", [](Module& it) { it.parts[0] = compiled(); });
  expect("nest more than", [](Module& it) {
    for (int depth = 0; depth <= Module::most_nesting; ++depth) it.steps.insert(it.steps.begin(), BranchStep{0, depth});
  });
}

TEST(Guesses, AreChosenToSuitAllConditions) {
  const Shape sizes{Sym::size(0, 1, 20), Sym::size(1, 0, 48), Sym::size(2, 0, 48), Sym::size(3, 0, 48)};
  const Sym excess = sizes[1] + sizes[2] + sizes[3] - sizes[0];
  const Guesses found = solve_guesses(sizes, 1, {}, {excess, -excess}, {sizes[1] - 5}, 2).value();
  EXPECT_EQ(found.at(0).value + found.at(1).value + found.at(2).value, 20);
  EXPECT_GE(found.at(0).value, 5);
  EXPECT_GE(std::min(found.at(1).value, found.at(2).value), 2);
  EXPECT_EQ(solve_guesses(sizes, 1, {}, {-(sizes[1] % 7)}, {}, 2).value().at(0).value % 7, 0);
  // A number that a call has really had stays.
  EXPECT_FALSE(solve_guesses(sizes, 1, {{0, {48, true}}}, {10 - sizes[1]}, {}, 2));
}

}  // namespace
}  // namespace fusee
