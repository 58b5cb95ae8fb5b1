#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "graph/specialize.h"
#include "runtime/device.h"
#include "tune/serve.h"
#include "tune/tune.h"

namespace nb = nanobind;

namespace fusee {
namespace {

void make_settings(tune::Settings* place, double seconds, const std::vector<nb::bytes>& command, int threads,
                   const Device* device, const std::function<void(const std::string&)>& progress) {
  new (place) tune::Settings{seconds, {.threads = threads, .heed = heed_signals}, progress};
  for (const nb::bytes& word : command) place->worker.command.emplace_back(word.c_str(), word.size());
  if (device == nullptr) return;
  place->worker.kind = device->properties.kind;
  place->worker.index = device->properties.index;
}

}  // namespace

void bind_tuning(nb::module_& module) {
  const nb::exception<tune::NoWorker> no_worker(module, "NoWorker", PyExc_RuntimeError);
  nb::class_<tune::Settings>(module, "TuningSettings")
      .def("__init__", make_settings, nb::arg("seconds"), nb::arg("command"), nb::arg("threads"),
           nb::arg("device").none(), nb::arg("progress"));
  module.def("serve_trials", tune::serve);
  module.def(
      "tune",
      [](const FinishedGraph& finished, CompileOptions& options, const tune::Settings& settings) {
        options.schedules = tune::tune(specialize(*finished.graph, {}), options, settings);
      },
      nb::call_guard<WithoutGil>());
}

}  // namespace fusee
