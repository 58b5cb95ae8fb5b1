// Building `.fusee` files, and running them on memory that Python describes.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "core/error.h"
#include "import/composites.h"
#include "model/model.h"
#include "package/build.h"
#include "runtime/processor.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// An address, a dtype, sizes and strides.
using Described = std::tuple<uintptr_t, DType, std::vector<int64_t>, std::vector<int64_t>>;

struct LoadedModel {
  LoadedModel(const nb::bytes& path, std::string target, const std::vector<nb::bytes>& plugins, bool share) {
    ModelOptions options{.target = std::move(target), .share = share};
    for (const nb::bytes& plugin : plugins) options.kernels.add_plugin(plugin.c_str());
    model.emplace(path.c_str(), options);
    state = model->new_state();
  }

  PlannedCall plan(const std::vector<std::optional<Described>>& given) const {
    std::vector<std::optional<TensorView>> inputs(model->interface().inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!given.at(i)) continue;
      const auto& [address, dtype, sizes, strides] = *given[i];
      inputs[i] = TensorView{reinterpret_cast<std::byte*>(address), dtype, sizes, strides};
    }
    return model->plan(inputs);
  }

  void run(PlannedCall& call, const std::vector<uintptr_t>& outputs, int threads, bool is_under_pytorch) {
    for (size_t i = 0; i < call.outputs.size(); ++i) call.outputs[i].data = reinterpret_cast<std::byte*>(outputs.at(i));
    const nb::gil_scoped_release unlocked;
    model->run(call, state, {is_under_pytorch ? launch_on_openmp : launch_on_own_threads, threads});
  }

  std::optional<Model> model;
  State state;
};

std::vector<std::pair<std::string, bool>> names_of(const std::vector<Port>& ports) {
  std::vector<std::pair<std::string, bool>> names;
  for (const Port& port : ports) names.emplace_back(port.name, port.is_written);
  return names;
}

std::vector<std::string> build(const nb::bytes& archive, const nb::bytes& output, std::vector<std::string> targets,
                               bool freeze, std::string format, std::map<std::string, bool> passes,
                               std::vector<std::string> schemas, const tune::Settings* tuning,
                               std::vector<std::string> keep_exact, bool is_deterministic, bool allows_tf32) {
  const auto hear = [&](const std::string& step) {
    if (tuning != nullptr) tuning->progress(step);
    heed_signals();
  };
  const std::filesystem::path from = archive.c_str();
  const std::filesystem::path to = output.c_str();
  const nb::gil_scoped_release unlocked;
  return build_model(from, to,
                     {std::move(targets), freeze, std::move(format), std::move(passes), std::move(schemas), "the model",
                      hear, tuning != nullptr ? std::optional(*tuning) : std::nullopt, std::move(keep_exact),
                      is_deterministic, allows_tf32})
      .notes;
}

}  // namespace

void bind_model_files(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto raise_as_value_error = [](std::string_view message) {
      const nb::object text = nb::steal(PyUnicode_DecodeFSDefaultAndSize(message.data(), std::ssize(message)));
      PyErr_SetObject(PyExc_ValueError, text.ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const BadFile& error) {
      raise_as_value_error(error.what());
    } catch (const BadInput& error) {
      raise_as_value_error(error.what());
    }
  });
  module.def("build_model", build, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("composite_schemas", [] { return composites().schemas(); });
  module.def("usable_cores", usable_cores);
  nb::class_<PlannedCall>(module, "PlannedCall").def_prop_ro("outputs", [](const PlannedCall& call) {
    std::vector<std::pair<DType, std::vector<int64_t>>> types;
    for (const TensorView& output : call.outputs) types.emplace_back(output.dtype, output.sizes);
    return types;
  });
  nb::class_<LoadedModel>(module, "LoadedModel")
      .def(nb::init<const nb::bytes&, std::string, const std::vector<nb::bytes>&, bool>())
      .def_prop_ro("target", [](const LoadedModel& loaded) { return loaded.model->target(); })
      .def_prop_ro("structure", [](const LoadedModel& loaded) { return loaded.model->interface().structure; })
      .def_prop_ro("inputs", [](const LoadedModel& loaded) { return names_of(loaded.model->interface().inputs); })
      .def_prop_ro("outputs", [](const LoadedModel& loaded) { return names_of(loaded.model->interface().outputs); })
      .def_prop_ro("has_state", [](const LoadedModel& loaded) { return !loaded.state.empty(); })
      .def("reset", [](LoadedModel& loaded) { loaded.state = loaded.model->new_state(); })
      .def("plan", &LoadedModel::plan)
      .def("run", &LoadedModel::run);
}

}  // namespace fusee
