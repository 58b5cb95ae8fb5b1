#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <numeric>
#include <thread>

#include "compile/cpu/dispatch_key.h"
#include "core/counters.h"
#include "dispatch/recording.h"
#include "graph/rewrite.h"
#include "graph_checks.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "passes/user_passes.h"

namespace fusee {
namespace {

using Floats = std::vector<float>;

#define EXPECT_MENTIONS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

Tensor floats(const Floats& values) {
  const Tensor tensor = empty_tensor({DType::f32, {std::ssize(values)}});
  std::ranges::copy(values, tensor.elements<float>().begin());
  return tensor;
}

Floats values_of(const Tensor& tensor) { return {tensor.elements<float>().begin(), tensor.elements<float>().end()}; }

Tensor same_type(const Tensor& x) { return meta_tensor(x.type); }

auto filling_with(float value) {
  return [value](const Tensor& x) { return floats(Floats(x.numel().constant(), value)); };
}

/// A program from a vector of any length to one of the same length.
Program program_of(FunctionRef<Value(Recording&, const Tensor&)> body, const CompileOptions& options = {}) {
  Recording recording;
  const Tensor x = recording.add_input({{DType::f32, {recording.add_size(2, 16)}}, {1}});
  return compile(recording.finish({{unbox<Tensor>(body(recording, x)), {1}}}), options);
}

Program program_calling(const Operator& op, const CompileOptions& options = {}) {
  return program_of([&](Recording& recording, const Tensor& x) { return recording.call(op, {x}); }, options);
}

Floats run(const Program& program, Floats& input) {
  Floats output(input.size());
  const int64_t sizes[] = {std::ssize(input)};
  void* const inputs[] = {input.data()};
  void* const outputs[] = {output.data()};
  Executable(program).run({.sizes = sizes, .inputs = inputs, .outputs = outputs});
  return output;
}

Floats run(const Program& program, Floats&& input) { return run(program, input); }

TEST(Extension, OverridesWarnAndAreDroppedInAnyOrder) {
  Registry ops;
  const Operator& op = ops.define("test::f(Tensor x) -> Tensor");
  std::array order{0, 1, 2};
  do {
    testing::internal::CaptureStderr();
    std::array<Handle, 3> handles;
    for (int i = 0; i < 3; ++i) handles[i] = ops.add_kernel(op, Key::cpu, filling_with(static_cast<float>(i)));
    EXPECT_MENTIONS(testing::internal::GetCapturedStderr(), "the CPU kernel of test::f, from cpp/extension_test.cpp:");
    std::set left{0, 1, 2};
    for (const int dropped : order) {
      EXPECT_EQ(values_of(op.call(floats({9})))[0], *left.rbegin());
      handles[dropped] = {};
      left.erase(dropped);
    }
    EXPECT_THROW(op.call(floats({9})), Unsupported);
  } while (std::ranges::next_permutation(order).found);
}

TEST(Extension, MisfitsAreRefusedNamingBothPlaces) {
  Registry ops;
  const Operator& op = ops.define("test::f(Tensor x, float by=2.) -> Tensor", Place("here:1"));
  const Place there("there:2");
  const std::string errors[] = {
      error_of([&] { ops.add_kernel(op, Key::meta, same_type, there).remove(); }),
      error_of([&] { ops.add_kernel(op, Key::cpu, [](Tensor x, bool) { return x; }, there).remove(); }),
      error_of([&] { ops.add_kernel(op, Key::cpu, [](const Tensor&, double) {}, there).remove(); }),
      error_of([&] { op.typed<Tensor(Tensor, std::string)>(there); }),
      error_of([&] { op.typed<Tensors(Tensor)>(there); }),
      error_of([&] { ops.define("test::f(Tensor x) -> Tensor", there); }),
      error_of([&] { ops.define("test::f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", there); }),
  };
  for (const std::string& error : errors) {
    EXPECT_MENTIONS(error, "here:1");
    EXPECT_MENTIONS(error, "there:2");
  }
  EXPECT_THROW(floats({1}).elements<int32_t>(), Error);
}

TEST(Extension, TheTableAndTheErrorSayWhichKeysHaveKernels) {
  Registry ops;
  const Operator& op = ops.define("test::f(Tensor x) -> Tensor", Place("a:1"));
  const Handle rule = ops.add_kernel(op, Key::meta, same_type, Place("a:2"));
  const Handle kernel = ops.add_kernel(op, Key::opencl, filling_with(1), Place("a:3"));
  EXPECT_EQ(error_of([&] { op.call(floats({0})); }),
            "test::f has no kernel for the CPU key. The keys that have one: Meta, OpenCL");
  const Handle fallback =
      ops.add_fallback(Key::cpu, [](const Operator&, KeySet, Stack& arguments) { return arguments[0]; }, Place("a:4"));
  EXPECT_EQ(op.table(),
            "test::f(Tensor x) -> Tensor, defined at a:1\n"
            "  Python         falls through\n"
            "  Functionalize  falls through\n"
            "  Trace          CPU fallback, from a:4\n"
            "  Meta           shape rule, from a:2\n"
            "  CUDA           none\n"
            "  OpenCL         OpenCL kernel, from a:3\n"
            "  CPU            CPU fallback, from a:4\n");
  EXPECT_EQ(values_of(op.call(floats({7}))), Floats{7});
  const KeyScope on_opencl({.included = {Key::opencl}});
  EXPECT_EQ(values_of(op.call(floats({7}))), Floats{1});
}

TEST(Extension, AProgramKeepsTheKernelThatItWasCompiledWith) {
  const Operator& op = operators().define("test::add_count(Tensor x, SymInt count, float scale) -> Tensor");
  auto offset = std::make_shared<float>(100);
  const std::weak_ptr<float> watched = offset;
  std::optional<Program> program;
  {
    const Handle rule =
        operators().add_kernel(op, Key::meta, [](const Tensor& x, Ignored, Ignored) { return same_type(x); });
    const Handle kernel = operators().add_kernel(
        op, Key::cpu, [offset = std::move(offset)](const Tensor& x, int64_t count, double scale) {
          Floats values = values_of(x);
          for (float& value : values) value += *offset + static_cast<float>(static_cast<double>(count) * scale);
          return floats(values);
        });
    program = program_of([&](Recording& recording, const Tensor& x) {
      const Value flipped = recording.call(operators().at("aten::neg"), {x});
      return recording.call(operators().at("aten::add.Tensor"), {x, recording.call(op, {flipped, x.size(0), 10.0})});
    });
  }
  EXPECT_EQ(run(*program, {1, 2}), (Floats{120, 120}));
  EXPECT_EQ(run(*program, {1, 2, 3}), (Floats{130, 130, 130}));
  program.reset();
  EXPECT_TRUE(watched.expired());
}

TEST(Extension, AKernelGoesBeforeADecompositionAndMustKeepToItsShapeRule) {
  const Operator& relu = operators().at("aten::relu");
  {
    const Handle kernel = operators().add_kernel(relu, Key::cpu, filling_with(5));
    EXPECT_EQ(run(program_calling(relu), {-1, 2}), (Floats{5, 5}));
  }
  EXPECT_EQ(run(program_calling(relu), {-1, 2}), (Floats{0, 2}));
  const Handle short_one = operators().add_kernel(relu, Key::cpu, [](const Tensor&) { return floats({1}); });
  EXPECT_MENTIONS(error_of([&] { run(program_calling(relu), {1, 2}); }), "gave (f32[1]), but");
}

TEST(Extension, EitherVariantServesTheOther) {
  register_cpu_key();
  Registry& ops = operators();
  const Operator& twice = ops.define("test::twice(Tensor x) -> Tensor");
  const Operator& twice_out = ops.define("test::twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)");
  const auto into = twice_out.typed<Tensor(Tensor, Tensor)>();
  const auto check = [&](Handle) {
    const Tensor out = floats({0, 0});
    into(floats({1, 2}), out);
    EXPECT_EQ(values_of(out), (Floats{2, 4}));
    EXPECT_EQ(values_of(twice.call(floats({3}))), Floats{6});
    EXPECT_THROW(into(floats({1, 2, 3}), out), Error);
    EXPECT_EQ(run(program_calling(twice), {1, 2}), (Floats{2, 4}));
    Floats written{1, 2};
    const auto in_place = [&](Recording& recording, const Tensor& x) {
      return recording.call(twice_out, {x}, {{"out", x}});
    };
    EXPECT_EQ(run(program_of(in_place), written), (Floats{2, 4}));
    EXPECT_EQ(written, (Floats{2, 4}));
  };
  check(ops.add_kernel(twice, Key::composite, [](const Tensor& x) { return x + x; }));
  const Handle rule = ops.add_kernel(twice, Key::meta, same_type);
  check(ops.add_kernel(twice, Key::cpu, [](const Tensor& x) { return x + x; }));
  check(ops.add_kernel(twice_out, Key::cpu, [](const Tensor& x, const Tensor& out) {
    std::ranges::transform(x.elements<float>(), out.elements<float>().begin(), [](float v) { return 2 * v; });
  }));
}

TEST(Extension, AKernelWritesToAnArgumentThatIsNotTheFirst) {
  const Operator& op = operators().define("test::accumulate(float start, Tensor(a!) x) -> ()");
  const Handle kernel = operators().add_kernel(op, Key::cpu, [](double start, const Tensor& x) {
    const std::span<float> all = x.elements<float>();
    std::inclusive_scan(all.begin(), all.end(), all.begin(), std::plus(), static_cast<float>(start));
  });
  const Program program = program_of([&](Recording& recording, const Tensor& x) {
    const Value before = recording.call(operators().at("aten::neg"), {x});
    recording.call(op, {10.0, recording.call(operators().at("aten::slice.Tensor"), {x, 0, 1})});
    return before;
  });
  Floats x{1, 2, 3};
  EXPECT_EQ(run(program, x), (Floats{-1, -2, -3}));
  EXPECT_EQ(x, (Floats{1, 12, 15}));
}

TEST(Extension, APassHasACounterASwitchAndAHandle) {
  const Operator& neg = operators().at("aten::neg");
  const auto drop_negations = [](Graph& graph) {
    return rewrite(graph, [](Node& node) { return node.op == Prim::neg ? node.operands[0] : nullptr; });
  };
  Handle pass = add_pass("drop_negations", drop_negations);
  EXPECT_EQ(run(program_calling(neg), {1, 2}), (Floats{1, 2}));
  EXPECT_EQ(run(program_calling(neg, {.passes = {{{"drop_negations", false}}}}), {1, 2}), (Floats{-1, -2}));
  EXPECT_EQ(values_of(neg.call(floats({1}))), Floats{-1});
  EXPECT_EQ(counter("rewrites.drop_negations"), 1);
  for (const char* name : {"drop_negations", "reinplace", "../x", ""})
    EXPECT_THROW(add_pass(name, drop_negations).remove(), Error);
  pass = add_pass("reverse", [](Graph& graph) {
    std::ranges::reverse(graph.nodes);
    return 0;
  });
  EXPECT_MENTIONS(error_of([&] { program_calling(neg); }), "the pass 'reverse' failed");
  pass.remove();
  EXPECT_EQ(run(program_calling(neg), {1, 2}), (Floats{-1, -2}));
}

TEST(Extension, RegistrationsChangeWhileOtherThreadsCompile) {
  const Operator& op = operators().define("test::changing(Tensor x) -> Tensor");
  const Handle rule = operators().add_kernel(op, Key::composite, [](const Tensor& x) { return full(x.type, 1); });
  std::atomic<bool> is_done = false;
  std::thread registering([&] {
    for (int i = 0; !is_done; ++i) {
      if (i < 100) operators().define(fmt::format("test::more{}(Tensor x) -> Tensor", i));
      const Handle kernel = operators().add_kernel(op, Key::cpu, filling_with(2));
      const Handle pass = add_pass("passing", [](Graph&) { return 0; });
      std::this_thread::yield();
    }
  });
  for (int i = 0; i < 20; ++i) {
    const Floats result = run(program_calling(op), {0, 0});
    EXPECT_TRUE(result == (Floats{1, 1}) || result == (Floats{2, 2}));
  }
  is_done = true;
  registering.join();
}

TEST(Extension, TheExampleRuns) {
  FILE* const example = popen("'" FUSEE_EXAMPLE "'", "r");
  ASSERT_NE(example, nullptr);
  std::string output(4096, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), example));
  EXPECT_EQ(pclose(example), 0);
  EXPECT_MENTIONS(output, "result: 1 2 -3 -3\nrewrites.cancel_negations: 1\n");
}

}  // namespace
}  // namespace fusee
