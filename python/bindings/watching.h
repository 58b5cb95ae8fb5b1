// Looks at Python objects without running the code of their classes.
#pragma once

#include <nanobind/nanobind.h>

namespace fusee {

/// Whether two constants are of one type and equal. Floats have to have the same bits.
bool is_same_value(nanobind::handle a, nanobind::handle b);

/// The object's `__dict__`, or None.
nanobind::object attributes_of(nanobind::handle object);

// Each of these tests one place, which begins at `place` in one of the lists that `is_unchanged` takes.
bool container_holds(PyObject** place);
bool entry_holds(PyObject** place);
bool object_holds(PyObject** place);
bool gives_again(nanobind::handle read, nanobind::handle old);

/// For `is_unchanged`, which keeps in it what makes later checks quick.
nanobind::object new_fingerprint();

/// Whether the places of a `Watch`, as its `as_arguments` gives them, still hold what they did.
bool is_watch_unchanged(const nanobind::tuple& watched);

}  // namespace fusee
