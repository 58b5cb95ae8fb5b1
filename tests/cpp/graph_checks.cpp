#include "graph_checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "compile/cpu/dispatch_key.h"
#include "core/error.h"
#include "graph/text.h"
#include "kernel/fusion/placement.h"
#include "passes/analysis/elements.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// Storage for one tensor.
struct Buffer {
  DType dtype;
  std::string bytes;

  Buffer(const Node& node, std::span<const int64_t> sizes)
      : dtype(node.type.dtype),
        bytes(kernel::span_of(node.sizes(), kernel::strides_of(node)).evaluate(sizes) * byte_size(dtype), '\x55') {}

  /// Real numbers lie in [-2, 2], and integers in [0, 4), so that they can serve as indices.
  void randomize(std::mt19937& random) {
    Node full{.op = Prim::full, .attributes = Attributes(3), .type = {dtype, {}}};
    for (size_t offset = 0; offset < bytes.size(); offset += byte_size(dtype)) {
      const auto draw = static_cast<int64_t>(random() % 4000);
      full.attributes[2] = is_float(dtype) ? Attribute(static_cast<double>(draw) / 1000 - 2) : Sym(draw % 4);
      bytes.replace(offset, byte_size(dtype), *fill_bytes(full));
    }
  }

  std::vector<double> elements() const {
    std::vector<double> values;
    for (size_t offset = 0; offset < bytes.size(); offset += byte_size(dtype)) {
      const Attribute value = fill_value(dtype, std::string_view(bytes).substr(offset));
      values.push_back(is_float(dtype) ? std::get<double>(value)
                                       : static_cast<double>(std::get<Sym>(value).constant()));
    }
    return values;
  }
};

}  // namespace

std::string error_of(FunctionRef<void()> action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

Graph runnable_graph(const std::string& text) {
  Graph graph = parse_graph(text);
  for (Node*& output : graph.outputs)
    if (output->op != Prim::copy) output = graph.copy(output);
  return graph;
}

std::vector<std::vector<double>> run_seeded(const Graph& graph, std::vector<int64_t> sizes,
                                            FunctionRef<void(const Call&)> run) {
  while (sizes.size() < graph.sizes.size()) sizes.push_back(graph.sizes[sizes.size()].hint());
  std::vector<Buffer> buffers;
  for (const Node* output : graph.outputs) buffers.emplace_back(*output, sizes);
  std::mt19937 random(1);
  for (const Node* input : graph.inputs()) buffers.emplace_back(*input, sizes).randomize(random);
  std::vector<void*> addresses;
  for (Buffer& buffer : buffers) addresses.push_back(buffer.bytes.data());

  const size_t outputs = graph.outputs.size();
  run({.sizes = sizes,
       .inputs = std::span(addresses).subspan(outputs),
       .outputs = std::span(addresses).first(outputs)});
  std::vector<std::vector<double>> values;
  for (const Buffer& buffer : buffers) values.push_back(buffer.elements());
  return values;
}

std::vector<std::vector<double>> run_graph(Graph graph, const CompileOptions& options) {
  return run_seeded(graph, {}, [&](const Call& call) { Executable(compile(std::move(graph), options)).run(call); });
}

CompileOptions without_passes() {
  CompileOptions options;
  for (const char* name :
       {"remove_noops", "fold_constants", "merge_duplicates", "recognize_attention", "recognize_layer_norm",
        "recognize_rms_norm", "recognize_gelu", "split_reductions", "reinplace", "remove_dead_code", "choose_layouts"})
    options.passes.enabled[name] = false;
  return options;
}

void expect_same_values(const std::vector<std::vector<double>>& actual,
                        const std::vector<std::vector<double>>& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t tensor = 0; tensor < actual.size(); ++tensor) {
    ASSERT_EQ(actual[tensor].size(), expected[tensor].size());
    double largest = 0;
    for (const double value : expected[tensor])
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    for (size_t i = 0; i < actual[tensor].size(); ++i) {
      const double a = actual[tensor][i];
      const double b = expected[tensor][i];
      ASSERT_TRUE(a == b || std::abs(a - b) <= tolerance * largest || (std::isnan(a) && std::isnan(b)))
          << "element " << i << " of tensor " << tensor << " is " << a << ", not " << b;
    }
  }
}

void expect_rewrite(PassFunction pass, const std::string& before, const std::string& after, double tolerance) {
  SCOPED_TRACE(before);
  register_cpu_key();
  Graph graph = parse_graph(before);
  EXPECT_GT(pass(graph), 0);
  verify(graph);
  remove_dead_code(graph);
  EXPECT_EQ(to_text(graph), to_text(parse_graph(after)));
  const auto expected = run_graph(runnable_graph(before), without_passes());
  expect_same_values(run_graph(runnable_graph(to_text(graph)), without_passes()), expected, tolerance);
  expect_same_values(run_graph(runnable_graph(before)), expected, tolerance);
}

void expect_unchanged(PassFunction pass, const std::string& text) {
  register_cpu_key();
  Graph graph = parse_graph(text);
  EXPECT_EQ(pass(graph), 0) << text;
  EXPECT_EQ(to_text(graph), to_text(parse_graph(text)));
}

}  // namespace fusee
