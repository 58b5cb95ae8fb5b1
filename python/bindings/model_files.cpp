// Building `.fusee` files.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/error.h"
#include "named_settings.h"
#include "ops/composite/composites.h"
#include "package/build.h"
#include "structure.h"

namespace nb = nanobind;

namespace fusee {
namespace {

nb::dict inputs_by_name(const Interface& interface, const nb::tuple& args, const nb::dict& kwargs) {
  const nb::tuple values = Structure(interface).inputs_of(args, kwargs);
  nb::dict inputs;
  for (size_t i = 0; i < values.size(); ++i)
    if (!values[i].is(nb::ellipsis())) inputs[nb::cast(interface.inputs[i].name)] = values[i];
  return inputs;
}

/// `read` takes a function that names a call's inputs, and gives the name, dtype, sizes and bytes of each. The caller
/// keeps it alive.
Example example_from(const std::string& name, nb::handle read) {
  using Given = std::vector<std::tuple<std::string, int, std::vector<int64_t>, nb::bytes>>;
  return {name, [read](const Interface& interface) {
            const WithGil locked;
            const nb::object by_name = nb::cpp_function([interface](const nb::tuple& args, const nb::dict& kwargs) {
              return inputs_by_name(interface, args, kwargs);
            });
            NamedTensors tensors;
            for (const auto& [input, dtype, sizes, bytes] : nb::cast<Given>(read(by_name)))
              tensors.push_back({input, static_cast<DType>(dtype), sizes, {bytes.c_str(), bytes.size()}});
            return tensors;
          }};
}

std::vector<std::string> build(const nb::bytes& archive, const nb::bytes& output, std::vector<std::string> targets,
                               bool freeze, std::string format, std::map<std::string, bool> passes,
                               std::vector<std::string> schemas, const tune::Settings* tuning,
                               std::vector<std::string> keep_exact, bool is_deterministic, bool allows_tf32,
                               const nb::dict& calibration, bool skip_padding, std::optional<Generation> generation,
                               std::optional<Calibration> calibrated) {
  std::vector<Example> examples;
  for (const auto& [name, read] : calibration) examples.push_back(example_from(nb::cast<std::string>(name), read));
  const auto hear = [&](const std::string& step) {
    if (tuning != nullptr) tuning->progress(step);
    heed_signals();
  };
  const std::filesystem::path from = archive.c_str();
  const std::filesystem::path to = output.c_str();
  const WithoutGil unlocked;
  return build_model(
             from, to,
             {std::move(targets), freeze, std::move(format), std::move(passes), std::move(schemas), "the model", hear,
              tuning != nullptr ? std::optional(*tuning) : std::nullopt, std::move(keep_exact), is_deterministic,
              allows_tf32, std::move(examples), skip_padding, std::move(generation), std::move(calibrated)})
      .notes;
}

}  // namespace

void bind_model_files(nb::module_& module) {
  nb::class_<Generation>(module, "Generation")
      .def("__init__",
           [](Generation* self, generate::ModelTraits traits, std::vector<uint32_t> counts, nb::handle settings) {
             new (self) Generation{std::move(traits), std::move(counts), named_settings_in(settings)};
           });
  module.def("build_model", build, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
  module.def("composite_schemas", [] { return composites().schemas(); });
}

}  // namespace fusee
