// Tells before each call of `fusee.compile` that the places which a `Watch` lists still hold what they did.
//
// A full check compares each place's contents. It also notes the words of memory that would change with them, such as a
// list's length or a dict's version, so that later checks need only compare those.

#include "watching.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace fusee {

bool is_same_value(nb::handle a, nb::handle b) {
  if (a.is(b)) return true;
  if (!a.type().is(b.type())) return false;
  if (PyFloat_Check(a.ptr()))
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(a.ptr())) == std::bit_cast<uint64_t>(PyFloat_AsDouble(b.ptr()));
  return a.equal(b);
}

nb::object attributes_of(nb::handle object) {
  PyObject* dict = PyObject_GenericGetDict(object.ptr(), nullptr);
  if (dict != nullptr) return nb::steal(dict);
  PyErr_Clear();
  return nb::none();
}

namespace {

using Items = std::span<PyObject*>;

Items items_of(nb::handle list) {
  return {PySequence_Fast_ITEMS(list.ptr()), static_cast<size_t>(Py_SIZE(list.ptr()))};
}

/// What the last full check has learnt. The objects that it points into are kept alive by the watch's lists.
struct Fingerprint {
  struct Word {
    const void* address;
    uintptr_t value;
  };

  template <class Field>
  void add(const Field& field) {
    words.push_back({&field, std::bit_cast<uintptr_t>(field)});
  }

  /// Before Python 3.12 each change gives a dict a new version. Returns whether it has one.
  bool add_version([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
    add(reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
    return true;
#else
    return false;
#endif
  }

  /// In order, since the pointer to a list's items comes before the items.
  bool has_words() const {
    return std::ranges::all_of(
        words, [](Word word) { return std::memcmp(word.address, &word.value, sizeof(uintptr_t)) == 0; });
  }

  bool is_taken = false;
  std::vector<Word> words;
  /// Where the places start that no word speaks for.
  std::vector<size_t> containers, entries;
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

bool has_members(PyObject* container, Items members) {
  const nb::object now = nb::steal(PyList_Check(container) ? Py_NewRef(container) : PySequence_List(container));
  if (!now.is_valid()) throw nb::python_error();
  return std::ranges::equal(members, items_of(now));
}

/// Returns whether words speak for the container.
bool add_container(PyObject* container, Fingerprint& print) {
  if (PyDict_Check(container)) return print.add_version(container);
  if (!PyList_Check(container)) return false;
  print.add(reinterpret_cast<PyVarObject*>(container)->ob_size);
  print.add(reinterpret_cast<PyListObject*>(container)->ob_item);
  for (PyObject*& item : items_of(container)) print.add(item);
  return true;
}

bool has_identity(PyObject* object, PyObject* first, PyObject* second, Fingerprint& print) {
  const auto is = [&](PyObject* const& field, PyObject* expected, PyObject* if_empty) {
    print.add(field);
    return (field != nullptr ? field : if_empty) == expected;
  };
  if (PyCell_Check(object)) return is(reinterpret_cast<PyCellObject*>(object)->ob_ref, first, second);
  if (PyType_Check(object)) return is(reinterpret_cast<PyTypeObject*>(object)->tp_mro, first, Py_None);
  if (PyFunction_Check(object)) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(object);
    return is(function->func_code, first, Py_None) && is(function->func_defaults, second, Py_None);
  }
  print.add(object->ob_type);
  if (!nb::handle(object).type().is(first)) return false;
  PyObject** dict = second == Py_None ? nullptr : _PyObject_GetDictPtr(object);
  return dict == nullptr || is(*dict, second, Py_None);
}

bool check_fully(Items whole, Items entries, Items objects, Fingerprint& print) {
  for (size_t at = 0; at < whole.size(); at += 2 + PyLong_AsSize_t(whole[at + 1]) * (PyDict_Check(whole[at]) ? 2 : 1)) {
    if (!container_holds(&whole[at])) return false;
    if (!add_container(whole[at], print)) print.containers.push_back(at);
  }
  for (size_t at = 0; at < entries.size(); at += 3) {
    if (!entry_holds(&entries[at])) return false;
    if (!print.add_version(entries[at])) print.entries.push_back(at);
  }
  for (size_t at = 0; at < objects.size(); at += 3)
    if (!has_identity(objects[at], objects[at + 1], objects[at + 2], print)) return false;
  print.is_taken = true;
  return true;
}

/// Each of the four is a flat list, which Python's collector can see into.
/// - `whole`: a container, its length, and then its members, those of a dict as keys and values in turn.
/// - `entries`: a dict, a key, and its value or else the dict again.
/// - `objects`: a cell, its value and what stands for none; a function, its code and its defaults; a class, its
///   `__mro__` and None; or another object, its class and its dict.
/// - `probes`: a function, and what it gave.
/// `print` belongs to these lists, or is null.
bool is_unchanged(const nb::list& whole, const nb::list& entries, const nb::list& objects, const nb::list& probes,
                  Fingerprint* print) {
  if (print != nullptr && print->is_taken && print->has_words()) {
    // Comparing may run Python, and so let another thread take the fingerprint again. These two then stay the same.
    for (const size_t at : print->containers)
      if (!container_holds(&items_of(whole)[at])) return false;
    for (const size_t at : print->entries)
      if (!entry_holds(&items_of(entries)[at])) return false;
  } else {
    Fingerprint taken;
    if (!check_fully(items_of(whole), items_of(entries), items_of(objects), taken)) return false;
    if (print != nullptr && print->is_taken)
      print->words = std::move(taken.words);
    else if (print != nullptr)
      *print = std::move(taken);
  }
  for (size_t at = 0; at < probes.size(); at += 2)
    if (!gives_again(items_of(probes)[at], items_of(probes)[at + 1])) return false;
  return true;
}

}  // namespace

bool container_holds(PyObject** place) {
  const Py_ssize_t length = PyLong_AsSsize_t(place[1]);
  return PyDict_Check(place[0]) ? has_items(place[0], place + 2, length)
                                : has_members(place[0], Items(place + 2, length));
}

bool entry_holds(PyObject** place) {
  PyObject* value = PyDict_GetItem(place[0], place[1]);
  return (value != nullptr ? value : place[0]) == place[2];
}

bool gives_again(nb::handle read, nb::handle old) {
  const nb::object now = read();
  PyObject* value = old.ptr();
  const bool is_plain =
      PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
  return is_plain ? is_same_value(now, old) : now.is(old);
}

bool object_holds(PyObject** place) {
  Fingerprint unused;
  return has_identity(place[0], place[1], place[2], unused);
}

nb::object new_fingerprint() { return nb::cast(Fingerprint()); }

bool is_watch_unchanged(const nb::tuple& watched) {
  const auto list = [&](size_t position) { return nb::cast<nb::list>(watched[position]); };
  return is_unchanged(list(0), list(1), list(2), list(3), nb::cast<Fingerprint*>(watched[4]));
}

void bind_watching(nb::module_& module) {
  const nb::class_<Fingerprint> fingerprint_class(module, "Fingerprint");
  module.def("is_unchanged", is_unchanged, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("attributes_of", attributes_of, nb::arg().none());
}

}  // namespace fusee
