// The state that a model's code reads besides its arguments: attributes, classes, closures, globals and settings.
//
// A snapshot walks from the model along all that a `Reading` names. It describes each value for the cache's key, finds
// the tensors, and watches each place that could change. A value that it can neither see into nor trust is a refusal.
// `_direct/contents.py` opens the rarer objects whose state is not in their attributes.

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "watch.h"
#include "watching.h"

namespace nb = nanobind;

namespace fusee {
namespace {

constexpr size_t most_values = 2'000'000;

/// A value that an object holds.
struct Part {
  nb::object path;
  nb::object value;
};
using Parts = std::vector<Part>;

/// What an object is, and what it holds.
struct Opened {
  nb::object description;
  Parts parts;
};

void extend(Parts& parts, Parts more) { std::ranges::move(more, std::back_inserter(parts)); }

Parts parts_in(nb::handle pairs) {
  Parts parts;
  for (const nb::handle pair : pairs) parts.push_back({pair[0], pair[1]});
  return parts;
}

Opened opened_in(nb::handle pair) { return {pair[0], parts_in(pair[1])}; }

bool starts_with(nb::handle text, const char* prefix) {
  return PyUnicode_Check(text.ptr()) &&
         PyUnicode_Tailmatch(text.ptr(), nb::str(prefix).ptr(), 0, PY_SSIZE_T_MAX, -1) == 1;
}

nb::list list_of(nb::handle items) { return nb::list(items); }

nb::list sorted(nb::handle items) {
  nb::list list = list_of(items);
  list.sort();
  return list;
}

/// Python's hash and equality, for keys of the standard containers.
struct ByValue {
  size_t operator()(const nb::object& key) const { return nb::hash(key); }
  bool operator()(const nb::object& a, const nb::object& b) const { return a.is(b) || a.equal(b); }
};

template <class Value>
using Map = std::unordered_map<nb::object, Value, ByValue, ByValue>;

/// Removes a key, and gives what it had.
template <class Value>
Value take(Map<Value>& map, nb::handle key) {
  auto entry = map.extract(nb::borrow(key));
  return entry ? std::move(entry.mapped()) : Value();
}

/// The name of a module, of a class, or of any other object's class.
nb::object kind_of(nb::handle value) {
  if (PyModule_Check(value.ptr())) return text_of("module %S", value.attr("__name__"));
  const nb::handle type = PyType_Check(value.ptr()) ? value : value.type();
  return text_of("%S.%S", type.attr("__module__"), type.attr("__qualname__"));
}

/// Between two descriptions, in words. None if they are equal.
nb::object first_difference(const nb::dict& before, const nb::dict& now) {
  for (const nb::dict& either : {now, before})
    for (const auto [path, description] : either) {
      const nb::object is = item_or(now, path, nb::str("gone")), was = item_or(before, path, nb::str("not there"));
      if (!is.equal(was)) return text_of("%S is %S, but was %S", path, is, was);
    }
  return nb::none();
}

/// The tables and the rules that are written in Python.
struct Rules {
  const nb::module_ torch = nb::module_::import_("torch"), purity = nb::module_::import_("fusee._direct.purity"),
                    contents = nb::module_::import_("fusee._direct.contents"),
                    tables = nb::module_::import_("fusee._direct.snapshot"),
                    torchao = nb::module_::import_("fusee._aten.torchao"),
                    internals = nb::module_::import_("fusee._core.internals");
  const nb::object tensor = torch.attr("Tensor"), parameter = torch.attr("nn").attr("Parameter"),
                   layer = torch.attr("nn").attr("Module"), setting = tables.attr("Setting"),
                   skipped = tables.attr("SKIPPED"), unread_by_forward = tables.attr("UNREAD_BY_FORWARD"),
                   builtin_functions = tables.attr("BUILTIN_FUNCTIONS"),
                   attribute_getters = tables.attr("ATTRIBUTE_GETTERS"), plain_values = contents.attr("PLAIN_VALUES"),
                   values = imported("fusee._direct.trees", "VALUES"), deque = imported("collections", "deque"),
                   default_dict = imported("collections", "defaultdict"),
                   reflective_builtins = imported("fusee._direct.bytecode", "REFLECTIVE_BUILTINS"),
                   unpatched = imported("fusee._aten.padded_encoder", "unpatched"),
                   router = imported("fusee._direct.routing", "Router"), partial = imported("functools", "partial"),
                   getattr = imported("builtins", "getattr"), builtins = imported("builtins", "__dict__"),
                   modules = imported("sys", "modules"), environment = imported("os", "environ"),
                   field = imported("dataclasses", "Field"), enumeration = imported("enum", "Enum");

