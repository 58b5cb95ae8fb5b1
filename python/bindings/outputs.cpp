// Makes a graph's outputs from its program's results, and has the call's other effects on PyTorch's state.

#include "outputs.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <span>

#include "bindings.h"
#include "core/error.h"
#include "pickling.h"
#include "pytorch.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using python::OutputSources;
using Source = python::OutputSource;

nb::tuple as_tuple(std::span<const int64_t> integers) {
  return nb::tuple(nb::cast(std::vector(integers.begin(), integers.end())));
}

class Outputs {
 public:
  explicit Outputs(OutputSources sources) : sources_(std::move(sources)) {}

  /// Whether they are the program's results as they stand.
  bool are_results() const {
    for (size_t i = 0; i < sources_.order.size(); ++i)
      if (const Source& source = sources_.distinct.at(sources_.order[i]);
          source.kind != Source::Kind::result || source.view || source.index != i)
        return false;
    return sources_.order.size() == sources_.result_count;
  }

  bool have_effects() const { return !sources_.written.empty() || sources_.grad_mode.has_value(); }

  /// `results` are as `Runner.run` gives them.
  nb::list finish(const nb::tuple& arguments, const nb::list& results) const {
    if (!sources_.written.empty()) {
      nb::list tensors;
      for (const size_t position : sources_.written) tensors.append(arguments[position]);
      increment_version_(tensors);
    }
    std::vector<int64_t> integers;
    if (results.size() > sources_.result_count)
      integers = nb::cast<std::vector<int64_t>>(results[sources_.result_count]);
    std::vector<nb::object> made;
    made.reserve(sources_.distinct.size());
    for (const Source& source : sources_.distinct) {
      nb::object& output = made.emplace_back(base_of(source, arguments, results, integers));
      if (source.view) python::without_gradients([&] { output = view_of(output, *source.view, integers); });
    }
    if (sources_.grad_mode) set_grad_enabled_(*sources_.grad_mode);
    nb::list outputs;
    for (const size_t place : sources_.order) outputs.append(made.at(place));
    return outputs;
  }

 private:
  nb::object base_of(const Source& source, const nb::tuple& arguments, const nb::list& results,
                     const std::vector<int64_t>& integers) const {
    switch (source.kind) {
        // clang-format off
      case Source::Kind::argument: return arguments[source.index];
      case Source::Kind::result: return results[source.index];
      case Source::Kind::complex_result: return torch_.attr("view_as_complex")(results[source.index]);
      case Source::Kind::item: return results[source.index].attr("item")();
      case Source::Kind::size: return nb::int_(integers.at(source.index));
      default: return source.constant;
        // clang-format on
    }
  }

  nb::object view_of(nb::object base, const Source::View& view, std::span<const int64_t> integers) const {
    require(view.start + 2 * view.rank < integers.size(), "a view lacks its sizes");
    const std::span geometry = integers.subspan(view.start + 1, 2 * view.rank);
    if (!view.requires_grad && nb::cast<bool>(base.attr(requires_grad_))) base = base.attr("detach")();
    if (nb::cast<bool>(call_method(base, is_conj_))) base = base.attr("conj")();
    // Only an empty tensor can be viewed as any other dtype, whatever its sizes were.
    if (!nb::getattr(base, dtype_).is(view.dtype))
      base = base.attr(as_strided_)(nb::make_tuple(0), nb::make_tuple(1)).attr("view")(view.dtype);
    const int64_t offset = nb::cast<int64_t>(call_method(base, storage_offset_)) + integers[view.start];
    nb::object result =
        base.attr(as_strided_)(as_tuple(geometry.first(view.rank)), as_tuple(geometry.last(view.rank)), offset);
    if (view.is_neg) result = torch_.attr("ops").attr("aten").attr("_neg_view")(result);
    return view.is_conj ? result.attr("conj")() : result;
  }

  OutputSources sources_;

  nb::object torch_ = nb::module_::import_("torch");
  nb::object increment_version_ = torch_.attr("autograd").attr("graph").attr("increment_version");
  nb::object set_grad_enabled_ = torch_internals().attr("set_grad_enabled");
  nb::handle requires_grad_ = interned("requires_grad"), is_conj_ = interned("is_conj"), dtype_ = interned("dtype"),
             as_strided_ = interned("as_strided"), storage_offset_ = interned("storage_offset");
};

}  // namespace

void bind_outputs(nb::module_& module) {
  nb::enum_<Source::Kind>(module, "OutputKind")
      .value("argument", Source::Kind::argument)
      .value("result", Source::Kind::result)
      .value("complex_result", Source::Kind::complex_result)
      .value("item", Source::Kind::item)
      .value("size", Source::Kind::size)
      .value("constant", Source::Kind::constant);
  python::picklable(nb::class_<Source::View>(module, "OutputView"));
  python::picklable(nb::class_<Source>(module, "OutputSource"));
  python::picklable(nb::class_<OutputSources>(module, "OutputSources"))
      .def_rw("written", &OutputSources::written)
      .def_rw("grad_mode", &OutputSources::grad_mode, nb::arg().none());
  nb::class_<Outputs>(module, "Outputs")
      .def(nb::init<OutputSources>())
      .def_prop_ro("are_results", &Outputs::are_results)
      .def_prop_ro("have_effects", &Outputs::have_effects)
      .def("finish", &Outputs::finish);
}

}  // namespace fusee
