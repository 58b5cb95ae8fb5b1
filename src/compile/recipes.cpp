#include "compile/recipes.h"

#include <algorithm>

#include "core/parallel_jobs.h"
#include "graph/text.h"
#include "passes/freeze/slice_recipe.h"
#include "runtime/footprint.h"
#include "runtime/processor.h"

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

}  // namespace

Program compile_whole_recipe(const std::string& text, const CompileOptions& options) {
  return compile_without_user_passes(parse_graph(text), options);
}

Recipe compile_recipe(const std::string& text, const CompileOptions& options) {
  Graph graph = parse_graph(text);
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

std::vector<Recipe> compile_recipes(const std::vector<std::string>& texts, const CompileOptions& options) {
  constexpr int most_threads = 8;
  std::vector<Recipe> recipes(texts.size());
  run_jobs(texts.size(), options.gpu ? 1 : std::min(usable_cores(), most_threads),
           [&](size_t number) { recipes[number] = compile_recipe(texts[number], options); });
  return recipes;
}

}  // namespace fusee