  bool is_trusted(nb::handle module) const { return is_true(purity.attr("is_trusted")(module)); }
  bool is_library(nb::handle module) const { return is_true(purity.attr("is_library")(module)); }
};

/// The `add` methods follow a reading that is still growing.
class Snapshot {
 public:
  Snapshot(const nb::dict& roots, nb::object reading)
      : reading_(std::move(reading)),
        read_attributes_(reading_.attr("attributes")),
        own_attributes_(reading_.attr("own_attributes")),
        reflected_(reading_.attr("reflected")) {
    Parts first = parts_in(roots.items());
    first.push_back({nb::str("torch.Tensor"), rules_.tensor});
    walk(std::move(first));
    for (const nb::handle chain : reading_.attr("chains")) add_chain(chain[0], nb::tuple(chain[1]));
    for (const nb::handle key : reading_.attr("variables")) add_variable(key);
    walk(parts_in(rules_.tables.attr("settings_named_in")(reading_)));
    if (is_in(nb::str("__subclasses__"), read_attributes_))
      refuse(nb::str("it asks for the subclasses of a class, which cannot be watched"));
    for (const auto [question, path] : nb::dict(reading_.attr("questions")))
      walk({{nb::borrow(path), watch_.probe(path, rules_.partial(*question))}});
  }

  void add_attributes(nb::handle names) {
    for (const nb::handle name : names) {
      walk(read(take(unread_by_name_, name)));
      Parts parts;
      for (const auto& [path, items] : modules_)
        if (is_in(name, items)) extend(parts, entry(path, items, name));
      walk(std::move(parts));
    }
  }

  void add_own_attributes(nb::handle kinds_and_names) {
    for (const nb::handle pair : kinds_and_names) {
      const auto found = unread_by_name_.find(pair[1]);
      if (found == unread_by_name_.end()) continue;
      const nb::object kind = pair[0];
      Unreads own;
      std::ranges::copy_if(found->second, std::back_inserter(own),
                           [&](const Unread* it) { return it->kind.equal(kind); });
      walk(read(own));
    }
  }

  void add_reflected(nb::handle kind) { walk(read(take(unread_by_kind_, kind))); }

  void add_code(nb::handle code) {
    for (const auto& [path, function] : take(unrun_, code)) walk(closure(path, function));
  }

  /// Of a module that it only passes through, nothing else counts.
  void add_chain(nb::object names, const nb::tuple& chain) {
    const auto path_of = [&](nb::handle space) {
      return space.is(rules_.modules) ? nb::str("sys.modules")
                                      : text_of("%S", item_or(space, nb::str("__name__"), Py_None));
    };
    if (!names.is(rules_.modules) && !is_in(chain[0], names) && is_in(chain[0], rules_.builtins)) {
      walk(entry(path_of(names), names, chain[0]));
      if (is_in(chain[0], rules_.reflective_builtins)) return;
      names = rules_.builtins;
    }
    for (size_t i = 0; i < chain.size(); ++i) {
      const nb::object value = item_or(names, chain[i], Py_None);
      const bool is_passed = PyModule_CheckExact(value.ptr()) && i + 1 < chain.size();
      Parts parts = entry(path_of(names), names, chain[i], is_passed ? Use::passed : Use::entry);
      if (!is_passed) return walk(std::move(parts));
      if (!parts.empty()) description[parts[0].path] = kind_of(value);
      names = attributes_of(value);
    }
  }

