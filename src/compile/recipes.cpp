#include "compile/recipes.h"

#include <algorithm>

#include "core/parallel_jobs.h"
#include "graph/text.h"
#include "passes/freeze/slice_recipe.h"
#include "runtime/cpu/processor.h"
#include "runtime/executable.h"
#include "runtime/footprint.h"

namespace fusee {
namespace {

/// For the temporaries of one run: they stay in the last-level cache, and still give many threads work.
constexpr int64_t budget_bytes = 8 << 20;

int64_t bytes_of(const Type& type) { return product(type.sizes).constant() * byte_size(type.dtype); }

/// How many positions of the outputs' first dimension keep the largest value within the budget. Empty if the recipe
/// need not or cannot be sliced.
std::optional<int64_t> usual_count(const Graph& recipe) {
  const Shape& sizes = recipe.outputs.at(0)->sizes();
  const auto matches = [&](const Node* output) { return output->rank() > 0 && output->sizes()[0] == sizes[0]; };
  if (!std::ranges::all_of(recipe.outputs, matches) || sizes[0] == 1) return std::nullopt;
  int64_t largest = 0;
  for (const auto& node : recipe.nodes) largest = std::max(largest, bytes_of(node->type));
  if (largest <= budget_bytes) return std::nullopt;
  return std::max<int64_t>(sizes[0].constant() * budget_bytes / largest, 2);
}

std::vector<Recipe::Run> plan_runs(const Program& sliced, const std::vector<Type>& results) {
  const auto arena_for = [&](int64_t count) { return footprint_of(sliced, std::array{int64_t{0}, count}).arena; };
  const int64_t extent = results[0].sizes[0].constant();
  // Each run computes again the values that could not be sliced. The larger those are, the fewer runs there are.
  const size_t allowed = 2 * arena_for(1) + budget_bytes;
  // A run also reads its share of the weights, which a file has to bring into memory.
  const size_t weight_bytes = footprint_of(sliced, std::array{int64_t{0}, extent}).inputs;
  int64_t count = extent;
  while (count > 1 && (arena_for(count) > allowed || weight_bytes / extent * count > 2 * budget_bytes))
    count = (count + 1) / 2;
  std::vector<Recipe::Run> runs;
  for (int64_t first = 0; first < extent; first += count) {
    runs.push_back({{first, std::min(count, extent - first)}});
    for (const Type& result : results) runs.back().offsets.push_back(bytes_of(result) / extent * first);
  }
  return runs;
}

Program compile_without_user_passes(Graph graph, CompileOptions options) {
  options.passes = {.runs_user_passes = false};
  return compile(std::move(graph), options);
}

Recipe compile_recipe(Graph graph, const CompileOptions& options) {
  Recipe recipe;
  for (const Node* output : graph.outputs) recipe.results.push_back(output->type);
  if (const std::optional<int64_t> count = options.gpu ? std::nullopt : usual_count(graph)) {
    recipe.program = compile_without_user_passes(slice_recipe(graph, *count), options);
    recipe.runs = plan_runs(recipe.program, recipe.results);
  } else {
    recipe.program = compile_without_user_passes(std::move(graph), options);
    recipe.runs = {{.offsets = std::vector<int64_t>(recipe.results.size())}};
  }
  return recipe;
}

using Tables = std::vector<std::string>;

/// Turns a recipe's tables, which are constant vectors of f32, into its last inputs, and returns their bytes.
Tables lift_tables(Graph& recipe) {
  const auto is_weight = [](const std::unique_ptr<Node>& node) { return node->op == Prim::input; };
  const auto is_table = [](const std::unique_ptr<Node>& node) {
    return node->op == Prim::constant && node->rank() == 1 && node->type.dtype == DType::f32;
  };
  const auto first = std::stable_partition(recipe.nodes.begin(), recipe.nodes.end(), is_weight);
  Tables tables;
  for (const auto& node : std::span(first, std::stable_partition(first, recipe.nodes.end(), is_table))) {
    tables.push_back(node->bytes());
    node->op = Prim::input;
    node->attributes = {node->type.dtype, node->sizes(), Shape{1}};
  }
  return tables;
}

/// Turns a CPU program's last inputs into constants with these bytes.
void bind_tables(Program& program, const Tables& tables) {
  program.inputs.resize(program.inputs.size() - tables.size());
  const auto first_input = static_cast<int>(program.inputs.size());
  const auto first_constant = static_cast<int>(program.constants.size());
  for (const std::string& table : tables) {
    const auto bytes = std::as_bytes(std::span(table));
    program.constants.emplace_back(bytes.begin(), bytes.end());
  }
  for (Step& step : program.steps)
    for (BufferId& buffer : std::get<KernelStep>(step).buffers)
      if (buffer.space == BufferId::Space::input && buffer.index >= first_input)
        buffer = {BufferId::Space::constant, buffer.index - first_input + first_constant};
}

}  // namespace

Program compile_whole_recipe(const std::string& text, const CompileOptions& options) {
  return compile_without_user_passes(parse_graph(text), options);
}

std::vector<Recipe> compile_recipes(const std::vector<std::string>& texts, const CompileOptions& options) {
  std::vector<Graph> graphs;
  std::map<std::string, size_t> numbers;
  std::vector<std::pair<size_t, Tables>> uses;
  for (const std::string& text : texts) {
    Graph graph = parse_graph(text);
    Tables tables = options.gpu ? Tables() : lift_tables(graph);
    uses.emplace_back(numbers.try_emplace(to_text(graph), graphs.size()).first->second, std::move(tables));
    if (uses.back().first == graphs.size()) graphs.push_back(std::move(graph));
  }
  constexpr int most_threads = 8;
  std::vector<Recipe> compiled(graphs.size());
  run_jobs(graphs.size(), options.gpu ? 1 : std::min(usable_cores(), most_threads),
           [&](size_t number) { compiled[number] = compile_recipe(std::move(graphs[number]), options); });
  std::vector<Recipe> recipes;
  for (const auto& [number, tables] : uses) {
    recipes.push_back(compiled[number]);
    if (!tables.empty()) bind_tables(recipes.back().program, tables);
  }
  return recipes;
}

std::vector<std::string> run_recipe(const Recipe& recipe, std::span<void* const> weights, const Team& team,
                                    FunctionRef<void()> after_each_run) {
  std::vector<std::string> results;
  for (const Type& type : recipe.results) results.emplace_back(bytes_of(type), '\0');
  // It is loaded for each use, since it keeps the memory of its temporaries.
  const Executable executable(recipe.program);
  for (const Recipe::Run& run : recipe.runs) {
    std::vector<void*> outputs;
    for (size_t i = 0; i < results.size(); ++i) outputs.push_back(results[i].data() + run.offsets[i]);
    executable.run({.sizes = run.sizes, .inputs = weights, .outputs = outputs, .team = team});
    after_each_run();
  }
  return results;
}

}  // namespace fusee
