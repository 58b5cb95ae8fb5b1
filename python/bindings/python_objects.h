// Small steps on Python's objects, for the code that follows a model's call under `fusee.compile`.
#pragma once

#include <nanobind/nanobind.h>

namespace fusee {

/// Takes the result of a function of Python's C interface, which is null after an error.
inline nanobind::object checked(PyObject* result) {
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

/// Python's text, in which `%S` stands for `str` of the next object, and `%R` for its `repr`.
template <class... Objects>
nanobind::object text_of(const char* format, const Objects&... objects) {
  return checked(PyUnicode_FromFormat(format, nanobind::handle(objects).ptr()...));
}

inline nanobind::object imported(const char* module, const char* name) {
  return nanobind::module_::import_(module).attr(name);
}

inline nanobind::object id_of(nanobind::handle object) { return checked(PyLong_FromVoidPtr(object.ptr())); }

/// Python's answer to a question, as `if` takes it.
inline bool is_true(nanobind::handle answer) {
  const int truth = PyObject_IsTrue(answer.ptr());
  if (truth < 0) throw nanobind::python_error();
  return truth != 0;
}

inline bool is_in(nanobind::handle item, nanobind::handle container) {
  const int found = PySequence_Contains(container.ptr(), item.ptr());
  if (found < 0) throw nanobind::python_error();
  return found != 0;
}

inline bool is_text(nanobind::handle value, const char* ascii) {
  return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), ascii) == 0;
}

/// Unlike `issubclass`, it runs no code of the classes'. `bases` is a class or a tuple of classes.
inline bool derives_from(nanobind::handle kind, nanobind::handle bases) {
  if (!PyTuple_Check(bases.ptr()))
    return PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(kind.ptr()), reinterpret_cast<PyTypeObject*>(bases.ptr()));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(bases.ptr()); ++i)
    if (derives_from(kind, PyTuple_GET_ITEM(bases.ptr(), i))) return true;
  return false;
}

/// `dict.get`, whatever the dict's class.
inline nanobind::object item_or(nanobind::handle dict, nanobind::handle key, nanobind::handle otherwise) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw nanobind::python_error();
  return nanobind::borrow(value != nullptr ? nanobind::handle(value) : otherwise);
}

}  // namespace fusee
