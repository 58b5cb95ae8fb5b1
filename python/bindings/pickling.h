#pragma once

#include <nanobind/nanobind.h>

#include <tuple>
#include <type_traits>

namespace fusee::python {

/// Lets the cache pickle a struct whose `fields()` ties all of its members.
template <class Struct>
nanobind::class_<Struct> picklable(nanobind::class_<Struct> bound) {
  namespace nb = nanobind;
  bound.def("__getstate__", [](Struct& object) {
    return std::apply([](const auto&... fields) { return nb::make_tuple<nb::rv_policy::copy>(fields...); },
                      object.fields());
  });
  bound.def("__setstate__", [](Struct* place, const nb::tuple& state) {
    Struct object;
    size_t next = 0;
    std::apply([&]<class... Fields>(Fields&... fields) { ((fields = nb::cast<Fields>(state[next++])), ...); },
               object.fields());
    new (place) Struct(std::move(object));
  });
  return bound;
}

}  // namespace fusee::python
