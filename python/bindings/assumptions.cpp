// What stands in for Dynamo's guards under `fusee.compile`: the check of a call's arguments, and the whole of a
// call that passes all checks.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <memory_resource>

#include "bindings.h"
#include "dispatch/recording.h"
#include "pytorch.h"
#include "runner.h"
#include "trees.h"
#include "watching.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// A size, a stride or an integer among the arguments.
struct Number {
  int64_t value = 0;
  /// A stride that leads to no second element does not.
  bool matters = true;

  bool operator==(const Number&) const = default;
};

/// Most callers pass tensors of one shape again and again. PyTorch then compares all of a tensor's metadata in one
/// call, which takes a third of the time of asking for each fact.
struct UsualTensor {
  static constexpr int calls_to_settle = 8;

  std::vector<Number> numbers;
  int calls_in_a_row = 0;
  nb::object is_alike;

  void note(nb::handle tensor, std::span<const Number> seen) {
    if (!std::ranges::equal(seen, numbers)) *this = {{seen.begin(), seen.end()}};
    if (++calls_in_a_row < calls_to_settle) return;
    // Making the guard may let another thread in.
    nb::object guard = PyTorch::guard_for(tensor);
    *this = {{seen.begin(), seen.end()}, 0, std::move(guard)};
  }
};

/// One node of the arguments, as a `Tree` describes it.
struct Form {
  using Kind = Tree::Kind;

  explicit Form(nb::handle description)
      : kind(static_cast<Kind>(nb::cast<int>(description[0]))),
        type(nb::borrow(description[1])),
        facts(nb::borrow(description[2])) {
    for (const nb::handle child : description[3]) children.emplace_back(child);
  }

  Kind kind;
  nb::object type;
  /// A constant itself; the keys of a mapping or an object; a tensor's dtype, device, `requires_grad`, rank and
  /// layout; or the number of the object that is repeated.
  nb::object facts;
  std::vector<Form> children;
  mutable UsualTensor usual;
};

class Matcher {
 public:
  /// The numbers of a call are its dynamic integers, and its tensors' sizes and strides, in order. `places` says which
  /// of them gives each size of the trace, and `expected` what each must be then. No margin may be negative.
  /// No tensor may have an attribute of its own that is among `read_attributes`.
  Matcher(nb::handle description, std::vector<size_t> places, Shape expected, Shape margins, nb::object read_attributes,
          bool takes_held)
      : form_(description),
        places_(std::move(places)),
        expected_(std::move(expected)),
        margins_(std::move(margins)),
        read_attributes_(std::move(read_attributes)),
        takes_held_(takes_held) {}

  /// The sizes, the tensors and then `weights`, or None if the trace does not hold for these arguments. The keys of
  /// `held` are the ids of the model's objects, which may be among the arguments only if the trace `takes_held`.
  nb::object match(nb::handle arguments, const nb::tuple& weights, const nb::dict& held) const {
    // Most calls then need no allocation.
    std::array<std::byte, 2048> room;
    std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
    Found found(&memory);
    found.numbers.reserve(expected_.size());
    found.objects.reserve(8);
    if (!visit(form_, arguments, found) || !are_distinct(found.objects, held)) return nb::none();
    std::pmr::vector<int64_t> sizes(places_.size(), &memory);
    std::ranges::transform(places_, sizes.begin(), [&](size_t place) { return found.numbers[place].value; });
    for (size_t i = 0; i < expected_.size(); ++i)
      if (found.numbers[i].matters && found.numbers[i].value != expected_[i].evaluate(sizes)) return nb::none();
    if (std::ranges::any_of(margins_, [&](const Sym& margin) { return margin.evaluate(sizes) < 0; })) return nb::none();

    const nb::object flat =
        nb::steal(PyTuple_New(std::ssize(sizes) + std::ssize(found.tensors) + PyTuple_GET_SIZE(weights.ptr())));
    Py_ssize_t next = 0;
    const auto append = [&](nb::handle item) { PyTuple_SET_ITEM(flat.ptr(), next++, item.inc_ref().ptr()); };
    for (int64_t size : sizes) append(nb::int_(size));
    std::ranges::for_each(found.tensors, append);
    for (const nb::handle weight : weights) append(weight);
    return flat;
  }

