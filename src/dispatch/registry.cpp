#include "dispatch/registry.h"
#include "core/fork_safety.h"

#include <algorithm>
#include <cstdio>

namespace fusee {
namespace {

/// `f` goes with `f.out`, and `f.x` with `f.x_out`.
std::string name_of_variant(const Schema& schema) {
  const std::string& name = schema.name;
  if (schema.out_count() == 0) return name + (name.find('.') == std::string::npos ? ".out" : "_out");
  return name.ends_with(".out") || name.ends_with("_out") ? name.substr(0, name.size() - 4) : "";
}

bool is_out_variant(const Schema& out, const Schema& functional) {
  const auto is_tensor = [](const ArgumentType& type) { return type == ArgumentType(); };
  const auto inputs = std::span(out.arguments).first(out.arguments.size() - out.out_count());
  return functional.aliasing == Schema::Aliasing::none && out.out_count() == functional.results.size() &&
         std::ranges::all_of(functional.results, is_tensor) && std::ranges::none_of(inputs, &Argument::is_written) &&
         std::ranges::equal(inputs, functional.arguments, {}, &Argument::type, &Argument::type);
}

std::string describe(const Operator* op, Key key) {
  if (op == nullptr) return fmt::format("the fallback of the {} key", name_of(key));
  return fmt::format("the {} kernel of {}", name_of(key), op->schema().name);
}

}  // namespace

Place::Place(std::source_location location) {
  const std::string_view path = location.file_name();
  const size_t folder = path.rfind('/', path.rfind('/') - 1);
  text = fmt::format("{}:{}", folder == std::string_view::npos ? path : path.substr(folder + 1), location.line());
}

Operator& Registry::define(std::string_view schema, const Place& place) {
  const Schema parsed = parse_schema(schema);
  const ForkSafeLock lock(mutex_);
  if (const auto earlier = operators_.find(parsed.name); earlier != operators_.end())
    fail("{} is defined twice: at {} and at {}", parsed.name, earlier->second.place().text, place.text);

  const auto entry = operators_.find(name_of_variant(parsed));
  Operator* variant = entry == operators_.end() ? nullptr : &entry->second;
  if (variant != nullptr) {
    const Schema& other = variant->schema();
    if (!(parsed.out_count() > 0 ? is_out_variant(parsed, other) : is_out_variant(other, parsed))) {
      // A few of PyTorch's own overloads are named like variants, but are none.
      require(parsed.name.starts_with("aten::"),
              "{}, at {}, does not fit {}, at {}: an .out variant has the same arguments, then a keyword-only "
              "Tensor(a!) for each result",
              schema, place.text, other.text, variant->place().text);
      variant = nullptr;
    }
  }
  Operator& op = operators_.try_emplace(parsed.name, *this, parsed, place).first->second;
  op.variant_ = variant;
  if (variant != nullptr) variant->variant_ = &op;
  return op;
}

Operator& Registry::define_at(std::string_view schema, std::source_location location) {
  return define(schema, location);
}

Registrations& Registry::registrations(const Operator* op, Key key) {
  require(op != nullptr || key != Key::composite, "the Composite key cannot have a fallback");
  require(op == nullptr || &op->registry_ == this, "the operator belongs to another registry");
  return (op != nullptr ? op->registered_ : fallbacks_)[static_cast<size_t>(key)];
}

Handle Registry::add_fallback(Key key, Kernel kernel, const Place& place) {
  return add(nullptr, key, {std::move(kernel), place});
}

Handle Registry::add(const Operator* op, Key key, Registration registration) {
  return add(op, key, std::move(registration), [](const std::string& warning) { fmt::print(stderr, "{}\n", warning); });
}

Handle Registry::add(const Operator* op, Key key, Registration registration, Warn warn) {
  require(op == nullptr || !op->schema().name.starts_with("prim::"), "the primitives take no further kernels");
  Registrations& all = registrations(op, key);
  const auto added = std::make_shared<const Registration>(std::move(registration));
  // The handle holds the kernel, so that its destructor, which may wait for Python, never runs under the lock.
  Handle handle([this, &all, added] {
    const ForkSafeLock lock(mutex_);
    std::erase(all, added);
  });
  std::optional<Place> overridden;
  {
    const ForkSafeLock lock(mutex_);
    if (!all.empty()) overridden = all.back()->place;
    all.push_back(added);
  }
  if (overridden)
    warn(
        fmt::format("fusee: {}, from {}, is overridden at {}", describe(op, key), overridden->text, added->place.text));
  return handle;
}

void Registry::add_for_good(const Operator* op, Key key, Registration registration) {
  Registrations& all = registrations(op, key);
  const ForkSafeLock lock(mutex_);
  if (!all.empty()) fail("{} is registered twice", describe(op, key));
  all.push_back(std::make_shared<const Registration>(std::move(registration)));
}

void Registry::implement(const Operator& op, Key key, Kernel kernel, const Place& place) {
  add_for_good(&op, key, {std::move(kernel), place});
}

void Registry::implement_composite(const Operator& op, Kernel kernel) {
  implement(op, Key::composite, std::move(kernel), op.place());
}

void Registry::fallback(Key key, Kernel kernel, const Place& place) {
  add_for_good(nullptr, key, {std::move(kernel), place});
}

const Operator* Registry::find(std::string_view name) const {
  const ForkSafeLock lock(mutex_);
  const auto entry = operators_.find(name);
  return entry == operators_.end() ? nullptr : &entry->second;
}

const Operator& Registry::at(std::string_view name) const {
  const Operator* op = find(name);
  if (op == nullptr) fail<Unsupported>("there is no operator {}", name);
  return *op;
}

std::vector<std::string> Registry::schemas() const {
  const ForkSafeLock lock(mutex_);
  std::vector<std::string> texts;
  texts.reserve(operators_.size());
  for (const auto& [name, op] : operators_) texts.push_back(op.schema().text);
  return texts;
}

}  // namespace fusee
