// What stands in for Dynamo's guards under `fusee.compile`: the checks of a call's arguments, and of the model's state.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "bindings.h"
#include "dispatch/recording.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// One node of the arguments, as `_arguments.py` describes it.
struct Form {
  enum class Kind : uint8_t { constant, integer, tensor, sequence, mapping, object, repeated, unread };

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
};

bool is_same_value(nb::handle a, nb::handle b) {
  if (a.is(b)) return true;
  if (!a.type().is(b.type())) return false;
  if (PyFloat_Check(a.ptr()))
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(a.ptr())) == std::bit_cast<uint64_t>(PyFloat_AsDouble(b.ptr()));
  return a.equal(b);
}

nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// The object's `__dict__`, or None, without running any code of its class.
nb::object attributes_of(nb::handle object) {
  PyObject* dict = PyObject_GenericGetDict(object.ptr(), nullptr);
  if (dict != nullptr) return nb::steal(dict);
  PyErr_Clear();
  return nb::none();
}

class Matcher {
 public:
  /// The numbers of a call are its dynamic integers, and its tensors' sizes and strides, in order. `places` says which
  /// of them gives each size of the trace, and `expected` what each must be then. No margin may be negative.
  /// No tensor may have an attribute of its own that is among `read_attributes`.
  Matcher(nb::handle description, std::vector<size_t> places, Shape expected, Shape margins, nb::object read_attributes,
          bool takes_weights)
      : form_(description),
        places_(std::move(places)),
        expected_(std::move(expected)),
        margins_(std::move(margins)),
        read_attributes_(std::move(read_attributes)),
        takes_weights_(takes_weights) {}

  /// The sizes, the tensors and then `weights`, or None if the trace does not hold for these arguments. `held` are
  /// all the tensors of the model's, which may be among the arguments only if the trace `takes_weights`.
  nb::object match(nb::handle arguments, const nb::tuple& weights, const nb::tuple& held) const {
    Found found;
    found.numbers.reserve(expected_.size());
    found.objects.reserve(8);
    if (!visit(form_, arguments, found) || !are_distinct(found.objects, held)) return nb::none();
    std::vector<int64_t> sizes(places_.size());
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
  struct Number {
    int64_t value = 0;
    /// A stride that leads to no second element does not.
    bool matters = true;
  };

  struct Found {
    std::vector<Number> numbers;
    std::vector<nb::handle> tensors;
    /// The tensors and the containers that can change, each after its children.
    std::vector<PyObject*> objects;
  };

  /// Code may ask whether two things are the same object, and a write to one shows in the other.
  bool are_distinct(std::vector<PyObject*>& objects, const nb::tuple& weights) const {
    std::ranges::sort(objects);
    const auto is_argument = [&](PyObject* weight) { return std::ranges::binary_search(objects, weight); };
    return std::ranges::adjacent_find(objects) == objects.end() &&
           (takes_weights_ ||
            std::ranges::none_of(std::span(PySequence_Fast_ITEMS(weights.ptr()), weights.size()), is_argument));
  }

  bool has_read_attribute(nb::handle tensor) const {
    const nb::object attributes = attributes_of(tensor);
    PyObject* name = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(attributes.ptr(), &position, &name, nullptr) != 0;)
      if (PySet_Contains(read_attributes_.ptr(), name) == 1) return true;
    return false;
  }

  bool visit_tensor(const Form& form, nb::handle tensor, Found& found) const {
    const auto fact = [&](Py_ssize_t i) { return nb::handle(PyTuple_GET_ITEM(form.facts.ptr(), i)); };
    // None stands for the CPU, which is quicker to ask about.
    const bool is_on_device = fact(1).is_none() ? nb::getattr(tensor, is_cpu_).is(nb::bool_(true))
                                                : nb::getattr(tensor, device_).equal(fact(1));
    if (!is_on_device || !nb::getattr(tensor, dtype_).is(fact(0)) || !nb::getattr(tensor, requires_grad_).is(fact(2)) ||
        !nb::getattr(tensor, layout_).is(fact(4)) || call_method(tensor, is_neg_).is(nb::bool_(true)) ||
        has_read_attribute(tensor))
      return false;
    const nb::object sizes = nb::getattr(tensor, shape_);
    const Py_ssize_t rank = PyTuple_GET_SIZE(sizes.ptr());
    if (rank != nb::cast<Py_ssize_t>(fact(3))) return false;
    const nb::object strides = call_method(tensor, stride_);
    const auto at = [](const nb::object& numbers, Py_ssize_t dim) {
      return nb::cast<int64_t>(nb::handle(PyTuple_GET_ITEM(numbers.ptr(), dim)));
    };
    for (Py_ssize_t dim = 0; dim < rank; ++dim) found.numbers.push_back({at(sizes, dim)});
    for (Py_ssize_t dim = 0; dim < rank; ++dim) found.numbers.push_back({at(strides, dim), at(sizes, dim) > 1});
    found.tensors.push_back(tensor);
    return true;
  }

