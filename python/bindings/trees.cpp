#include "trees.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/function_ref.h"
#include "torch_objects.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using python::is_tensor;
using Kind = Tree::Kind;

/// Far beyond real use; an object that holds itself gets there at once.
constexpr size_t deepest = 100;
/// Where the model's objects follow a call's three parts, for the paths of a result.
constexpr int held_objects = 3;

const char* name_of_class(nb::handle value) { return Py_TYPE(value.ptr())->tp_name; }
nb::object joined(nb::handle path, nb::handle key) { return path + nb::make_tuple(key); }
nb::object items_of(nb::handle container) {
  return PyDict_Check(container.ptr()) ? nb::borrow(container) : container.attr("__dict__");
}
bool is_record(nb::handle value) {
  return PyDict_Check(value.ptr()) && nb::hasattr(value.type(), "__dataclass_fields__");
}

/// In a path, `...` is the way to a dict's own `__dict__`.
nb::object follow(nb::handle start, nb::handle path) {
  nb::object value = nb::borrow(start);
  for (const nb::handle key : path) {
    const bool is_indexed = PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
    value = key.is(Py_Ellipsis) ? nb::object(value.attr("__dict__"))
                                : nb::object((is_indexed ? value : items_of(value))[key]);
  }
  return value;
}

void add_nodes(nb::handle path, nb::handle node, nb::list& found) {
  found.append(nb::make_tuple(path, node));
  const Tree tree(node);
  for (size_t i = 0; i < tree.children.size(); ++i) {
    nb::object key = nb::int_(i);
    if (tree.kind != Kind::sequence)
      key = i < nb::len(tree.facts) ? nb::object(tree.facts[i]) : nb::borrow(Py_Ellipsis);
    add_nodes(joined(path, key), tree.children[i], found);
  }
}

/// Makes a value's tree. Throws Unsupported for what could change unseen by the tree.
class Describer {
 public:
  /// Is asked about each new node first, with its path. Gives a tree, or None.
  using AsLeaf = FunctionRef<nb::object(nb::handle path, nb::handle value)>;

  Describer(AsLeaf as_leaf, bool leaves_unread) : as_leaf_(as_leaf), leaves_unread_(leaves_unread) {}

  static nb::object node(Kind kind, nb::handle type, nb::handle facts = Py_None, const nb::list& children = {}) {
    const nb::module_ trees = nb::module_::import_("fusee._direct.trees");
    return trees.attr("Tree")(trees.attr("Kind")(static_cast<int>(kind)), type, facts, nb::tuple(children));
  }
  static nb::handle any_class() { return &PyBaseObject_Type; }

  nb::object visit(nb::handle path, nb::handle value, bool is_attribute = false) {
    if (is_attribute && leaves_unread_ && !has_tree(value)) return node(Kind::unread, any_class());
    if (const auto found = numbers_.find(value.ptr()); found != numbers_.end())
      return node(Kind::repeated, any_class(), nb::int_(found->second));
    nb::object tree = as_leaf_(path, value);
    if (tree.is_none()) tree = describe(path, value);
    if (Tree(tree).has_identity()) numbers_.emplace(value.ptr(), numbers_.size());
    return tree;
  }

 private:
  /// An object may have one, whatever its own attributes hold.
  bool has_tree(nb::handle value) const try {
    const auto as_leaf = [&](nb::handle, nb::handle inner) {
      return is_tensor(inner) || is_plain_object(inner) ? node(Kind::tensor, any_class()) : nb::none();
    };
    Describer(as_leaf, false).visit(nb::tuple(), value);
    return true;
  } catch (const Unsupported&) {
    return false;
  }

  /// A snapshot watches the state of those that have any: classes, functions and the members of enumerations.
  bool is_constant(nb::handle value) const {
    if (PyType_Check(value.ptr()) || derives_from(value.type(), enumeration_)) return true;
    if (PyFunction_Check(value.ptr())) return !is_true(value.attr("__closure__"));
    return derives_from(value.type(), values_) && !nb::hasattr(value, "__dict__");
  }

  /// Whether `__dict__` is all that it holds.
  bool is_plain_object(nb::handle value) const {
    if (value.type().is(namespace_)) return true;
    if (!nb::object(value.type().attr("__new__")).is(any_class().attr("__new__"))) return false;
    for (const nb::handle base : value.type().attr("__mro__"))
      if (is_true(base.attr("__dict__").attr("get")("__slots__"))) return false;
    return nb::hasattr(value, "__dict__");
  }

