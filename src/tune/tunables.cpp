#include "tune/tunables.h"

#include <algorithm>

#include "compile/compile_module.h"
#include "compile/recipes.h"
#include "compile/stages.h"
#include "graph/specialize.h"
#include "graph/text.h"

namespace fusee::tune {
namespace {

/// About the ratio of a processor's two ceilings.
constexpr double flops_per_byte = 12;
/// More than a last-level cache keeps for one process.
constexpr double most_cold_bytes = 64 << 20;

double cost_of(const Note& note) { return note.flops + flops_per_byte * (note.input_bytes + note.other_bytes / 2); }

std::string name_of(const Note& note) {
  std::string name = note.operation;
  for (size_t i = 0; i < note.sizes.size(); ++i) name += (i == 0 ? " " : "x") + std::to_string(note.sizes[i]);
  return name;
}

std::vector<int64_t> example_sizes(const Graph& graph) {
  std::vector<int64_t> sizes;
  for (const Sym& size : graph.sizes) sizes.push_back(size.hint());
  return sizes;
}

Sites choosing(const std::string& key, const Choices& choices) {
  return {[key, choices](const std::string& asked) { return asked == key ? choices : Choices(); }};
}

/// The key is the text of a graph with only that operator, whose inputs from the second on are frozen.
Tunable algorithm_at(const std::string& key, int uses, CompileOptions options, int64_t cold_bytes) {
  options.passes.runs_user_passes = false;
  options.passes.freezing.inputs = {1};
  const auto build = [=](const Choices& choices) {
    Graph graph = parse_graph(key);
    Sites sites = choosing(key, choices);
    optimize(graph, options, &sites);
    Request request{.program = generate_program(graph, options, {.sites = &sites}),
                    .sizes = example_sizes(graph),
                    .cold_bytes = cold_bytes};
    for (size_t input = 1; input < request.program.inputs.size(); ++input) request.weights.push_back(input);
    for (const Packing& packing : request.program.packings)
      request.recipes.push_back(compile_whole_recipe(packing.recipe, options));
    return Candidate{std::move(request), sites.visited[key].offers};
  };
  const Graph graph = parse_graph(key);
  const Node& anchor = *graph.outputs.at(0)->operands[0];
  const Shape& weight = anchor.operands[1]->sizes();
  Note note{.operation = std::string(anchor.traits().name)};
  for (const Sym& size : anchor.sizes()) note.sizes.push_back(size.hint());
  const double flops =
      2 * static_cast<double>((product(anchor.sizes()) * product(std::span(weight).subspan(1))).hint());
  return {key, name_of(note), uses * flops, build};
}

Tunable kernel_at(const std::shared_ptr<const Graph>& graph, const std::string& key, const Site& site, const Note& note,
                  const CompileOptions& options, int64_t cold_bytes) {
  const auto build = [=, node = site.node](const Choices& choices) {
    Sites sites = choosing(key, choices);
    Excerpt excerpt{node};
    Program program = generate_program(*graph, options, {.sites = &sites, .excerpt = &excerpt});
    return Candidate{{.program = std::move(program),
                      .sizes = example_sizes(*graph),
                      .weights = excerpt.weights,
                      .cold_bytes = cold_bytes,
                      .has_indices = excerpt.has_indices},
                     sites.visited[key].offers};
  };
  return {key, name_of(note), site.uses * cost_of(note), build};
}

/// Parts that share a site add to its cost.
void add_site(std::vector<Tunable>& sites, Tunable site) {
  const auto known = std::ranges::find(sites, site.key, &Tunable::key);
  if (known == sites.end()) return sites.push_back(std::move(site));
  known->cost += site.cost;
}

void add_sites(const Graph& recorded, const CompileOptions& options, Tunables& found) {
  const auto graph = std::make_shared<Graph>(specialize(recorded, {}));
  Sites operators{options.schedules.look_up};
  optimize(*graph, options, &operators);
  Sites kernels{options.schedules.look_up};
  const std::vector<Note> notes =
      generate_program(*graph, options, {.sites = &kernels, .stops_before_code = true}).notes;

  double weight_bytes = 0;
  for (const Note& note : notes) {
    weight_bytes += note.input_bytes;
    found.cost += cost_of(note);
  }
  const auto cold_bytes = static_cast<int64_t>(std::min(weight_bytes, most_cold_bytes));
  for (const auto& [key, site] : operators.visited)
    if (!site.offers.empty()) add_site(found.algorithms, algorithm_at(key, site.uses, options, cold_bytes));
  for (const auto& [key, site] : kernels.visited)
    if (!site.offers.empty())
      add_site(found.kernels, kernel_at(graph, key, site, notes.at(site.note), options, cold_bytes));
}

}  // namespace

Tunables find_tunables(const Graph& graph, const CompileOptions& options) {
  Tunables found;
  for_each_part(graph, options, [&](const Graph& part, const CompileOptions& own) { add_sites(part, own, found); });
  std::ranges::stable_sort(found.algorithms, std::greater(), &Tunable::cost);
  std::ranges::stable_sort(found.kernels, std::greater(), &Tunable::cost);
  return found;
}

}  // namespace fusee::tune
