#include "dispatch/registry.h"

namespace fusee {
namespace {

constexpr size_t slot(Key key) { return static_cast<size_t>(key); }

}  // namespace

Value Operator::call_boxed(Stack positional, Keywords keywords) const {
  Stack arguments = schema_.bind(std::move(positional), std::move(keywords));
  KeySet keys = local_keys().included | KeySet{Key::cpu};
  for (Value& argument : arguments) for_each_tensor(argument, [&](const Tensor& tensor) { keys = keys | tensor.keys; });
  return redispatch(keys - local_keys().excluded, arguments);
}

Value Operator::redispatch(KeySet keys, Stack& arguments) const {
  keys = keys - skipped_;
  require(!keys.empty(), "a call of {} has no dispatch key left", schema_.name);
  const Key key = keys.highest();
  const Kernel* kernel = table_[slot(key)];
  require<Unsupported>(kernel != nullptr, "{} has no kernel for the {} key", schema_.name, name_of(key));
  const std::optional<Kernel>& composite = registered_[slot(Key::composite)];
  if (!composite || kernel != &*composite) return (*kernel)(*this, keys, arguments);
  // The factories that a composite calls have no arguments to take the backend from.
  const KeyScope backend({.included = {key}, .excluded = {Key::functionalize}});
  return (*kernel)(*this, keys, arguments);
}

Operator& Registry::define(std::string_view schema) {
  Schema parsed = parse_schema(schema);
  const std::string name = parsed.name;
  const auto [entry, is_new] = operators_.try_emplace(name, std::move(parsed));
  require(is_new, "{} is defined twice", name);
  compute_table(entry->second);
  return entry->second;
}

void Registry::implement(Operator& op, Key key, Kernel kernel) {
  require(!op.registered_[slot(key)], "{} already has a kernel for the {} key", op.schema().name, name_of(key));
  op.registered_[slot(key)] = std::move(kernel);
  compute_table(op);
}

void Registry::fallback(Key key, Kernel kernel) {
  require(key != Key::composite && !has_fallback(key), "the {} key cannot take another fallback", name_of(key));
  fallbacks_[slot(key)] = std::move(kernel);
  for (auto& [name, op] : operators_) compute_table(op);
}

void Registry::compute_table(Operator& op) const {
  op.skipped_ = {};
  for (size_t i = 0; i < slot(Key::composite); ++i) {
    const auto key = static_cast<Key>(i);
    const std::optional<Kernel>* choice = &op.registered_[i];
    if (!*choice && is_backend(key)) choice = &op.registered_[slot(Key::composite)];
    if (!*choice) choice = &fallbacks_[i];
    op.table_[i] = *choice ? &**choice : nullptr;
    if (*choice ? !**choice : !is_backend(key)) op.skipped_ = op.skipped_ | KeySet{key};
  }
}

void Registry::check_signature(const Schema& schema, std::initializer_list<TypeTest> parameters, bool gives_several) {
  require(parameters.size() <= schema.arguments.size(), "a kernel takes more arguments than {}", schema.text);
  auto argument = schema.arguments.begin();
  for (const TypeTest fits : parameters) {
    require(fits(argument->type), "a kernel's parameter does not fit '{}' of {}", argument->name, schema.text);
    ++argument;
  }
  require(gives_several == (schema.results.size() != 1 || schema.results[0].is_list),
          "a kernel's result does not fit {}", schema.text);
}

const Operator* Registry::find(std::string_view name) const {
  const auto entry = operators_.find(name);
  return entry == operators_.end() ? nullptr : &entry->second;
}

const Operator& Registry::at(std::string_view name) const {
  const Operator* op = find(name);
  if (op == nullptr) fail<Unsupported>("there is no operator {}", name);
  return *op;
}

std::vector<std::string> Registry::schemas() const {
  std::vector<std::string> texts;
  texts.reserve(operators_.size());
  for (const auto& [name, op] : operators_) texts.push_back(op.schema().text);
  return texts;
}

}  // namespace fusee
