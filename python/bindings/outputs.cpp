// Makes a graph's outputs from its program's results, and has the call's other effects on PyTorch's state.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <span>

#include "bindings.h"
#include "core/error.h"
#include "pytorch.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// Where one output comes from. `_record/outputs.py` spells it as a tuple, which starts with the kind's name.
struct Source {
  enum class Kind : uint8_t {
    argument,        ///< (position)
    result,          ///< (index)
    complex_result,  ///< (index), which the program gives as pairs of reals.
    item,            ///< (index), a result that stands for a float or a bool.
    size,            ///< (index among the call's integers)
    constant,        ///< (value)
  };

  /// ("view", base, start, rank, dtype, requires_grad, is_conj, is_neg)
  struct View {
    /// The offset from the base, the sizes and the strides are the call's integers from here on.
    size_t start = 0;
    size_t rank = 0;
    nb::object dtype;
    bool requires_grad = false;
    bool is_conj = false;
    bool is_neg = false;
  };

  Kind kind = Kind::constant;
  size_t index = 0;
  nb::object value;
  std::optional<View> view;
};

Source parse_source(nb::handle spelled) {
  constexpr std::string_view names[] = {"argument", "result", "complex_result", "item", "size", "constant"};
  const auto name = nb::cast<std::string>(spelled[0]);
  if (name == "view") {
    Source source = parse_source(spelled[1]);
    source.view = {nb::cast<size_t>(spelled[2]), nb::cast<size_t>(spelled[3]), spelled[4],
                   nb::cast<bool>(spelled[5]),   nb::cast<bool>(spelled[6]),   nb::cast<bool>(spelled[7])};
    return source;
  }
  const auto* found = std::ranges::find(names, name);
  require(found != std::end(names), "an output cannot come from a '{}'", name);
  const auto kind = static_cast<Source::Kind>(found - names);
  return {kind, kind == Source::Kind::constant ? 0 : nb::cast<size_t>(spelled[1]), spelled[1]};
}

nb::tuple as_tuple(std::span<const int64_t> integers) {
  return nb::tuple(nb::cast(std::vector(integers.begin(), integers.end())));
}

class Outputs {
 public:
  /// `order` has each output's place among the `sources`, so that an object which is returned twice is made once.
  /// `written` are positions of arguments, and `grad_mode` is what the graph leaves, if it changes that.
  Outputs(const nb::list& sources, std::vector<size_t> order, size_t result_count, std::vector<size_t> written,
          std::optional<bool> grad_mode)
      : order_(std::move(order)), result_count_(result_count), written_(std::move(written)), grad_mode_(grad_mode) {
    for (const nb::handle source : sources) sources_.push_back(parse_source(source));
  }

  /// Whether they are the program's results as they stand.
  bool are_results() const {
    for (size_t i = 0; i < order_.size(); ++i)
      if (const Source& source = sources_.at(order_[i]);
          source.kind != Source::Kind::result || source.view || source.index != i)
        return false;
    return order_.size() == result_count_;
  }

  bool have_effects() const { return !written_.empty() || grad_mode_.has_value(); }

  /// `results` are as `Runner.run` gives them.
  nb::list finish(const nb::tuple& arguments, const nb::list& results) const {
    if (!written_.empty()) {
      nb::list tensors;
      for (const size_t position : written_) tensors.append(arguments[position]);
      increment_version_(tensors);
    }
    std::vector<int64_t> integers;
    if (results.size() > result_count_) integers = nb::cast<std::vector<int64_t>>(results[result_count_]);
    std::vector<nb::object> made;
    made.reserve(sources_.size());
    for (const Source& source : sources_) {
      const nb::object base = base_of(source, arguments, results, integers);
      made.push_back(source.view ? without_gradients([&] { return view_of(base, *source.view, integers); }) : base);
    }
    if (grad_mode_) set_grad_enabled_(*grad_mode_);
    nb::list outputs;
    for (const size_t place : order_) outputs.append(made.at(place));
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
      default: return source.value;
        // clang-format on
    }
  }

  nb::object without_gradients(FunctionRef<nb::object()> make) const {
    if (!nb::cast<bool>(is_grad_enabled_())) return make();
    set_grad_enabled_(false);
    try {
      nb::object made = make();
      set_grad_enabled_(true);
      return made;
    } catch (...) {
      set_grad_enabled_(true);
      throw;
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

  std::vector<Source> sources_;
  std::vector<size_t> order_;
  size_t result_count_;
  std::vector<size_t> written_;
  std::optional<bool> grad_mode_;

  nb::object torch_ = nb::module_::import_("torch");
  nb::object increment_version_ = torch_.attr("autograd").attr("graph").attr("increment_version");
  nb::object is_grad_enabled_ = torch_.attr("is_grad_enabled");
  nb::object set_grad_enabled_ = torch_internals().attr("set_grad_enabled");
  nb::handle requires_grad_ = interned("requires_grad"), is_conj_ = interned("is_conj"), dtype_ = interned("dtype"),
             as_strided_ = interned("as_strided"), storage_offset_ = interned("storage_offset");
};

}  // namespace

void bind_outputs(nb::module_& module) {
  nb::class_<Outputs>(module, "Outputs")
      .def(nb::init<const nb::list&, std::vector<size_t>, size_t, std::vector<size_t>, std::optional<bool>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("are_results", &Outputs::are_results)
      .def_prop_ro("have_effects", &Outputs::have_effects)
      .def("finish", &Outputs::finish);
}

}  // namespace fusee