 private:
  struct Found {
    explicit Found(std::pmr::memory_resource* memory) : numbers(memory), tensors(memory), objects(memory) {}

    std::pmr::vector<Number> numbers;
    std::pmr::vector<nb::handle> tensors;
    /// The tensors and the containers that can change, each after its children.
    std::pmr::vector<PyObject*> objects;
  };

  /// Code may ask whether two things are the same object, and a write to one shows in the other.
  bool are_distinct(std::span<PyObject*> objects, const nb::dict& held) const {
    std::ranges::sort(objects);
    const auto is_held = [&](PyObject* object) { return held.contains(nb::steal(PyLong_FromVoidPtr(object))); };
    return std::ranges::adjacent_find(objects) == objects.end() &&
           (takes_held_ || std::ranges::none_of(objects, is_held));
  }

  bool has_read_attribute(nb::handle tensor) const {
    const nb::object attributes = attributes_of(tensor);
    PyObject* name = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(attributes.ptr(), &position, &name, nullptr) != 0;)
      if (PySet_Contains(read_attributes_.ptr(), name) == 1) return true;
    return false;
  }

  bool visit_tensor(const Form& form, nb::handle tensor, Found& found) const {
    if (has_read_attribute(tensor)) return false;
    found.tensors.push_back(tensor);
    const nb::object is_alike = form.usual.is_alike;
    if (is_alike.is_valid() && is_alike(tensor).is(nb::bool_(true)) && is_alike.is(form.usual.is_alike)) {
      found.numbers.insert(found.numbers.end(), form.usual.numbers.begin(), form.usual.numbers.end());
      return true;
    }
    const size_t first = found.numbers.size();
    if (!read_tensor(form, tensor, found)) return false;
    form.usual.note(tensor, std::span(found.numbers).subspan(first));
    return true;
  }

  bool read_tensor(const Form& form, nb::handle tensor, Found& found) const {
    const auto fact = [&](Py_ssize_t i) { return nb::handle(PyTuple_GET_ITEM(form.facts.ptr(), i)); };
    // None stands for the CPU, which is quicker to ask about.
    const bool is_on_device = fact(1).is_none() ? nb::getattr(tensor, is_cpu_).is(nb::bool_(true))
                                                : nb::getattr(tensor, device_).equal(fact(1));
    if (!is_on_device || !nb::getattr(tensor, dtype_).is(fact(0)) || !nb::getattr(tensor, requires_grad_).is(fact(2)) ||
        !nb::getattr(tensor, layout_).is(fact(4)) || call_method(tensor, is_neg_).is(nb::bool_(true)))
      return false;
    if (fact(5).is(nb::bool_(true)) && call_method(tensor, is_conj_).is(nb::bool_(true))) return false;
    const nb::object sizes = nb::getattr(tensor, shape_);
    const Py_ssize_t rank = PyTuple_GET_SIZE(sizes.ptr());
    if (rank != nb::cast<Py_ssize_t>(fact(3))) return false;
    const nb::object strides = call_method(tensor, stride_);
    const auto at = [](const nb::object& numbers, Py_ssize_t dim) {
      return nb::cast<int64_t>(nb::handle(PyTuple_GET_ITEM(numbers.ptr(), dim)));
    };
    for (Py_ssize_t dim = 0; dim < rank; ++dim) found.numbers.push_back({at(sizes, dim)});
    for (Py_ssize_t dim = 0; dim < rank; ++dim) found.numbers.push_back({at(strides, dim), at(sizes, dim) > 1});
    return true;
  }

  bool visit_items(const Form& form, nb::handle items, Found& found) const {
    if (PyDict_GET_SIZE(items.ptr()) != PyTuple_GET_SIZE(form.facts.ptr())) return false;
    Py_ssize_t i = 0;
    for (const auto [key, value] : nb::borrow<nb::dict>(items)) {
      if (!is_same_value(key, PyTuple_GET_ITEM(form.facts.ptr(), i)) || !visit(form.children[i], value, found))
        return false;
      ++i;
    }
    // A last child that has no key is the dict's own `__dict__`.
    return i == std::ssize(form.children) || visit(form.children.back(), attributes_of(items), found);
  }

  bool visit(const Form& form, nb::handle value, Found& found) const {
    if (form.kind == Form::Kind::unread) return true;
    if (form.kind == Form::Kind::repeated) return value.ptr() == found.objects.at(nb::cast<size_t>(form.facts));
    if (!value.type().is(form.type) || !visit_contents(form, value, found)) return false;
    if (form.kind >= Form::Kind::tensor && !PyTuple_Check(value.ptr())) found.objects.push_back(value.ptr());
    return true;
  }

  bool visit_contents(const Form& form, nb::handle value, Found& found) const {
    switch (form.kind) {
      case Form::Kind::constant:
        return is_same_value(value, form.facts);
      case Form::Kind::number:
        return nb::try_cast(value, found.numbers.emplace_back().value);
      case Form::Kind::tensor:
        return visit_tensor(form, value, found);
      case Form::Kind::mapping:
        return visit_items(form, value, found);
      case Form::Kind::object:
        return visit_items(form, nb::getattr(value, dict_), found);
      default:
        if (PySequence_Fast_GET_SIZE(value.ptr()) != std::ssize(form.children)) return false;
        for (Py_ssize_t i = 0; i < std::ssize(form.children); ++i)
          if (!visit(form.children[i], PySequence_Fast_GET_ITEM(value.ptr(), i), found)) return false;
        return true;
    }
  }

  Form form_;
  std::vector<size_t> places_;
  Shape expected_;
  Shape margins_;
  nb::object read_attributes_;
  bool takes_held_;
  nb::handle dtype_ = interned("dtype"), is_cpu_ = interned("is_cpu"), device_ = interned("device"),
             layout_ = interned("layout"), requires_grad_ = interned("requires_grad"), is_neg_ = interned("is_neg"),
             is_conj_ = interned("is_conj"), shape_ = interned("shape"), stride_ = interned("stride"),
             dict_ = interned("__dict__");
};