  nb::object describe(nb::handle path, nb::handle value) {
    PyObject* object = value.ptr();
    const nb::handle type = value.type();
    if (is_constant(value)) return node(Kind::constant, type, value);
    require<Unsupported>(nb::len(path) <= deepest,
                         "its arguments or results are nested more than {} deep, or hold themselves", deepest);
    nb::list children;
    if (PyList_CheckExact(object) || (PyTuple_Check(object) && !is_true(nb::getattr(value, "__dict__", nb::none())))) {
      for (const nb::handle item : value) children.append(visit(joined(path, nb::int_(children.size())), item));
      return node(Kind::sequence, type, Py_None, children);
    }
    const bool is_mapping = is_record(value) || PyDict_CheckExact(object) || PyODict_CheckExact(object);
    // A finalizer would run for each copy that tracing makes.
    if (!(is_mapping || is_plain_object(value)) || nb::hasattr(type, "__del__"))
      fail<Unsupported>("it takes or returns a {}", nb::str(type.attr("__name__")).c_str());
    const nb::object items = is_mapping ? nb::borrow(value) : value.attr("__dict__");
    const nb::tuple keys(items);
    for (const nb::handle key : keys)
      for (const nb::handle part : PyTuple_CheckExact(key.ptr()) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key))
        require<Unsupported>(is_constant(part), "it takes or returns a dict whose keys are objects");
    for (const nb::handle pair : items.attr("items")())
      children.append(visit(joined(path, pair[0]), pair[1], !is_mapping));
    if (is_record(value)) children.append(visit(joined(path, Py_Ellipsis), value.attr("__dict__")));
    return node(is_mapping ? Kind::mapping : Kind::object, type, keys, children);
  }

  AsLeaf as_leaf_;
  bool leaves_unread_;
  /// Of the nodes with an identity, in the order in which they end.
  std::unordered_map<PyObject*, size_t> numbers_;
  const nb::object values_ = imported("fusee._direct.trees", "VALUES"), enumeration_ = imported("enum", "Enum"),
                   namespace_ = imported("types", "SimpleNamespace");
};

/// Makes a value from its tree. It runs no code of the classes', which has had its effect on the children already.
class Builder {
 public:
  /// The paths of the nodes of the kind `argument` start at `arguments`.
  Builder(nb::handle leaves, nb::handle arguments) : leaves_(nb::iter(leaves)), arguments_(arguments) {}

  nb::object build(nb::handle node) {
    const Tree tree(node);
    if (tree.kind == Kind::constant) return tree.facts;
    if (tree.kind == Kind::unread) return Describer::any_class()();
    if (tree.kind == Kind::argument) return follow(arguments_, tree.facts);
    if (tree.kind == Kind::repeated) return made_.at(nb::cast<size_t>(tree.facts));
    if (tree.kind == Kind::number) return next_leaf();
    nb::object value = tree.kind == Kind::tensor ? next_leaf() : container(tree);
    if (!PyTuple_Check(value.ptr())) made_.push_back(value);
    return value;
  }

 private:
  nb::object next_leaf() {
    PyObject* leaf = PyIter_Next(leaves_.ptr());
    require(leaf != nullptr || PyErr_Occurred() != nullptr, "a tree has more leaves than it was given");
    return checked(leaf);
  }

  nb::object container(const Tree& tree) {
    const nb::object& type = tree.type;
    nb::list children;
    for (const nb::handle child : tree.children) children.append(build(child));
    if (tree.kind == Kind::sequence) {
      const bool is_written_in_c = nb::getattr(type.attr("__new__"), "__self__", nb::none()).is(type);
      return is_written_in_c ? type(children) : nb::handle(&PyTuple_Type).attr("__new__")(type, children);
    }
    nb::dict items;
    for (size_t i = 0; i < nb::len(tree.facts); ++i) items[tree.facts[i]] = children[i];
    if (tree.has_attributes()) {
      const nb::handle base = derives_from(type, &PyODict_Type) ? &PyODict_Type : &PyDict_Type;
      nb::object record = base.attr("__new__")(type);
      for (const auto [key, item] : items) base.attr("__setitem__")(record, key, item);
      if (PyObject_GenericSetDict(record.ptr(), children[items.size()].ptr(), nullptr) != 0) throw nb::python_error();
      return record;
    }
    if (tree.kind == Kind::mapping) return type(items);
    // Only a SimpleNamespace has a `__new__` of its own.
    nb::object made = type.attr("__new__")(type);
    made.attr("__dict__").attr("update")(items);
    return made;
  }

  nb::object leaves_;
  nb::handle arguments_;
  std::vector<nb::object> made_;
};

std::vector<nb::object> members_of(nb::handle container) {
  std::vector<nb::object> members;
  const bool is_list = PyList_Check(container.ptr());
  for (const nb::handle item : is_list ? nb::borrow(container) : items_of(container).attr("items")()) {
    if (is_list) members.push_back(nb::borrow(item));
    if (!is_list) members.insert(members.end(), {nb::object(item[0]), nb::object(item[1])});
  }
  return members;
}

/// Does to a call's containers what the trace did to its own.
void repeat_changes(nb::handle call, const nb::list& changed, const nb::list& contents) {
  std::vector<nb::object> containers;
  for (const nb::handle path : changed) containers.push_back(follow(call, path));
  for (size_t i = 0; i < containers.size(); ++i) {
    const bool is_list = PyList_Check(containers[i].ptr());
    const nb::object target = is_list ? containers[i] : items_of(containers[i]);
    target.attr("clear")();
    target.attr(is_list ? "extend" : "update")(contents[i]);
  }
}

