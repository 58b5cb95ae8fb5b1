// Extends Fusee from C++ with two operators and a pass, and runs a program that uses them. See docs/extending.md.

#include <fmt/ranges.h>

#include <algorithm>

#include "compile/compile.h"
#include "core/counters.h"
#include "dispatch/recording.h"
#include "graph/pattern.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "passes/user_passes.h"
#include "runtime/executable.h"

using namespace fusee;

namespace {

/// A kernel for the `.out` variant writes straight into the program's memory, and serves the functional one too.
void median_of_three(const Tensor& x, const Tensor& out) {
  const std::span<const float> in = x.elements<float>();
  const std::span<float> medians = out.elements<float>();
  for (size_t i = 0; i < medians.size(); ++i)
    medians[i] = std::clamp(in[i + 1], std::min(in[i], in[i + 2]), std::max(in[i], in[i + 2]));
}

int cancel_negations(Graph& graph) {
  const Pattern x;
  return apply_rules(graph, {rule({Prim::neg, {{Prim::neg, {x}}}}, [&](const Match& m) { return m[x]; })});
}

}  // namespace

int main() {
  Registry& ops = operators();
  const Operator& leaky = ops.define("example::leaky(Tensor x, float slope=0.5) -> Tensor");
  const Operator& despike = ops.define("example::despike(Tensor x) -> Tensor");
  const Operator& despike_out = ops.define("example::despike.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)");
  const auto relu = ops.at("aten::relu").typed<Tensor(Tensor)>();

  const Handle handles[] = {
      ops.add_kernel(leaky, Key::composite, [=](const Tensor& x, double slope) { return relu(x) - relu(-x) * slope; }),
      ops.add_kernel(despike, Key::meta, [](const Tensor& x) { return meta_tensor({x.dtype(), {x.size(0) - 2}}); }),
      ops.add_kernel(despike_out, Key::cpu, median_of_three),
      add_pass("cancel_negations", cancel_negations),
  };
  fmt::print("{}\n", despike.table());

  // One program for signals of any length from 3 on.
  Recording recording;
  const Sym length = recording.add_size(3, 100);
  const Tensor signal = recording.add_input({{DType::f32, {length}}, {1}});
  const Value flipped = recording.call(ops.at("aten::neg"), {recording.call(despike, {signal})});
  const Value result = recording.call(leaky, {flipped});
  const Executable program(compile(recording.finish({{unbox<Tensor>(result), {1}}}), {}));

  std::vector<float> input{-1, -2, 90, -4, 6, 8};
  std::vector<float> output(input.size() - 2);
  const int64_t sizes[] = {std::ssize(input)};
  void* const inputs[] = {input.data()};
  void* const outputs[] = {output.data()};
  program.run({.sizes = sizes, .inputs = inputs, .outputs = outputs});
  fmt::print("result: {}\n", fmt::join(output, " "));
  fmt::print("rewrites.cancel_negations: {}\n", read_counters()["rewrites.cancel_negations"]);
}