  /// Of the environment. None stands for all.
  void add_variable(nb::handle key) {
    const nb::object values = rules_.contents.attr("ENVIRONMENT");
    const nb::str path("os.environ");
    if (key.is_none()) watch_.items(path, values);
    const nb::object value = key.is_none() ? sorted(values.attr("items")()) : watch_.entry(path, values, key);
    const nb::object described = rules_.contents.attr("describe_variable")(key, value);
    description[described[0]] = described[1];
  }

  nb::list paths_of_weights() const {
    nb::list found;
    for (const auto [path, tensor] : tensors) found.append(paths[id_of(item_or(wrappers, id_of(tensor), tensor))]);
    return found;
  }

  /// For a function that is being entered: whether a library's cache has called it, to keep the result.
  bool is_cache_miss(nb::handle code) {
    const auto found = caches_.find(code.ptr());
    if (found == caches_.end()) return false;
    const int64_t misses = misses_of(found->second.function);
    return std::exchange(found->second.misses, misses) != misses;
  }

  nb::dict description;
  nb::dict tensors;
  /// All but the plain values, and their paths by their `id`.
  nb::list objects;
  nb::dict paths;
  /// By the `id` of an inner tensor, the one of torchao's that wraps it.
  nb::dict wrappers;
  nb::object watch = nb::cast(Watch());
  /// Why no trace can stand for code that reads this state, or None.
  nb::object refusal = nb::none();
  /// The `id` of the code of each function that it has found.
  nb::set codes;
  /// Whether it has tensors that eager cannot compute with alone: shards, or weights that were released.
  bool has_partial_weights = false;
  bool has_lazy_weights = false;

 private:
  /// An attribute that no code has named yet.
  struct Unread {
    nb::object path, items, name, kind;
    /// In the watch. 0 if the dict's keys are not watched.
    size_t place = 0;
  };
  using Unreads = std::vector<const Unread*>;

  /// How an item of a dict has been met. Each way is taken once.
  enum class Use : uint8_t { attribute, entry, passed };

  /// What all instances of a class have in common.
  struct Class {
    nb::object type, name, c_base;
    bool is_trusted = false, is_script = false, is_from_torchao = false;
    Parts slots;
  };

  /// A library's cache of a function's results, and how often it had missed when last asked.
  struct Cache {
    nb::object function;
    int64_t misses = 0;
  };

  static int64_t misses_of(nb::handle cache) { return nb::cast<int64_t>(cache.attr("cache_info")().attr("misses")); }

  Opened refuse(nb::object reason) {
    if (refusal.is_none()) refusal = std::move(reason);
    return {nb::str("unknown")};
  }

  void walk(Parts pending) {
    std::ranges::reverse(pending);
    while (!pending.empty()) {
      auto [path, value] = std::move(pending.back());
      pending.pop_back();
      if (description.contains(path)) path = text_of("%S #%S", path, nb::int_(description.size()));
      if (is_in(value.type(), rules_.plain_values)) {
        description[path] = nb::repr(value);
        continue;
      }
      const nb::object id = id_of(value);
      if (paths.contains(id) && !PyTuple_CheckExact(value.ptr())) {
        description[path] = text_of("the same as %S", paths[id]);
        continue;
      }
      paths[id] = path;
      objects.append(value);
      Opened opened = try_to_open(path, value);
      description[path] = opened.description;
      if (description.size() + pending.size() + opened.parts.size() > most_values) {
        refuse(text_of("it can reach more than %S Python values, such as %S", nb::int_(most_values), path));
        return;
      }
      std::ranges::move(opened.parts | std::views::reverse, std::back_inserter(pending));
    }
  }

  Opened try_to_open(nb::handle path, nb::handle value) try {
    return open(path, value);
  } catch (nb::python_error& error) {
    // Its class is the user's, and may do anything.
    if (!error.matches(PyExc_Exception)) throw;
    if (error.matches(rules_.contents.attr("Unwatchable"))) return refuse(nb::str(error.value()));
    return refuse(text_of("it uses %S, and looking into that raised %R", path, error.value()));
  }

