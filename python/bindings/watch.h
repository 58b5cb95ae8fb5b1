// Remembers what Python objects hold, so that `watching.cpp` can tell before each call that they still hold it.
#pragma once

#include <vector>

#include "python_objects.h"

namespace fusee {

/// Each method that takes a `path` starts to watch a place. The path names it if it changes.
class Watch {
 public:
  void items(nanobind::handle path, nanobind::handle dict);
  /// Watches none of the values yet. Gives each key with the place that `set_value` takes.
  std::vector<std::pair<nanobind::object, size_t>> keys(nanobind::handle path, nanobind::handle dict);
  void set_value(size_t place, nanobind::handle value);
  nanobind::list members(nanobind::handle path, nanobind::handle container);
  nanobind::object entry(nanobind::handle path, nanobind::handle dict, nanobind::handle key);
  /// Of a function's code and defaults, of a class's bases, or of any other object's class and dict.
  void identity(nanobind::handle path, nanobind::handle value);
  /// For state that takes a call to read. It has to give the same object again, or an equal number or string.
  nanobind::object probe(nanobind::handle path, nanobind::handle read, nanobind::handle store = Py_None);
  nanobind::object cell(nanobind::handle path, nanobind::handle cell);

  /// For `is_unchanged`. Nothing may be added afterwards.
  nanobind::tuple as_arguments() const;
  /// A `Change` for each place that holds something else now.
  nanobind::list changes() const;

  /// For Python's collector, since a model may lead back to its own watch.
  int traverse(visitproc visit, void* arg) const;

  /// Stands for a key, a slot or a cell that holds nothing.
  const nanobind::object absent = imported("fusee._direct.watch", "ABSENT");

 private:
  class Changes;

  nanobind::object contents_of(nanobind::handle cell) const;

  /// As `is_unchanged` takes them.
  nanobind::list whole_, entries_, objects_, probes_;
  /// By the `id` of what is watched.
  nanobind::dict paths_, stores_;
};

void bind_watch(nanobind::module_& module);
void bind_snapshot(nanobind::module_& module);

}  // namespace fusee
