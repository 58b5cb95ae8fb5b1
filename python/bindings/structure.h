#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

namespace fusee {

struct Interface;

/// How a `.fusee` file's inputs and outputs nest in Python. docs/format.md describes the nodes. It needs the GIL.
class Structure {
 public:
  explicit Structure(const Interface& interface);

  /// A value for each of the file's inputs, or `...` if the call lacks it.
  nanobind::tuple inputs_of(const nanobind::tuple& args, const nanobind::dict& kwargs) const;
  /// What `forward` returns, from a value for each of the file's outputs.
  nanobind::object results_from(const nanobind::list& outputs) const { return assemble(results_, outputs); }

 private:
  struct Tree {
    enum class Kind : uint8_t { tensor, number, constant, tuple, list, dict, namedtuple };

    Kind kind = Kind::constant;
    /// For messages: the keys that lead to it, joined by dots.
    std::string path;
    /// The position of a tensor or a number among the inputs or the outputs.
    size_t port = 0;
    /// A constant's value, or the class of a dict or a named tuple among the results.
    nanobind::object value;
    nanobind::list keys;
    std::vector<Tree> items;
  };

  static Tree parse(nanobind::handle node, std::string path, const std::vector<std::string>& ports);
  static nanobind::object assemble(const Tree& tree, const nanobind::list& outputs);
  static void collect(const Tree& tree, nanobind::handle value, nanobind::list& inputs);
  static void collect_items(const Tree& tree, nanobind::handle value, nanobind::list& inputs);
  static void collect_item(const Tree& tree, nanobind::handle key, nanobind::handle value, nanobind::list& inputs);

  Tree arguments_;
  Tree results_;
  size_t input_count_ = 0;
  /// How many arguments may be given by position.
  size_t positional_ = 0;
  /// Whether those are the file's inputs as they stand.
  bool is_flat_ = false;
};

}  // namespace fusee
