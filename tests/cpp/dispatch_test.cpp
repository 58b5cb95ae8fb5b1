#include <gtest/gtest.h>

#include "dispatch/registry.h"
#include "dispatch/trace.h"
#include "graph_checks.h"

namespace fusee {
namespace {

constexpr std::string_view unary = "test::f(Tensor self) -> Tensor";

Tensor tensor_with(KeySet keys) { return {.type = {DType::f32, {2}}, .keys = keys}; }

/// A kernel that says who it is.
Kernel saying(const std::string& name) {
  return [name](const Operator&, KeySet, Stack&) { return Value(name); };
}

/// A kernel that says who it is, and then who is below it.
Kernel wrapping(const std::string& name) {
  return [name](const Operator& op, KeySet keys, Stack& arguments) {
    return Value(name + " " + unbox<std::string>(op.redispatch(keys.below(keys.highest()), arguments)));
  };
}

std::string who_runs(const Operator& op, KeySet keys) { return op.call<std::string>(tensor_with(keys)); }

bool mentions_text(const std::string& message, std::string_view part) {
  return message.find(part) != std::string::npos;
}

TEST(Schema, ParsesTypesDefaultsAndAliasing) {
  const Schema schema = parse_schema(
      "test::f.x(Tensor(a!) self, Tensor?[] at, int[2]? size=None, *, str how=\"a b\") -> (Tensor first, Tensor[])");
  EXPECT_EQ(schema.name, "test::f.x");
  EXPECT_EQ(schema.aliasing, Schema::Aliasing::write);
  ASSERT_EQ(schema.arguments.size(), 4U);
  EXPECT_TRUE(schema.arguments[1].type.has_optional_items && !schema.arguments[1].type.is_optional);
  EXPECT_TRUE(schema.arguments[2].type.is_optional && schema.arguments[2].type.list_length == 2);
  EXPECT_TRUE(schema.arguments[3].is_keyword_only);
  EXPECT_EQ(unbox<std::string>(*schema.arguments[3].default_value), "a b");
  ASSERT_EQ(schema.results.size(), 2U);
  EXPECT_TRUE(schema.results[1].is_list);
  EXPECT_EQ(parse_schema("test::v(Tensor(a -> *) self) -> Tensor(a)[]").aliasing, Schema::Aliasing::view);
  const Schema out = parse_schema("test::f.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!) result");
  EXPECT_TRUE(out.returns_written && out.out_count() == 1 && !out.arguments[0].is_written);
}

TEST(Schema, RefusesBadText) {
  for (const char* text :
       {"f(Tensor self) -> Tensor", "test::f(Tensor self", "test::f(Matrix self) -> Tensor",
        "test::f(int n=two) -> Tensor", "test::f(int[] n=[1, 2) -> Tensor", "test::f(Tensor self) -> Tensor Tensor"})
    EXPECT_THROW(parse_schema(text), Error) << text;
}

TEST(Schema, BindsDefaultsKeywordsAndRepeatedNumbers) {
  const Schema schema = parse_schema("test::f(int n, int[2] step=3, *, float scale=0.5, bool exact=False) -> Tensor");
  const Stack bound = schema.bind({7}, {{"exact", true}});
  EXPECT_EQ(unbox<int>(bound[0]), 7);
  EXPECT_EQ(unbox<Dims>(bound[1]), (Dims{3, 3}));
  EXPECT_EQ(unbox<double>(bound[2]), 0.5);
  EXPECT_TRUE(unbox<bool>(bound[3]));
  EXPECT_TRUE(mentions_text(error_of([&] { schema.bind({}); }), "needs the argument 'n'"));
  EXPECT_TRUE(mentions_text(error_of([&] { schema.bind({1}, {{"n", 2}}); }), "no further argument 'n'"));
  EXPECT_TRUE(mentions_text(error_of([&] { schema.bind({1, 2, 0.1}); }), "3 positional"));
}

TEST(Dispatch, TheTableFollowsRegistrations) {
  Registry ops;
  Operator& op = ops.define(unary);
  EXPECT_THROW(who_runs(op, {Key::cpu}), Unsupported);
  ops.fallback(Key::cpu, saying("fallback"));
  EXPECT_EQ(who_runs(op, {Key::cpu}), "fallback");
  ops.implement(op, Key::composite, saying("composite"));
  EXPECT_EQ(who_runs(op, {Key::cpu}), "composite");
  ops.implement(op, Key::cpu, saying("own"));
  EXPECT_EQ(who_runs(op, {Key::cpu}), "own");
  EXPECT_EQ(who_runs(op, {Key::meta, Key::cpu}), "composite");
  EXPECT_THROW(ops.implement(op, Key::cpu, saying("again")), Error);
  EXPECT_THROW(ops.define(unary), Error);
}

TEST(Dispatch, WrappingKeysComeBeforeCompositeAndRedispatch) {
  Registry ops;
  Operator& op = ops.define(unary);
  ops.implement(op, Key::composite, saying("composite"));
  const KeySet keys{Key::python, Key::functionalize, Key::meta};
  EXPECT_EQ(who_runs(op, keys), "composite");
  ops.fallback(Key::functionalize, wrapping("functionalize"));
  ops.fallback(Key::python, wrapping("python"));
  EXPECT_EQ(who_runs(op, keys), "python functionalize composite");
  ops.implement(op, Key::functionalize, Kernel());
  EXPECT_EQ(who_runs(op, keys), "python composite");
}

TEST(Dispatch, KeysComeFromEveryArgumentAndFromTheThread) {
  Registry ops;
  Operator& op = ops.define("test::f(Tensor[] tensors) -> Tensor");
  for (Key key : {Key::trace, Key::meta, Key::cpu}) ops.implement(op, key, saying(std::string(name_of(key))));
  const auto call = [&] { return op.call<std::string>(Tensors{tensor_with({Key::cpu}), tensor_with({Key::meta})}); };
  EXPECT_EQ(call(), "Meta");
  {
    const KeyScope tracing({.included = {Key::trace}});
    EXPECT_EQ(call(), "Trace");
    const KeyScope neither({.excluded = {Key::trace, Key::meta}});
    EXPECT_EQ(call(), "CPU");
  }
  EXPECT_EQ(call(), "Meta");
}

TEST(Dispatch, TypedKernelsAreCheckedAgainstTheSchema) {
  Registry ops;
  const auto resize = [](Tensor x, const std::optional<Shape>& sizes) {
    x.type.sizes = sizes.value_or(Shape{});
    return x;
  };
  const Operator& op = ops.composite("test::f(Tensor self, SymInt[]? size=None, bool unread=False) -> Tensor", resize);
  EXPECT_EQ(op.call(tensor_with({Key::meta}), Shape{3, 4}).sizes(), (Shape{3, 4}));
  EXPECT_EQ(op.call(tensor_with({Key::meta})).rank(), 0);
  EXPECT_THROW(op.call(1.5), Error);
  EXPECT_TRUE(mentions_text(error_of([&] { ops.composite("test::g(Tensor self, SymInt[] size) -> Tensor", resize); }),
                            "'size'"));
  EXPECT_THROW(ops.composite("test::h(Tensor self) -> Tensor", resize), Error);
  EXPECT_THROW(ops.composite("test::i(Tensor self, SymInt[]? size) -> (Tensor, Tensor)", resize), Error);
}

TEST(Trace, DecisionsAreGuardedUnlessProved) {
  Graph graph;
  const Sym n = graph.add_size(2, 16);
  const TraceScope trace(graph);
  EXPECT_FALSE(is_equal(n, 1));
  EXPECT_FALSE(assume_at_most(n, 8));
  EXPECT_TRUE(graph.guards.empty());
  EXPECT_TRUE(is_at_most(n, 512));
  EXPECT_TRUE(is_at_most(n, 512));
  EXPECT_FALSE(is_at_most(n, 8));
  EXPECT_EQ(specialize(n), 16);
  EXPECT_EQ(graph.guards, (std::vector<Guard>{{512 - n}, {n - 9}, {n - 16, true}}));
}

}  // namespace
}  // namespace fusee