void add_tensors(nb::handle value, nb::list& found) {
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))
    for (const nb::handle item : value) add_tensors(item, found);
  if (is_tensor(value)) found.append(value);
}

/// Keeps the nesting of lists, tuples and dicts.
nb::object map_operands(nb::handle function, nb::handle value) {
  if (PyDict_CheckExact(value.ptr())) {
    nb::dict mapped;
    for (const auto [name, item] : nb::borrow<nb::dict>(value)) mapped[name] = map_operands(function, item);
    return mapped;
  }
  const bool is_list = PyList_CheckExact(value.ptr());
  if (!is_list && !PyTuple_CheckExact(value.ptr()) && !value.type().is(python::torch().size)) return function(value);
  nb::list mapped;
  for (const nb::handle item : value) mapped.append(map_operands(function, item));
  return is_list ? nb::object(mapped) : nb::tuple(mapped);
}

}  // namespace

Tree::Tree(nb::handle node)
    : kind(static_cast<Kind>(PyLong_AsLong(nb::object(node[0]).ptr()))),
      type(node[1]),
      facts(node[2]),
      children(nb::object(node[3])) {}

bool Tree::has_identity() const {
  return kind >= Kind::tensor && kind <= Kind::object && !derives_from(type, &PyTuple_Type);
}

nb::list walk(nb::handle tree) {
  nb::list found;
  add_nodes(nb::tuple(), tree, found);
  return found;
}

nb::list tensors_in(nb::handle value) {
  nb::list found;
  add_tensors(value, found);
  return found;
}

Outcome::Outcome(nb::handle call, nb::handle arguments) {
  for (const nb::handle pair : walk(arguments)) {
    if (const Tree node(pair[1]); !node.has_identity() || node.kind == Kind::tensor) continue;
    const nb::object container = follow(call, pair[0]);
    containers.append(container);
    before_.emplace_back(pair[0], members_of(container));
  }
}

void Outcome::finish(nb::handle result, const nb::dict& held) {
  nb::list whole;
  whole.append(result);
  std::unordered_map<PyObject*, nb::object> paths;
  for (size_t i = 0; i < before_.size(); ++i) {
    const auto& [path, members] = before_[i];
    const nb::object container = containers[i];
    paths[container.ptr()] = path;
    if (std::ranges::equal(members, members_of(container), {}, &nb::object::ptr, &nb::object::ptr)) continue;
    require<Unsupported>(!is_record(container), "it changes a {} among its arguments", name_of_class(container));
    changed.append(path);
    const bool is_list = PyList_Check(container.ptr());
    whole.append(nb::handle(is_list ? &PyList_Type : &PyDict_Type)(is_list ? container : items_of(container)));
  }
  const nb::object symbolic = imported("torch.types", "py_sym_types");
  const auto as_leaf = [&](nb::handle, nb::handle value) -> nb::object {
    if (paths.contains(value.ptr())) return Describer::node(Kind::argument, value.type(), paths[value.ptr()]);
    if (held.contains(id_of(value)) && !is_tensor(value) && !PyTuple_Check(value.ptr()))
      return Describer::node(Kind::argument, value.type(), nb::make_tuple(held_objects, held[id_of(value)]));
    if (!is_tensor(value) && !derives_from(value.type(), symbolic)) return nb::none();
    require<Unsupported>(!is_true(imported("fusee._core.dtensors", "is_dtensor")(value)), "it returns a DTensor");
    leaves.append(value);
    return Describer::node(is_tensor(value) ? Kind::tensor : Kind::number, Describer::any_class());
  };
  tree = Describer(as_leaf, false).visit(nb::tuple(), changed.size() > 0 ? nb::tuple(whole) : result);
}

void bind_trees(nb::module_& module) {
  module.attr("HELD_OBJECTS") = held_objects;
  module.def("tree_of_arguments", [](nb::handle call, const nb::callable& as_leaf) {
    return Describer([&](nb::handle path, nb::handle value) { return as_leaf(path, value); }, true)
        .visit(nb::tuple(), call);
  });
  module.def("walk_tree", walk);
  module.def(
      "build_tree",
      [](nb::handle tree, nb::handle leaves, nb::handle arguments) { return Builder(leaves, arguments).build(tree); },
      nb::arg(), nb::arg(), nb::arg("arguments") = nb::none());
  module.def("repeat_changes", repeat_changes);
  module.def("tensors_in", tensors_in, nb::arg().none());
  module.def("map_operands", map_operands, nb::arg(), nb::arg().none());
  nb::class_<Outcome>(module, "Outcome")
      .def(nb::init<nb::handle, nb::handle>())
      .def("finish", &Outcome::finish, nb::arg().none(), nb::arg())
      .def_ro("containers", &Outcome::containers)
      .def_ro("changed", &Outcome::changed)
      .def_ro("tree", &Outcome::tree)
      .def_ro("leaves", &Outcome::leaves);
}

}  // namespace fusee