  bool visit_items(const Form& form, nb::handle items, Found& found) const {
    if (PyDict_GET_SIZE(items.ptr()) != std::ssize(form.children)) return false;
    Py_ssize_t i = 0;
    for (const auto [key, value] : nb::borrow<nb::dict>(items)) {
      if (!is_same_value(key, PyTuple_GET_ITEM(form.facts.ptr(), i)) || !visit(form.children[i], value, found))
        return false;
      ++i;
    }
    return true;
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
      case Form::Kind::integer:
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

  static nb::object name(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

  Form form_;
  std::vector<size_t> places_;
  Shape expected_;
  Shape margins_;
  nb::object read_attributes_;
  bool takes_weights_;
  nb::object dtype_ = name("dtype"), is_cpu_ = name("is_cpu"), device_ = name("device"), layout_ = name("layout"),
             requires_grad_ = name("requires_grad"), is_neg_ = name("is_neg"), shape_ = name("shape"),
             stride_ = name("stride"), dict_ = name("__dict__");
};

/// Before Python 3.12 each change gives a dict a new version, so one that was compared need not be compared again.
class Versions {
 public:
  explicit Versions(nb::handle bytes) {
    if (bytes.is_none()) return;
    next_ = reinterpret_cast<uint64_t*>(PyByteArray_AS_STRING(bytes.ptr()));
    end_ = next_ + PyByteArray_GET_SIZE(bytes.ptr()) / sizeof(uint64_t);
  }

  template <class Compare>
  bool holds([[maybe_unused]] PyObject* dict, Compare compare) {
#if PY_VERSION_HEX < 0x030C0000
    if (next_ != end_) {
      const uint64_t version = reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
      if (*next_ != version && !compare()) return false;
      *next_++ = version;
      return true;
    }
#endif
    return compare();
  }

 private:
  uint64_t* next_ = nullptr;
  uint64_t* end_ = nullptr;
};

/// Where the dict itself stands for a value, any will do.
bool has_items(PyObject* dict, PyObject* const* items, Py_ssize_t length) {
  if (PyDict_GET_SIZE(dict) != length) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t i = 0, position = 0; i < length; ++i, items += 2)
    if (PyDict_Next(dict, &position, &key, &value) == 0 || key != items[0] || (value != items[1] && items[1] != dict))
      return false;
  return true;
}

bool has_members(PyObject* container, std::span<PyObject*> members) {
  const nb::object now = nb::steal(PyList_Check(container) ? Py_NewRef(container) : PySequence_List(container));
  if (!now.is_valid()) throw nb::python_error();
  return std::ranges::equal(members, std::span(PySequence_Fast_ITEMS(now.ptr()), PyList_GET_SIZE(now.ptr())));
}

bool has_identity(PyObject* object, PyObject* first, PyObject* second) {
  const auto either = [](PyObject* value, PyObject* otherwise) { return value != nullptr ? value : otherwise; };
  if (PyCell_Check(object)) return either(PyCell_GET(object), second) == first;
  if (PyFunction_Check(object))
    return PyFunction_GET_CODE(object) == first && either(PyFunction_GET_DEFAULTS(object), Py_None) == second;
  if (PyType_Check(object)) return reinterpret_cast<PyTypeObject*>(object)->tp_mro == first;
  return nb::handle(object).type().is(first) && (second == Py_None || attributes_of(object).is(second));
}

bool gives_again(nb::handle read, nb::handle old) {
  const nb::object now = read();
  PyObject* value = old.ptr();
  const bool is_plain =
      PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
  return is_plain ? is_same_value(now, old) : now.is(old);
}

/// Each of the four is a flat list, which Python's collector can see into.
/// - `whole`: a container, its length, and then its members, those of a dict as keys and values in turn.
/// - `entries`: a dict, a key, and its value or else the dict again.
/// - `objects`: a cell, its value and what stands for none; a function, its code and its defaults; a class, its
///   `__mro__` and None; or another object, its class and its dict.
/// - `probes`: a function, and what it gave.
/// `room` is None, or a bytearray of zeros to remember versions in.
bool is_unchanged(const nb::list& whole, const nb::list& entries, const nb::list& objects, const nb::list& probes,
                  nb::handle room) {
  const auto items_of = [](const nb::list& list) { return std::span(PySequence_Fast_ITEMS(list.ptr()), list.size()); };
  Versions versions(room);
  for (PyObject **next = items_of(whole).data(), **end = next + whole.size(); next != end;) {
    PyObject* container = *next++;
    const Py_ssize_t length = PyLong_AsSsize_t(*next++);
    const bool is_dict = PyDict_Check(container);
    if (is_dict ? !versions.holds(container, [&] { return has_items(container, next, length); })
                : !has_members(container, std::span(next, length)))
      return false;
    next += is_dict ? 2 * length : length;
  }
  for (auto next = items_of(entries).begin(); next != items_of(entries).end(); next += 3) {
    const auto has_entry = [&] {
      PyObject* value = PyDict_GetItem(next[0], next[1]);
      return (value != nullptr ? value : next[0]) == next[2];
    };
    if (!versions.holds(next[0], has_entry)) return false;
  }
  for (auto next = items_of(objects).begin(); next != items_of(objects).end(); next += 3)
    if (!has_identity(next[0], next[1], next[2])) return false;
  for (auto next = items_of(probes).begin(); next != items_of(probes).end(); next += 2)
    if (!gives_again(next[0], next[1])) return false;
  return true;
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
  module.def("is_unchanged", is_unchanged, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("attributes_of", attributes_of, nb::arg().none());
  module.def("margins_of", margins_of);
}

}  // namespace fusee