  Opened open(nb::handle path, nb::handle value) {
    PyObject* object = value.ptr();
    const nb::handle type = value.type();
    if (PyFunction_Check(object)) return open_function(path, value);
    if (PyType_Check(object)) return open_class(value);
    if (derives_from(type, rules_.tensor)) return open_tensor(path, value);
    if (PyModule_Check(object)) return open_module(value);
    if (derives_from(type, rules_.builtin_functions)) return open_builtin(path, value);
    if (type.is(rules_.setting)) return {nb::str(watch_.probe(path, value.attr("read")))};
    if (type.is(rules_.field)) return {text_of("the field %S", value.attr("name"))};
    if (value.is(rules_.environment)) return {nb::str("os.environ")};
    const Class& kind = class_of(type);
    if (kind.is_trusted && !PyDict_Check(object) && !PyList_Check(object) && !PyTuple_Check(object))
      return opened_in(rules_.contents.attr("open_trusted")(watch, path, value));
    if (kind.is_script) return refuse(text_of("it uses %S, a ScriptModule whose state Python cannot see", path));
    if (derives_from(type, rules_.enumeration)) {
      Parts parts{{text_of("%S.name", path), value.attr("name")}, {text_of("%S.value", path), value.attr("value")}};
      extend(parts, open_object(path, value));
      return {kind.name, parts};
    }
    if (kind.c_base.is(rules_.contents.attr("CACHED_FUNCTION"))) {
      // What a package has cached is taken to stay so. The user's cache is state like any other.
      const nb::object inner = value.attr("__wrapped__");
      if (PyFunction_Check(inner.ptr()) &&
          is_true(rules_.purity.attr("is_installed")(inner.attr("__code__"), inner.attr("__module__")))) {
        caches_[PyFunction_GET_CODE(inner.ptr())] = {nb::borrow(value), misses_of(value)};
        return {text_of("a cache of %S.%S", inner.attr("__module__"), inner.attr("__qualname__"))};
      }
    }
    if (is_in(kind.c_base, rules_.attribute_getters)) reflect_on_all();
    auto [contents, parts] = open_contents(path, value, kind.c_base);
    if (!kind.c_base.is(type) || !attributes_of(value).is_none()) extend(parts, open_object(path, value));
    return {text_of("%S%S", type.attr("__qualname__"), contents), std::move(parts)};
  }

  /// Of the part of an object that is written in C, which is of the class `base`.
  Opened open_contents(nb::handle path, nb::handle value, nb::handle base) {
    if (base.is(&PyBaseObject_Type)) return {nb::str("")};
    if (PyDict_Check(value.ptr())) return open_dict(path, value, base);
    const bool is_set = base.is(&PySet_Type) || base.is(&PyFrozenSet_Type);
    if (!is_set && !PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()) && !derives_from(base, rules_.deque))
      return opened_in(rules_.contents.attr("open_contents")(watch, path, value, base));
    const nb::list members =
        PyTuple_Check(value.ptr()) ? list_of(base.attr("__iter__")(value)) : watch_.members(path, value);
    if (is_set)
      members.attr("sort")(nb::arg("key") =
                               nb::cpp_function([this](nb::handle key) { return key_text(key); }, nb::arg().none()));
    Opened opened{text_of(" of %S", nb::int_(members.size()))};
    for (size_t i = 0; i < members.size(); ++i)
      opened.parts.push_back(
          {is_set ? text_of("item %S of %S", nb::int_(i), path) : text_of("%S[%S]", path, nb::int_(i)), members[i]});
    return opened;
  }

  Opened open_dict(nb::handle path, nb::handle dict, nb::handle base) {
    watch_.items(path, dict);
    nb::list texts;
    Parts parts, keys;
    for (const auto& [key, item] : parts_in(base.attr("items")(dict))) {
      if (!is_in(key.type(), rules_.plain_values))
        keys.push_back({text_of("key %S of %S", nb::int_(texts.size()), path), key});
      const nb::object text = key_text(key);
      texts.append(text);
      parts.push_back({text_of("%S[%S]", path, text), item});
    }
    extend(parts, std::move(keys));
    if (base.is(rules_.default_dict))
      parts.push_back({text_of("%S.default_factory", path),
                       watch_.probe(path, rules_.partial(rules_.getattr, dict, "default_factory"))});
    return {text_of("(%S)", nb::str(", ").attr("join")(texts)), std::move(parts)};
  }

