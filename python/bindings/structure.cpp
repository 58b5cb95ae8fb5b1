#include "structure.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "core/error.h"
#include "core/join.h"
#include "format/description.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// In the order of `Tree::Kind`.
constexpr std::string_view kind_names[] = {"tensor", "number", "constant", "tuple", "list", "dict", "namedtuple"};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw nb::type_error(fmt::format(message, std::forward<Args>(args)...).c_str());
}

std::string repr_of(nb::handle object) { return nb::cast<std::string>(nb::repr(object)); }
std::string text_of(nb::handle object) { return nb::cast<std::string>(nb::str(object)); }
std::string listed(const nb::list& keys) { return keys.size() == 0 ? "none" : join(keys, text_of); }

bool is_mapping(nb::handle value) {
  return nb::isinstance<nb::dict>(value) ||
         nb::isinstance(value, nb::module_::import_("collections.abc").attr("Mapping"));
}

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  std::ranges::transform(ports, std::back_inserter(names), &Port::name);
  return names;
}

}  // namespace

Structure::Structure(const Interface& interface) : input_count_(interface.inputs.size()) {
  const nb::object root = nb::module_::import_("json").attr("loads")(interface.structure);
  arguments_ = parse(root["arguments"], "", names_of(interface.inputs));
  results_ = parse(root["results"], "", names_of(interface.outputs));
  const std::vector<Tree>& items = arguments_.items;
  // The file does not know where `forward` has the arguments that were exported as keywords.
  positional_ = items.size() == 1 ? 1 : std::min(nb::cast<size_t>(root["positional"]), items.size());
  is_flat_ = positional_ >= input_count_;
  for (size_t i = 0; is_flat_ && i < input_count_; ++i)
    is_flat_ = items[i].kind == Tree::Kind::tensor && items[i].port == i;
}

Structure::Tree Structure::parse(nb::handle node, std::string path, const std::vector<std::string>& ports) {
  using enum Tree::Kind;
  const std::string kind = text_of(node["kind"]);
  if (kind == "float") return {constant, std::move(path), 0, nb::float_(nb::object(node["value"]))};
  const auto* found = std::ranges::find(kind_names, kind);
  require<BadFile>(found != std::end(kind_names), "fusee: the file's structure has a node of the kind '{}'.", kind);
  Tree tree{static_cast<Tree::Kind>(found - kind_names), std::move(path)};
  if (tree.kind == constant) tree.value = node["value"];
  if (tree.kind == tensor || tree.kind == number) {
    tree.port = std::ranges::find(ports, text_of(node["name"])) - ports.begin();
    require<BadFile>(tree.port < ports.size(), "fusee: the file's structure names an input or output that it lacks.");
  }
  if (tree.kind <= constant) return tree;
  for (const nb::handle item : nb::list(nb::object(node["items"]))) {
    const size_t position = tree.items.size();
    const nb::object key = tree.kind >= dict ? nb::object(node["keys"][position]) : nb::int_(position);
    tree.keys.append(key);
    tree.items.push_back(parse(item, tree.path.empty() ? text_of(key) : tree.path + '.' + text_of(key), ports));
  }
  if (tree.kind == dict) tree.value = nb::module_::import_("fusee._files.results").attr("Results");
  if (tree.kind == namedtuple)
    tree.value = nb::module_::import_("collections").attr("namedtuple")("Results", tree.keys, nb::arg("rename") = true);
  return tree;
}

