// From a recorded graph to a Program, and the cache.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compile/cache.h"
#include "compile/compile.h"
#include "compile/recipes.h"
#include "core/error.h"
#include "format/encoding.h"
#include "graph/specialize.h"
#include "graph/text.h"
#include "passes/freeze/name_patterns.h"
#include "runtime/call.h"
#include "runtime/module.h"
#ifndef FUSEE_WITHOUT_FILES
#include "tune/tune.h"
#endif

namespace nb = nanobind;

namespace fusee {
namespace {

nb::bytes as_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }
std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void make_options(CompileOptions* place, std::map<std::string, bool> passes, std::optional<gpu::DeviceTarget> target,
                  bool e4m3_saturates, std::optional<std::string> host_version, std::vector<size_t> frozen,
                  std::string format, std::vector<size_t> non_parameters, std::vector<size_t> kept_exact,
                  bool is_deterministic, bool allows_tf32, bool skips_padding) {
  new (place) CompileOptions{
      .passes = {.enabled = std::move(passes),
                 .e4m3_saturates = e4m3_saturates,
                 .is_deterministic = is_deterministic,
                 .skips_padding = skips_padding,
                 .freezing = {std::move(frozen), std::move(format), std::move(non_parameters), std::move(kept_exact)}},
      .gpu = std::move(target),
      .host_version = std::move(host_version),
      .allows_tf32 = allows_tf32};
#ifndef FUSEE_WITHOUT_FILES
  place->schedules = tune::stored_schedules(*place);
#endif
}

/// The text, and the origin of each node.
using GraphState = std::pair<std::string, std::vector<std::string>>;

GraphState state_of(const FinishedGraph& finished) {
  require(finished.graph->linked_kernels.empty(), "a native kernel is valid only in this process");
  GraphState state{to_text(*finished.graph), {}};
  for (const auto& node : finished.graph->nodes) state.second.push_back(node->origin ? *node->origin : "");
  return state;
}

void restore(FinishedGraph* place, const GraphState& state) {
  Graph graph = parse_graph(state.first);
  for (size_t i = 0; i < graph.nodes.size(); ++i)
    graph.nodes[i]->origin = std::make_shared<const std::string>(state.second.at(i));
  new (place) FinishedGraph{std::make_shared<const Graph>(std::move(graph))};
}

}  // namespace

void bind_compiling(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  nb::class_<CompileOptions>(module, "CompileOptions")
      .def("__init__", make_options, nb::arg("passes"), nb::arg("target").none(), nb::arg("e4m3_saturates") = true,
           nb::arg("host_version").none() = nb::none(), nb::arg("frozen") = std::vector<size_t>(),
           nb::arg("format") = "", nb::arg("non_parameters") = std::vector<size_t>(),
           nb::arg("kept_exact") = std::vector<size_t>(), nb::arg("is_deterministic") = false,
           nb::arg("allows_tf32") = false, nb::arg("skips_padding") = false)
      .def("describe_target", describe_target);
  nb::class_<Packing>(module, "Packing").def_ro("sources", &Packing::sources).def_ro("recipe", &Packing::recipe);
  nb::class_<WeightNote>(module, "WeightNote")
      .def_ro("input", &WeightNote::input)
      .def_ro("format", &WeightNote::format)
      .def_ro("reason", &WeightNote::reason);
  nb::class_<Program>(module, "Program")
      .def_ro("device_functions", &Program::device_functions)
      .def_ro("packings", &Program::packings)
      .def_ro("weight_notes", &Program::weight_notes)
      .def_prop_ro("part_count", [](const Program& program) { return parts_of(program).size(); })
      .def_prop_ro("input_count", [](const Program& program) { return program.inputs.size(); })
      .def("reads", [](const Program& program, size_t input) { return program.inputs.at(input).bytes != 0; })
      .def("__getstate__", [](const Program& program) { return as_bytes(encode(program)); })
      .def("__setstate__",
           [](Program* place, const nb::bytes& bytes) { new (place) Program(decode_program(as_string(bytes))); });
  nb::class_<Recipe::Run>(module, "RecipeRun")
      .def_ro("sizes", &Recipe::Run::sizes)
      .def_ro("offsets", &Recipe::Run::offsets);
  nb::class_<Recipe>(module, "Recipe")
      .def_ro("program", &Recipe::program)
      .def_ro("runs", &Recipe::runs)
      .def_prop_ro("results", [](const Recipe& recipe) {
        std::vector<std::pair<int, std::vector<int64_t>>> types;
        for (const Type& type : recipe.results)
          types.emplace_back(static_cast<int>(type.dtype), evaluate(type.sizes, {}));
        return types;
      });
  nb::borrow<nb::class_<Sym>>(module.attr("Sym"))
      .def("__getstate__", [](const Sym& size) { return as_bytes(encode(size)); })
      .def("__setstate__", [](Sym* place, const nb::bytes& bytes) { new (place) Sym(decode_size(as_string(bytes))); });
  nb::borrow<nb::class_<FinishedGraph>>(module.attr("FinishedGraph"))
      .def("__getstate__", state_of)
      .def("__setstate__", restore);

  module.def(
      "compile",
      [](const FinishedGraph& finished, const CompileOptions& options) {
        return compile(specialize(*finished.graph, {}), options);
      },
      Unlocked());
  module.def("specialize", [](const FinishedGraph& finished, const std::map<int, Sym>& sizes) {
    if (sizes.empty()) return finished;
    return FinishedGraph{std::make_shared<const Graph>(specialize(*finished.graph, sizes))};
  });
  module.def("compile_recipes", compile_recipes, Unlocked());
  module.def("matches_name", matches_name);
  module.def("describe_unmatched", describe_unmatched);
  module.def("has_cache", has_cache);
  module.def("load_from_cache", [](const CacheKey& key) -> nb::object {
    const std::optional<std::string> bytes = load_from_cache(key);
    return bytes ? nb::object(as_bytes(*bytes)) : nb::none();
  });
  module.def("store_in_cache",
             [](const CacheKey& key, const nb::bytes& bytes) { store_in_cache(key, as_string(bytes)); });
}

}  // namespace fusee