/// Takes the `for_calls` of a `Binding`. Gives None if that is not for such a call, and False if the model has changed.
/// Otherwise it gives the list of outputs if the runner can make them alone, or else the tuple of the plan's values.
nb::object try_binding(nb::handle call, const nb::tuple& binding) {
  enum Field : uint8_t { matcher, weights, held, watched, has_layouts, tensors, runner };
  const auto item = [&](size_t field) { return nb::handle(binding[field]); };
  const auto tuple = [&](Field field) { return nb::cast<nb::tuple>(item(field)); };
  nb::object flat = nb::cast<const Matcher&>(item(matcher)).match(call, tuple(weights), nb::cast<nb::dict>(item(held)));
  if (flat.is_none()) return flat;
  if (!is_watch_unchanged(tuple(watched))) return nb::bool_(false);
  const nb::object fits = nb::steal(PyObject_CallObject(item(has_layouts).ptr(), tuple(tensors).ptr()));
  if (!fits.is_valid()) throw nb::python_error();
  if (!fits.is(nb::bool_(true))) return nb::bool_(false);
  if (item(runner).is_none()) return flat;
  const nb::object outputs = run_alone(item(runner), nb::borrow<nb::tuple>(flat));
  return outputs.is_none() ? flat : outputs;
}

/// Integers that are negative exactly where a recording's guards are broken.
Shape margins_of(Recording& recording) {
  Shape margins;
  for (const Guard& guard : recording.graph().guards)
    margins.push_back(guard.is_equality ? min(guard.value, -guard.value) : guard.value);
  return margins;
}

}  // namespace

void bind_assumptions(nb::module_& module) {
  nb::class_<Matcher>(module, "Matcher")
      .def(nb::init<nb::handle, std::vector<size_t>, Shape, Shape, nb::object, bool>())
      .def("match", &Matcher::match);
  module.def("try_binding", try_binding);
  module.def("margins_of", margins_of);
}

}  // namespace fusee