  /// Without addresses, which differ from process to process.
  nb::object key_text(nb::handle key) const {
    if (!PyTuple_CheckExact(key.ptr())) return derives_from(key.type(), rules_.values) ? nb::repr(key) : kind_of(key);
    nb::list texts;
    for (const nb::handle part : key) texts.append(key_text(part));
    return text_of("(%S)", nb::str(", ").attr("join")(texts));
  }

  const Class& class_of(nb::handle type) {
    if (const auto found = classes_.find(type.ptr()); found != classes_.end()) return found->second;
    const bool is_layer = derives_from(type, rules_.layer);
    Class kind{.type = nb::borrow(type),
               .name = kind_of(type),
               .is_trusted = !is_layer && rules_.is_trusted(type.attr("__module__")),
               .is_from_torchao = starts_with(type.attr("__module__"), "torchao.")};
    for (const nb::handle base : type.attr("__mro__")) {
      if (!kind.c_base.is_valid() && is_true(rules_.purity.attr("is_written_in_c")(base)))
        kind.c_base = nb::borrow(base);
      kind.is_script |= is_layer && is_text(base.attr("__name__"), "ScriptModule");
      const nb::object members = base.attr("__dict__");
      if (!is_in(nb::str("__slots__"), members)) continue;
      for (Part& member : parts_in(members.attr("items")()))
        if (Py_IS_TYPE(member.value.ptr(), &PyMemberDescr_Type)) kind.slots.push_back(std::move(member));
    }
    return classes_[type.ptr()] = std::move(kind);
  }

