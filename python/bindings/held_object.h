#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "gil.h"

namespace fusee {

/// A reference to a Python object that any thread may copy and drop, without the GIL.
inline std::shared_ptr<void> hold(nanobind::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            if (!nanobind::is_alive()) return;
            const WithGil locked;
            Py_DECREF(held);
          }};
}

inline nanobind::handle held(const std::shared_ptr<void>& object) { return static_cast<PyObject*>(object.get()); }

}  // namespace fusee
