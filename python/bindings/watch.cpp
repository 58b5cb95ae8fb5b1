#include "watch.h"

#include "watching.h"

namespace nb = nanobind;

namespace fusee {
namespace {

template <class... Items>
void append(nb::list& list, const Items&... items) {
  (list.append(items), ...);
}

PyObject** place_in(const nb::list& list, size_t position) { return PySequence_Fast_ITEMS(list.ptr()) + position; }

std::pair<nb::object, nb::object> identity_of(nb::handle value) {
  if (PyFunction_Check(value.ptr())) return {value.attr("__code__"), value.attr("__defaults__")};
  if (PyType_Check(value.ptr())) return {value.attr("__mro__"), nb::none()};
  return {nb::borrow(value.type()), attributes_of(value)};
}

int traverse_watch(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Watch>(self)->traverse(visit, arg) : 0;
}

}  // namespace

/// Says, for the places that `watching.cpp` finds changed, what they held, what they hold, and how to store to them.
class Watch::Changes {
 public:
  explicit Changes(const Watch& watch) : watch_(watch) {}

  nb::list find() {
    const nb::list& whole = watch_.whole_;
    for (size_t at = 0, count = 0; at < whole.size(); at += 2 + count) {
      count = nb::cast<size_t>(whole[at + 1]) * (PyDict_Check(*place_in(whole, at)) ? 2 : 1);
      if (container_holds(place_in(whole, at))) continue;
      in_container(whole[at], checked(PyList_GetSlice(whole.ptr(), Py_ssize_t(at + 2), Py_ssize_t(at + 2 + count))));
    }
    for (size_t at = 0; at < watch_.entries_.size(); at += 3) {
      PyObject** place = place_in(watch_.entries_, at);
      if (entry_holds(place)) continue;
      const nb::handle old = place[2] == place[0] ? watch_.absent.ptr() : place[2];
      of_item(place[0], place[1], old, item_or(place[0], place[1], watch_.absent));
    }
    for (size_t at = 0; at < watch_.objects_.size(); at += 3)
      if (PyObject** place = place_in(watch_.objects_, at); !object_holds(place)) of_object(place[0], place[1]);
    for (size_t at = 0; at < watch_.probes_.size(); at += 2) {
      const nb::object read = watch_.probes_[at], old = watch_.probes_[at + 1];
      if (!gives_again(read, old)) add(path_of(read), old, read(), item_or(watch_.stores_, id_of(read), Py_None));
    }
    return found_;
  }

 private:
  nb::object path_of(nb::handle watched) const { return watch_.paths_[id_of(watched)]; }

  /// A patch of Fusee's own is no change.
  void add(nb::handle path, nb::handle old, nb::handle now, nb::handle store) {
    if (now.is(old) || !unpatched_(now).is(old)) found_.append(change_(path, old, now, store));
  }

  void of_item(nb::handle container, nb::handle key, nb::handle old, nb::handle now) {
    const bool is_name = PyUnicode_Check(key.ptr()) && PyUnicode_IsIdentifier(key.ptr()) == 1;
    const nb::object path = path_of(container);
    add(is_name ? text_of("%S.%S", path, key) : text_of("an item of %S", path), old, now,
        partial_(container.attr("__setitem__"), key));
  }

  void of_object(nb::handle value, nb::handle old) {
    if (!PyCell_Check(value.ptr())) return add(path_of(value), old, identity_of(value).first, Py_None);
    add(path_of(value), old, watch_.contents_of(value),
        partial_(imported("builtins", "setattr"), value, "cell_contents"));
  }

  /// These two return whether some item accounts for the change.
  bool in_dict(nb::handle dict, nb::handle old) {
    nb::dict before;
    for (size_t at = 0; at < nb::len(old); at += 2) before[old[at]] = old[at + 1];
    const nb::object keys = checked(PyDict_Copy(before.ptr()));
    for (const nb::handle key : checked(PyDict_Keys(dict.ptr()))) keys[key] = nb::none();
    bool has_any = false;
    for (const nb::handle key : keys) {
      const nb::object was = item_or(before, key, watch_.absent), now = item_or(dict, key, watch_.absent);
      // The dict itself stands for a value that is not watched.
      if (was.is(now) || (was.is(dict) && !now.is(watch_.absent))) continue;
      of_item(dict, key, was, now);
      has_any = true;
    }
    return has_any;
  }