  Opened open_builtin(nb::handle path, nb::handle function) {
    const nb::object owner = nb::getattr(function, "__self__", nb::none());
    const nb::object module = nb::getattr(function, "__module__", nb::none());
    const nb::object name =
        text_of("%S.%S", is_true(module) ? module : nb::str("builtin"), function.attr("__qualname__"));
    const nb::object owners_class = owner.type().attr("__name__");
    const bool is_bound = !owner.is_none() && !PyModule_Check(owner.ptr());
    if (is_bound && !is_text(owners_class, "PyCapsule") && !starts_with(owners_class, "pybind11"))
      return {name, {{text_of("%S.__self__", path), owner}}};
    if (is_in(function.attr("__name__"), rules_.reflective_builtins)) reflect_on_all();
    if (is_true(rules_.purity.attr("is_pure_builtin")(function))) return {name};
    try {
      if (is_true(rules_.purity.attr("is_setting")(function)))
        return {name, {{text_of("%S()", path), watch_.probe(path, function)}}};
    } catch (nb::python_error& error) {
      // It takes arguments.
      if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_RuntimeError)) throw;
    }
    return refuse(text_of("it calls %S, which is not known to be pure", path));
  }

  bool reflects_on_all() const { return is_true(reading_.attr("reflects_on_all")); }

  void reflect_on_all() {
    if (reflects_on_all()) return;
    reading_.attr("reflects_on_all") = true;
    // In the order in which they were met, as each process has to describe them alike.
    Unreads all;
    for (const Unread& unread : unread_) all.push_back(&unread);
    unread_by_kind_.clear();
    walk(read(all));
  }

  Opened open_tensor(nb::handle path, nb::handle tensor) {
    const nb::handle type = tensor.type();
    const nb::object kind = class_of(type).name;
    const nb::object is_parameter = rules_.internals.attr("IS_PARAMETER");
    if (!type.is(rules_.tensor) && !type.is(rules_.parameter)) {
      if (is_true(imported("fusee._core.dtensors", "is_dtensor")(tensor))) {
        has_partial_weights = true;
        return opened_in(rules_.contents.attr("open_dtensor")(watch, path, tensor));
      }
      if (is_true(rules_.torchao.attr("is_torchao_tensor")(tensor))) {
        for (const nb::handle inner : rules_.torchao.attr("inner_tensors")(tensor).attr("values")())
          wrappers[id_of(inner)] = tensor;
        watch_.identity(path, tensor);
        return {text_of("%S %S %S%S", kind, rules_.torchao.attr("torchao_version")(), tensor.attr("dtype"),
                        list_of(tensor.attr("shape"))),
                attributes(path, attributes_of(tensor), kind, nb::tuple(), true)};
      }
      if (is_true(rules_.torch.attr("nn").attr("parameter").attr("is_lazy")(tensor))) {
        has_lazy_weights = true;
        watch_.identity(path, tensor);
        return {nb::str("a lazy weight")};
      }
    }
    tensors[path] = tensor;
    const nb::object layout = rules_.contents.attr("describe_layout")(tensor);
    if (type.is(imported("fusee._core.frozen", "ReleasedWeight"))) {
      has_partial_weights = true;
      return {text_of("%S %S", layout, tensor.attr(is_parameter))};
    }
    return {text_of("%S %S", layout, nb::bool_(nb::isinstance(tensor, rules_.parameter))),
            attributes(path, attributes_of(tensor), kind, nb::make_tuple(is_parameter))};
  }

  /// Those that the code may have read. The rest wait until it may.
  Parts attributes(nb::handle path, nb::handle items, nb::handle kind, nb::handle skipped, bool reads_all = false) {
    reads_all = reads_all || reflects_on_all() || is_in(kind, reflected_);
    Parts parts;
    for (const auto& [name, place] : watch_.keys(path, items)) {
      const nb::object value = item_or(items, name, Py_None);
      // A router that stands for the class's own `forward` is as good as absent.
      const bool is_plain_router =
          value.type().is(rules_.router) && is_text(name, "forward") && is_true(value.attr("stands_for_class"));
      if (is_in(name, rules_.skipped) || is_in(name, skipped) || is_plain_router) continue;
      // Python may call a special method without the code naming it.
      const bool is_special =
          !PyUnicode_CheckExact(name.ptr()) || (PyCallable_Check(value.ptr()) && starts_with(name, "__"));
      Unread unread{nb::borrow(path), nb::borrow(items), name, nb::borrow(kind), place};
      if (reads_all || is_special || is_in(name, read_attributes_) ||
          is_in(nb::make_tuple(kind, name), own_attributes_)) {
        extend(parts, read({&unread}));
      } else {
        unread_by_name_[name].push_back(&put_off(std::move(unread)));
      }
    }
    return parts;
  }

  const Unread& put_off(Unread attribute) {
    const Unread& kept = unread_.emplace_back(std::move(attribute));
    unread_by_kind_[kept.kind].push_back(&kept);
    return kept;
  }

  bool is_new(nb::handle items, nb::handle name, Use use) {
    return met_[items.ptr()][static_cast<size_t>(use)].insert(nb::borrow(name)).second;
  }

  Parts read(const Unreads& attributes) {
    Parts parts;
    for (const Unread* attribute : attributes) {
      const auto& [path, items, name, kind, place] = *attribute;
      if (place == 0) {
        extend(parts, entry(path, items, name));
        continue;
      }
      nb::object value = item_or(items, name, watch_.absent);
      if (value.is(watch_.absent) || !is_new(items, name, Use::attribute)) continue;
      if (PyFunction_Check(value.ptr())) value = rules_.unpatched(value);
      watch_.set_value(place, value);
      parts.push_back({text_of("%S.%S", path, name), value});
    }
    return parts;
  }

  /// Nothing, if it has been met before.
  Parts entry(nb::handle path, nb::handle items, nb::handle name, Use use = Use::entry) {
    if (is_in(name, rules_.skipped) || !is_new(items, name, use)) return {};
    return {{text_of("%S.%S", path, name), watch_.entry(path, items, name)}};
  }

  Parts open_object(nb::handle path, nb::handle value) {
    const Class& kind = class_of(value.type());
    const nb::object own = attributes_of(value);
    Parts parts;
    watch_.identity(path, value);
    if (!own.is_none() && derives_from(kind.type, rules_.layer)) {
      for (const nb::handle name : rules_.internals.attr("MEMBER_TABLES")) {
        const nb::object table = item_or(own, name, Py_None);
        if (!PyDict_CheckExact(table.ptr())) continue;
        watch_.items(path, table);
        for (const auto [key, member] : nb::borrow<nb::dict>(table))
          parts.push_back({text_of("%S.%S", path, key), nb::borrow(member)});
        if (!paths.contains(id_of(table))) paths[id_of(table)] = text_of("%S.%S", path, name);
      }
      extend(parts, attributes(path, own, kind.name, rules_.unread_by_forward));
    } else if (!own.is_none()) {
      extend(parts, attributes(path, own, kind.name, nb::tuple(), kind.is_from_torchao));
    }
    for (const auto& [name, slot] : kind.slots) {
      const nb::object place = text_of("%S.%S", path, name);
      const nb::object read = rules_.partial(rules_.contents.attr("value_of_slot"), slot, value);
      parts.push_back({place, watch_.probe(place, read, rules_.partial(slot.attr("__set__"), value))});
    }
    parts.push_back({text_of("%S.__class__", path), kind.type});
    return parts;
  }

  Opened open_class(nb::handle type) {
    const Class& kind = class_of(type);
    Opened opened{text_of("class %S", kind.name)};
    if (kind.c_base.is(type)) {
      if (is_in(type, rules_.attribute_getters)) reflect_on_all();
      if (is_true(rules_.purity.attr("is_pure_class")(type)) || type.is(imported("threading", "local"))) return opened;
      return refuse(text_of("it uses %S, which is not known to be pure", kind.name));
    }
    if (kind.is_trusted) return opened;
    watch_.identity(kind.name, type);
    PyObject* members = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict;
    opened.parts = attributes(kind.name, members, kind.name, rules_.tables.attr("OF_EVERY_CLASS"));
    nb::list bases = list_of(type.attr("__bases__"));
    bases.append(type.type());
    for (size_t i = 0; i < bases.size(); ++i)
      opened.parts.push_back({text_of("base %S of %S", nb::int_(i), kind.name), bases[i]});
    if (rules_.is_library(type.attr("__module__"))) return opened;
    // A class holds these outside its dict.
    for (const nb::str& name : {nb::str("__name__"), nb::str("__qualname__")})
      if (is_in(name, read_attributes_))
        opened.parts.push_back(
            {text_of("%S.%S", kind.name, name), rules_.setting(rules_.partial(rules_.getattr, type, name))});
    return opened;
  }

  /// One that is passed around as a value, so that any attribute that the code names may be its own.
  Opened open_module(nb::handle module) {
    const nb::object kind = kind_of(module), items = attributes_of(module), path = module.attr("__name__");
    Parts parts;
    if (!PyModule_CheckExact(module.ptr())) parts.push_back({text_of("%S.__class__", path), nb::borrow(module.type())});
    if (!rules_.is_library(path)) {
      extend(parts, attributes(path, items, kind, rules_.tables.attr("OF_EVERY_MODULE")));
      return {kind, parts};
    }
    // Its keys change with each import of a submodule, so only those that are read are watched.
    modules_.push_back({path, items});
    if (!is_in(path.attr("partition")(".")[0], rules_.tables.attr("PACKAGES_OF_CODE"))) {
      for (const auto [name, value] : nb::borrow<nb::dict>(items))
        if (!starts_with(name, "__")) put_off({path, items, nb::borrow(name), kind});
      if (reflects_on_all() || is_in(kind, reflected_)) extend(parts, read(take(unread_by_kind_, kind)));
    }
    for (const nb::handle name : sorted(read_attributes_.attr("intersection")(items)))
      extend(parts, entry(path, items, name));
    return {kind, parts};
  }

  Opened open_function(nb::handle path, nb::handle function) {
    const nb::object code = function.attr("__code__");
    const nb::object module = item_or(function.attr("__globals__"), nb::str("__name__"), Py_None);
    Opened opened{text_of("function %S.%S", module, function.attr("__qualname__"))};
    if (rules_.is_trusted(module)) {
      // What it wraps may be the user's. Its other cells are its own business, unless they are `vmap`'s settings.
      opened.parts = cells_of(path, function);
      if (!module.equal(rules_.internals.attr("names").attr("VMAP_MODULE")))
        std::erase_if(opened.parts, [&](const Part& part) {
          return !PyCallable_Check(part.value.ptr()) || derives_from(part.value.type(), rules_.builtin_functions);
        });
      return opened;
    }
    codes.add(id_of(code));
    opened.parts = attributes(path, attributes_of(function), class_of(function.type()).name, nb::tuple());
    if (!is_in(code, reading_.attr("codes"))) {
      unrun_[code].push_back({nb::borrow(path), nb::borrow(function)});
      return opened;
    }
    extend(opened.parts, closure(path, function));
    const nb::object digest = imported("fusee._direct.bytecode", "digest_of_code")(code);
    return {text_of("%S %S", opened.description, digest), std::move(opened.parts)};
  }

  Parts cells_of(nb::handle path, nb::handle function) {
    const nb::tuple names(function.attr("__code__").attr("co_freevars"));
    Parts parts;
    for (size_t i = 0; i < names.size(); ++i) {
      const nb::object place = text_of("%S.<%S>", path, names[i]);
      parts.push_back({place, watch_.cell(place, function.attr("__closure__")[i])});
    }
    return parts;
  }

  Parts closure(nb::handle path, nb::handle function) {
    watch_.identity(path, function);
    Parts parts = cells_of(path, function);
    if (is_true(function.attr("__code__").attr("co_kwonlyargcount")))
      watch_.probe(path, rules_.partial(rules_.getattr, function, "__kwdefaults__"));
    for (const char* name : {"__defaults__", "__kwdefaults__"})
      if (const nb::object defaults = function.attr(name); !defaults.is_none())
        parts.push_back({text_of("%S.%S", path, nb::str(name)), defaults});
    return parts;
  }

  const Rules rules_;
  Watch& watch_ = nb::cast<Watch&>(watch);
  /// A `Reading`, and three of its sets.
  const nb::object reading_, read_attributes_, own_attributes_, reflected_;
  std::unordered_map<PyObject*, Class> classes_;
  /// By the function's code.
  std::unordered_map<PyObject*, Cache> caches_;
  /// For each dict and each `Use`, the keys.
  std::unordered_map<PyObject*, std::array<std::unordered_set<nb::object, ByValue, ByValue>, 3>> met_;
  std::deque<Unread> unread_;
  Map<Unreads> unread_by_name_, unread_by_kind_;
  /// The libraries' modules, as their names and their dicts.
  Parts modules_;
  /// The functions whose code has not run, by that code.
  Map<Parts> unrun_;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  module.def("kind_of", kind_of, nb::arg().none());
  module.def("first_difference", first_difference);
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<nb::dict, nb::object>())
      .def("add_attributes", &Snapshot::add_attributes)
      .def("add_own_attributes", &Snapshot::add_own_attributes)
      .def("add_reflected", &Snapshot::add_reflected)
      .def("add_code", &Snapshot::add_code)
      .def("add_chain", &Snapshot::add_chain)
      .def("add_variable", &Snapshot::add_variable, nb::arg().none())
      .def("paths_of_weights", &Snapshot::paths_of_weights)
      .def("is_cache_miss", &Snapshot::is_cache_miss)
      .def_ro("description", &Snapshot::description)
      .def_ro("tensors", &Snapshot::tensors)
      .def_ro("objects", &Snapshot::objects)
      .def_ro("paths", &Snapshot::paths)
      .def_ro("wrappers", &Snapshot::wrappers)
      .def_ro("watch", &Snapshot::watch)
      .def_ro("refusal", &Snapshot::refusal)
      .def_ro("codes", &Snapshot::codes)
      .def_ro("has_partial_weights", &Snapshot::has_partial_weights)
      .def_ro("has_lazy_weights", &Snapshot::has_lazy_weights);
}

}  // namespace fusee
