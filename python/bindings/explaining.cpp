// What `fusee.explain` gives.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "core/error.h"
#include "core/weight_note.h"
#include "explain/explanation.h"
#include "explain/phrases.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using namespace explain;

template <class Item>
void add_once(std::vector<Item>& items, Item item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(std::move(item));
}

void finish(Explanation& explanation, const std::vector<Measurement>& measurements, int threads,
            std::optional<double> calibrated_error) {
  require(threads >= 1, "a measurement needs at least one thread");
  explanation.calibrated_error = calibrated_error;
  const WithoutGil unlocked;
  add_graphs(explanation, measurements, {launch_on_openmp, threads}, [](const std::string& file, int line) {
    // It also has the cells of a notebook.
    const WithGil locked;
    return nb::cast<std::string>(nb::module_::import_("linecache").attr("getline")(file, line).attr("strip")());
  });
}

void save(const Explanation& explanation, nb::handle path) {
  nb::module_::import_("pathlib").attr("Path")(path).attr("write_text")(as_html(explanation), "utf-8");
}

void bind_measurements(nb::module_& module) {
  nb::class_<Note>(module, "Note").def_ro("operation", &Note::operation).def_ro("sizes", &Note::sizes);
  nb::class_<Footprint>(module, "Memory")
      .def_ro("inputs", &Footprint::inputs)
      .def_ro("outputs", &Footprint::outputs)
      .def_ro("constants", &Footprint::constants)
      .def_ro("temporaries", &Footprint::temporaries)
      .def_ro("arena", &Footprint::arena)
      .def("__repr__", nb::overload_cast<const Footprint&>(summary));
  nb::class_<Measurement>(module, "Measurement")
      .def(nb::init<std::vector<Note>, Footprint, decltype(Measurement::call_outs), decltype(Measurement::repeats),
                    std::string>())
      .def_rw("calls", &Measurement::calls)
      .def_rw("padding", &Measurement::padding);
  nb::class_<Padding>(module, "Padding")
      .def(nb::init<double, double, std::string>())
      .def_ro("tokens", &Padding::tokens)
      .def_ro("skipped", &Padding::skipped)
      .def_ro("obstacle", &Padding::obstacle)
      .def("__repr__", nb::overload_cast<const Padding&>(summary));
}

}  // namespace

void bind_explaining(nb::module_& module) {
  bind_measurements(module);
  nb::class_<Origin>(module, "Origin")
      .def_ro("operator", &Origin::operator_name)
      .def_ro("file", &Origin::file)
      .def_ro("line", &Origin::line)
      .def_ro("source", &Origin::source)
      .def_prop_ro("place", &Origin::place)
      .def("__repr__", [](const Origin& origin) { return origin.operator_name + " at " + origin.place(); });
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("kind", &Kernel::kind)
      .def_ro("origins", &Kernel::origins)
      .def_ro("flops", &Kernel::flops)
      .def_ro("bytes", &Kernel::bytes)
      .def_ro("seconds", &Kernel::seconds)
      .def_ro("least_seconds", &Kernel::least_seconds)
      .def_ro("bound_by", &Kernel::bound_by)
      .def_prop_ro("share_of_ceiling", &Kernel::share_of_ceiling)
      .def_prop_ro("lines", &Kernel::lines)
      .def("__repr__", title);
  nb::class_<CompiledGraph>(module, "Graph")
      .def_ro("device", &CompiledGraph::device)
      .def_ro("calls", &CompiledGraph::calls)
      .def_ro("seconds", &CompiledGraph::seconds)
      .def_ro("kernels", &CompiledGraph::kernels)
      .def_ro("memory", &CompiledGraph::memory)
      .def_ro("padding", &CompiledGraph::padding)
      .def_prop_ro("alive", [](const CompiledGraph& graph) { return graph.memory.alive; })
      .def("totals", &CompiledGraph::totals)
      .def("__repr__", nb::overload_cast<const CompiledGraph&>(summary));
  nb::class_<Weight>(module, "Weight")
      .def_ro("name", &Weight::name)
      .def_ro("format", &Weight::format)
      .def_ro("reason", &Weight::reason)
      .def_prop_ro("outcome", outcome)
      .def("__repr__", [](const Weight& weight) { return weight.name + ": " + outcome(weight); });
  nb::class_<Explanation>(module, "Explanation")
      .def(nb::init<std::string>())
      .def_ro("name", &Explanation::name)
      .def_ro("graphs", &Explanation::graphs)
      .def_ro("fallbacks", &Explanation::fallbacks)
      .def_ro("breaks", &Explanation::breaks)
      .def_ro("threads", &Explanation::threads)
      .def_ro("flops_per_second", &Explanation::flops_per_second)
      .def_ro("bytes_per_second", &Explanation::bytes_per_second)
      .def_ro("weights", &Explanation::weights)
      .def_ro("calibrated_error", &Explanation::calibrated_error)
      .def("html", as_html, "One page, which needs no other file.")
      .def("save", save, "Writes that page.")
      .def("__repr__", as_text);

  module.def("note_fallback", [](Explanation& it, std::string problem) { add_once(it.fallbacks, std::move(problem)); });
  module.def("note_break", [](Explanation& it, std::string reason) { add_once(it.breaks, std::move(reason)); });
  module.def("note_weight", [](Explanation& it, const std::string& name, const WeightNote& note) {
    add_once(it.weights, {name, note.format.empty() ? std::nullopt : std::optional(note.format), note.reason});
  });
  module.def("finish_explanation", finish, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace fusee