  bool in_sequence(nb::handle container, nb::handle old) {
    const nb::object sequences = nb::make_tuple(imported("builtins", "list"), imported("collections", "deque"));
    if (!derives_from(container.type(), sequences) || nb::len(container) != nb::len(old)) return false;
    const nb::list now(container);
    bool has_any = false;
    for (size_t at = 0; at < now.size(); ++at) {
      if (nb::object(old[at]).is(now[at])) continue;
      of_item(container, nb::int_(at), old[at], now[at]);
      has_any = true;
    }
    return has_any;
  }

  void in_container(nb::handle container, nb::handle old) {
    if (PyDict_Check(container.ptr()) ? in_dict(container, old) : in_sequence(container, old)) return;
    const auto refill = [set = nb::borrow(container)](nb::handle members) {
      set.attr("clear")();
      set.attr("update")(members);
    };
    add(path_of(container), old, container, PySet_Check(container.ptr()) ? nb::cpp_function(refill) : nb::none());
  }

  const Watch& watch_;
  const nb::object change_ = imported("fusee._direct.watch", "Change"), partial_ = imported("functools", "partial"),
                   unpatched_ = imported("fusee._aten.padded_encoder", "unpatched");
  nb::list found_;
};

void Watch::items(nb::handle path, nb::handle dict) {
  paths_[id_of(dict)] = path;
  append(whole_, dict, PyDict_GET_SIZE(dict.ptr()));
  for (const auto [key, value] : nb::borrow<nb::dict>(dict)) append(whole_, key, value);
  // Its order is kept apart from the dict's.
  if (PyODict_Check(dict.ptr()) && PyDict_GET_SIZE(dict.ptr()) > 1)
    members(path, imported("collections", "OrderedDict").attr("keys")(dict));
}

std::vector<std::pair<nb::object, size_t>> Watch::keys(nb::handle path, nb::handle dict) {
  paths_[id_of(dict)] = path;
  append(whole_, dict, PyDict_GET_SIZE(dict.ptr()));
  std::vector<std::pair<nb::object, size_t>> places;
  for (const auto [key, value] : nb::borrow<nb::dict>(dict)) {
    append(whole_, key, dict);
    places.emplace_back(nb::borrow(key), whole_.size() - 1);
  }
  return places;
}

void Watch::set_value(size_t place, nb::handle value) { whole_[place] = value; }

nb::list Watch::members(nb::handle path, nb::handle container) {
  paths_[id_of(container)] = path;
  PyObject* source = container.ptr();
  auto members = nb::borrow<nb::list>(
      checked(PyList_Check(source) ? PyList_GetSlice(source, 0, PY_SSIZE_T_MAX) : PySequence_List(source)));
  append(whole_, container, members.size());
  whole_.extend(members);
  return members;
}

nb::object Watch::entry(nb::handle path, nb::handle dict, nb::handle key) {
  if (!paths_.contains(id_of(dict))) paths_[id_of(dict)] = path;
  nb::object value = item_or(dict, key, absent);
  append(entries_, dict, key, value.is(absent) ? dict : nb::handle(value));
  return value;
}

void Watch::identity(nb::handle path, nb::handle value) {
  paths_[id_of(value)] = path;
  const auto [first, second] = identity_of(value);
  append(objects_, value, first, second);
}

nb::object Watch::probe(nb::handle path, nb::handle read, nb::handle store) {
  nb::object value = read();
  paths_[id_of(read)] = path;
  if (!store.is_none()) stores_[id_of(read)] = store;
  append(probes_, read, value);
  return value;
}

nb::object Watch::cell(nb::handle path, nb::handle cell) {
  paths_[id_of(cell)] = path;
  nb::object value = contents_of(cell);
  append(objects_, cell, value, absent);
  return value;
}

nb::object Watch::contents_of(nb::handle cell) const {
  PyObject* contents = PyCell_GET(cell.ptr());
  return contents != nullptr ? nb::borrow(contents) : absent;
}

nb::tuple Watch::as_arguments() const { return nb::make_tuple(whole_, entries_, objects_, probes_, new_fingerprint()); }

nb::list Watch::changes() const { return Changes(*this).find(); }

int Watch::traverse(visitproc visit, void* arg) const {
  for (const nb::handle held : std::initializer_list<nb::handle>{whole_, entries_, objects_, probes_, paths_, stores_})
    Py_VISIT(held.ptr());
  return 0;
}

void bind_watch(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_watch)}, {0, nullptr}};
  nb::class_<Watch>(module, "Watch", nb::type_slots(slots))
      .def("items", &Watch::items)
      .def("members", &Watch::members)
      .def("probe", &Watch::probe, nb::arg(), nb::arg(), nb::arg("store") = nb::none())
      .def("as_arguments", &Watch::as_arguments)
      .def("changes", &Watch::changes);
}

}  // namespace fusee
