#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "measure/report.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using Timers = std::vector<std::pair<std::string, std::function<std::optional<double>(int64_t)>>>;

measure::Heat run_heat(std::string size, const Timers& timers, double seconds, int fewest_rounds, double sample_seconds,
                       double warm_up_seconds) {
  std::vector<measure::Contestant> contestants;
  for (const auto& [name, time] : timers) contestants.push_back({name, time});
  return {std::move(size),
          measure::race(contestants, {.seconds = seconds,
                                      .fewest_rounds = fewest_rounds,
                                      .most_rounds = std::max(fewest_rounds, measure::Rules().most_rounds),
                                      .sample_seconds = sample_seconds,
                                      .warm_up_seconds = warm_up_seconds})};
}

}  // namespace

void bind_measuring(nb::module_& module) {
  const measure::Rules usual;
  const nb::class_<measure::Heat> heat(module, "Heat");
  module.def("race", run_heat, nb::arg("size"), nb::arg("timers"), nb::arg("seconds"),
             nb::arg("fewest_rounds") = usual.fewest_rounds, nb::arg("sample_seconds") = usual.sample_seconds,
             nb::arg("warm_up_seconds") = usual.warm_up_seconds);
  module.def("heats_as_table", measure::as_table);
  module.def("heats_as_json", measure::as_json);
}

}  // namespace fusee
