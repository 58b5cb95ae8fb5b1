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

std::vector<std::string> build(const nb::bytes& archive, const nb::bytes& output, BuildOptions options,
                               const nb::dict& calibration, nb::handle progress) {
  for (const auto& [name, read] : calibration)
    options.calibration.push_back(example_from(nb::cast<std::string>(name), read));
  options.archive_name = "the model";
  options.progress = [&](const std::string& step) {
    if (options.tuning) options.tuning->progress(step);
    heed_signals();
    const WithGil locked;
    progress(step);
  };
  const std::filesystem::path from = archive.c_str();
  const std::filesystem::path to = output.c_str();
  const WithoutGil unlocked;
  return build_model(from, to, options).notes;
}

}  // namespace

void bind_model_files(nb::module_& module) {
  nb::class_<Generation>(module, "Generation")
      .def("__init__",
           [](Generation* self, generate::ModelTraits traits, std::vector<uint32_t> counts, nb::handle settings) {
             new (self) Generation{std::move(traits), std::move(counts), named_settings_in(settings)};
           });
  nb::class_<BuildOptions>(module, "BuildOptions")
      .def(nb::init<>())
      .def_rw("targets", &BuildOptions::targets)
      .def_rw("freeze", &BuildOptions::freeze)
      .def_rw("weight_format", &BuildOptions::weight_format)
      .def_rw("passes", &BuildOptions::passes)
      .def_rw("schemas", &BuildOptions::schemas)
      .def_rw("tuning", &BuildOptions::tuning)
      .def_rw("keep_exact", &BuildOptions::keep_exact)
      .def_rw("is_deterministic", &BuildOptions::is_deterministic)
      .def_rw("allows_tf32", &BuildOptions::allows_tf32)
      .def_rw("skip_padding", &BuildOptions::skip_padding)
      .def_rw("generation", &BuildOptions::generation)
      .def_rw("calibrated", &BuildOptions::calibrated)
      .def_rw("attachments", &BuildOptions::attachments);
  module.def("build_model", build);
  module.def("composite_schemas", [] { return composites().schemas(); });
}

}  // namespace fusee
