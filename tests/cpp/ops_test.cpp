#include <gtest/gtest.h>

#include <cstring>

#include "compile/cpu/dispatch_key.h"
#include "dispatch/recording.h"
#include "graph/text.h"
#include "ops/operators.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

Tensor floats(const Shape& sizes, const std::vector<float>& values) {
  return host_tensor({DType::f32, sizes},
                     {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

std::vector<float> elements(const Tensor& tensor) {
  std::vector<float> values(tensor.bytes().size() / sizeof(float));
  std::memcpy(values.data(), tensor.bytes().data(), tensor.bytes().size());
  return values;
}

Tensor record(Recording& recording, std::string_view name, Stack arguments) {
  return unbox<Tensor>(recording.call(operators().at(name), std::move(arguments)));
}

void expect_graph(Graph graph, const std::string& expected) {
  remove_dead_code(graph);
  verify(graph);
  for (const auto& node : graph.nodes) node->origin = nullptr;
  EXPECT_EQ(to_text(graph), to_text(parse_graph(expected)));
}

TEST(Operators, MetaGivesOnlyTypes) {
  const Sym n = Sym::size(0, 2, 5);
  const Tensor sum =
      operators().at("aten::add.Tensor").call(meta_tensor({DType::i32, {n, 1}}), meta_tensor({DType::f16, {3}}));
  EXPECT_EQ(sum.type, (Type{DType::f16, {n, 3}}));
  // The zero that this compares with comes from a factory, which has no operand to take its key from.
  EXPECT_EQ(operators().at("aten::relu").call(sum).keys, KeySet{Key::meta});
}

TEST(Operators, RefuseTooManyPartsBeforeMakingThem) {
  Recording recording;
  const Tensor x = recording.add_input({{DType::f32, {INT32_MAX}}, {1}});
  EXPECT_THROW(recording.call(operators().at("aten::split.Tensor"), {x, Sym(1), Sym(0)}), Unsupported);
  EXPECT_THROW(recording.call(operators().at("aten::unbind.int"), {x, Sym(0)}), Unsupported);
}

TEST(Operators, CpuComputesAtOnce) {
  register_cpu_key();
  register_cpu_key();
  const Tensor matrix = floats({2, 2}, {1, 2, 3, 4});
  const Tensor result = operators().at("aten::addmm").call(floats({2}, {10, 20}), matrix, matrix);
  EXPECT_EQ(elements(result), (std::vector<float>{17, 30, 25, 42}));
}

TEST(Functionalize, AWriteThroughAViewReachesItsBaseAndOtherViews) {
  Recording recording;
  const Tensor x = recording.add_input({{DType::f32, {2, 3}}, {3, 1}});
  const Tensor turned = record(recording, "aten::t", {x});
  record(recording, "aten::zero_", {record(recording, "aten::select.int", {x, 0, -1})});
  EXPECT_TRUE(recording.is_written(0));
  expect_graph(recording.finish({{turned, {2, 1}}}), R"(
    %0 = input(f32, [2, 3], [3, 1])
    %1 = full(f32, [3], 0.0)
    %2 = reshape(%1; [1, 3])
    %3 = slice_scatter(%0, %2; 0, 1, 1)
    %4 = permute(%3; [1, 0])
    %5 = copy(%4; [2, 1])
    %6 = update(%0, %0, %3; "replace")
    return %5)");
}

TEST(Functionalize, AResultDoesNotSeeLaterWrites) {
  Recording recording;
  const Tensor x = recording.add_input({{DType::f32, {4}}, {1}});
  const Tensor y = recording.add_input({{DType::f32, {4}}, {1}});
  const Tensor old = record(recording, "aten::clone", {x});
  record(recording, "aten::copy_", {x, y});
  record(recording, "aten::copy_", {y, old});
  expect_graph(recording.finish({{old, {1}}}), R"(
    %0 = input(f32, [4], [1])
    %1 = input(f32, [4], [1])
    %2 = copy(%0; [1])
    %3 = copy(%0; [1])
    %4 = update(%0, %0, %1; "replace")
    %5 = update(%1, %1, %3; "replace")
    return %2)");
}

TEST(Recording, KnowsWhichInputsHaveDistinctElements) {
  Recording recording;
  for (const Shape& strides : {Shape{1, 4}, Shape{10, 2}, Shape{0, 1}, Shape{2, 1}})
    recording.add_input({{DType::f32, {4, 3}}, strides});
  EXPECT_TRUE(recording.has_distinct_elements(0));
  EXPECT_TRUE(recording.has_distinct_elements(1));
  EXPECT_FALSE(recording.has_distinct_elements(2));
  EXPECT_FALSE(recording.has_distinct_elements(3));
}

}  // namespace
}  // namespace fusee