nb::tuple Structure::inputs_of(const nb::tuple& args, const nb::dict& kwargs) const {
  // A tokeniser's result stands for keywords.
  const bool takes_tensor_first = !arguments_.items.empty() && arguments_.items[0].kind == Tree::Kind::tensor;
  if (takes_tensor_first && args.size() == 1 && kwargs.size() == 0 &&
      PyType_HasFeature(Py_TYPE(args[0].ptr()), Py_TPFLAGS_MAPPING) != 0)
    return inputs_of(nb::tuple(), nb::cast<nb::dict>(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(args[0])));
  if (is_flat_ && args.size() == input_count_ && kwargs.size() == 0) return args;
  if (args.size() > positional_)
    refuse("fusee: the model was exported with {} arguments by position, but got {}. Its arguments are {}.",
           positional_, args.size(), listed(arguments_.keys));
  nb::list inputs;
  for (size_t i = 0; i < input_count_; ++i) inputs.append(nb::ellipsis());
  for (size_t i = 0; i < args.size(); ++i) {
    const nb::object name = arguments_.keys[i];
    if (kwargs.contains(name)) refuse("fusee: the argument {} is given twice.", repr_of(name));
    collect(arguments_.items[i], args[i], inputs);
  }
  for (const auto [name, value] : kwargs) collect_item(arguments_, name, value, inputs);
  return nb::tuple(inputs);
}

void Structure::collect(const Tree& tree, nb::handle value, nb::list& inputs) {
  if (tree.kind == Tree::Kind::tensor) {
    inputs[tree.port] = value;
  } else if (tree.kind == Tree::Kind::number) {
    const nb::object integer = PyIndex_Check(value.ptr()) != 0 ? nb::steal(PyNumber_Index(value.ptr())) : nb::object();
    PyErr_Clear();
    if (int64_t unused = 0; !integer.is_valid() || !nb::try_cast(integer, unused))
      refuse("fusee: input '{}' must be an integer of 64 bits, not {}.", tree.path, repr_of(value));
    inputs[tree.port] = integer;
  } else if (tree.kind == Tree::Kind::constant) {
    // Unlike `==`, this tells 1 from True, and takes NaN for itself.
    if (!value.is(tree.value) && repr_of(value) != repr_of(tree.value))
      fail<BadInput>("fusee: the argument '{}' was {} when the model was exported, and cannot change.", tree.path,
                     repr_of(tree.value));
  } else {
    collect_items(tree, value, inputs);
  }
}

void Structure::collect_items(const Tree& tree, nb::handle value, nb::list& inputs) {
  const bool is_dict = tree.kind == Tree::Kind::dict;
  if (is_dict && is_mapping(value)) {
    for (const nb::handle item : value.attr("items")()) collect_item(tree, item[0], item[1], inputs);
    return;
  }
  bool fits = is_dict || ((nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value)) &&
                          nb::len(value) == tree.items.size());
  // A dataclass is stored as a dict of its fields.
  for (const nb::handle key : tree.keys) fits = fits && (!is_dict || nb::hasattr(value, nb::str(key)));
  if (!fits)
    refuse("fusee: the argument '{}' must be a {} of {} items, as when exported.", tree.path,
           kind_names[static_cast<size_t>(tree.kind)], tree.items.size());
  for (size_t i = 0; i < tree.items.size(); ++i)
    collect(tree.items[i], is_dict ? nb::getattr(value, tree.keys[i]) : nb::object(value[i]), inputs);
}

void Structure::collect_item(const Tree& tree, nb::handle key, nb::handle value, nb::list& inputs) {
  for (size_t i = 0; i < tree.items.size(); ++i)
    if (key.equal(tree.keys[i])) return collect(tree.items[i], value, inputs);
  refuse("fusee: {} {}. It has {}.",
         tree.path.empty() ? "the model has no input" : fmt::format("the argument '{}' has no key", tree.path),
         repr_of(key), listed(tree.keys));
}

nb::object Structure::assemble(const Tree& tree, const nb::list& outputs) {
  using enum Tree::Kind;
  if (tree.kind == tensor) return outputs[tree.port];
  if (tree.kind == number) return outputs[tree.port].attr("item")();
  if (tree.kind == constant) return tree.value;
  nb::list items;
  for (const Tree& item : tree.items) items.append(assemble(item, outputs));
  if (tree.kind == list) return items;
  if (tree.kind == tuple) return nb::tuple(items);
  if (tree.kind == namedtuple) return tree.value(*items);
  const nb::object results = tree.value();
  for (size_t i = 0; i < items.size(); ++i) results[tree.keys[i]] = items[i];
  return results;
}

}  // namespace fusee
