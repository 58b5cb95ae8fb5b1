#include "import/argument_trees.h"

#include <cmath>
#include <set>

namespace fusee::pt2 {
namespace {

/// A key of a dict may be any of Python's values, but is nearly always a string or an integer.
Json plain_key(const Json& key) {
  require<Unsupported>(key.is_primitive(),
                       "a dict among its arguments or results has a key that is no string or number");
  return key;
}

Json as_json(const Value& constant) {
  if (const auto* integer = constant.get_if<Sym>()) return integer->constant();
  if (const auto* flag = constant.get_if<bool>()) return *flag;
  if (const auto* text = constant.get_if<std::string>()) return *text;
  return constant.get_if<double>() != nullptr ? Json(*constant.get_if<double>()) : Json();
}

/// Walks what `torch.utils._pytree.treespec_dumps` writes.
class Namer {
 public:
  Namer(const Json& module, const Leaves& leaves) : module_(module), leaves_(leaves) {}

  Json walk(const Json& spec, const std::string& path, int depth) {
    require<Unsupported>(depth <= most_nesting, "its arguments or results nest more than {} levels deep", most_nesting);
    if (spec.at("type").is_null()) return leaf(path.empty() ? "output" : path);
    const Json::array_t& children = items_of(spec.at("children_spec"));
    const Json keys = keys_of(spec);
    Json items = Json::array();
    for (size_t i = 0; i < children.size(); ++i) {
      const Json key = keys.is_null() ? Json(i) : keys.at(i);
      const std::string start = !path.empty() ? path + '.' : key.is_string() ? "" : "output.";
      items.push_back(walk(children[i], start + (key.is_string() ? text_in(key) : key.dump()), depth + 1));
    }
    Json node{{"kind", spec.at("type") == "builtins.list" ? "list" : "tuple"}, {"items", std::move(items)}};
    if (!keys.is_null()) node["keys"] = keys;
    if (!keys.is_null()) node["kind"] = spec.at("type") == "collections.namedtuple" ? "namedtuple" : "dict";
    return node;
  }

  /// Null if its children go by position.
  Json keys_of(const Json& spec) const {
    const Json& context = spec.at("context");
    Json parsed = context.is_string() ? Json::parse(text_in(context), nullptr, false) : Json();
    const Json* keys = &parsed;
    if (spec.at("type") == "collections.namedtuple")
      keys = &module_.at("treespec_namedtuple_fields").at(text_in(context)).at("field_names");
    if (spec.at("type") == "collections.defaultdict") keys = &context.at("dict_context");
    // A dataclass lists its fields, and then those that are None.
    if (keys->is_array() && keys->size() == 2 && keys->at(0).is_array() && keys->at(1).is_array() &&
        !text_in(spec.at("type")).starts_with("builtins."))
      keys = &keys->at(0);
    if (!keys->is_array() || keys->size() != spec.at("children_spec").size()) return nullptr;
    Json plain = Json::array();
    for (const Json& key : *keys) plain.push_back(plain_key(key));
    return plain;
  }

  void finish() const { require<BadFile>(next_ == leaves_.size(), "its signature does not fit its graph"); }

 private:
  Json leaf(const std::string& name) {
    require<BadFile>(next_ < leaves_.size(), "its signature does not fit its graph");
    require<Unsupported>(names_.insert(name).second, "two of its arguments or results would both be named '{}'", name);
    const auto& [argument, its_name] = leaves_[next_++];
    *its_name = name;
    if (argument->kind != Argument::Kind::constant)
      return {{"kind", argument->kind == Argument::Kind::tensor ? "tensor" : "number"}, {"name", name}};
    if (const auto* real = argument->constant.get_if<double>(); real != nullptr && !std::isfinite(*real))
      return {{"kind", "float"}, {"name", name}, {"value", fmt::format("{}", *real)}};
    return {{"kind", "constant"}, {"name", name}, {"value", as_json(argument->constant)}};
  }

  const Json& module_;
  const Leaves& leaves_;
  size_t next_ = 0;
  std::set<std::string> names_;
};

}  // namespace

std::string name_leaves(const Json& module, const Leaves& arguments, const Leaves& results) {
  const Json& signature = module.at("module_call_graph").at(0).at("signature");
  const Json in_spec = Json::parse(text_in(signature.at("in_spec")));
  const Json out_spec = Json::parse(text_in(signature.at("out_spec")));
  const Json::array_t& positional = items_of(in_spec.at(1).at("children_spec").at(0).at("children_spec"));
  const Json& named = in_spec.at(1).at("children_spec").at(1);

  Namer inputs(module, arguments);
  Json keys = Json::array();
  Json items = Json::array();
  const auto add = [&](const Json& spec, const std::string& name) {
    keys.push_back(name);
    items.push_back(inputs.walk(spec, name, 0));
  };
  const Json* names = member(signature, "forward_arg_names");
  for (size_t i = 0; i < positional.size(); ++i)
    add(positional[i], names != nullptr && i < names->size() ? text_in(names->at(i)) : fmt::format("args_{}", i));
  const Json keywords = inputs.keys_of(named);
  for (size_t i = 0; i < keywords.size(); ++i) add(named.at("children_spec").at(i), text_in(keywords.at(i)));
  inputs.finish();

  Namer outputs(module, results);
  const Json structure{{"arguments", {{"kind", "dict"}, {"keys", keys}, {"items", items}}},
                       {"positional", positional.size()},
                       {"results", outputs.walk(out_spec.at(1), "", 0)}};
  outputs.finish();
  return structure.dump();
}

}  // namespace fusee::pt2
