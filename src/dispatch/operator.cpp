// An operator's table, and the way of a call through it.

#include <algorithm>

#include "core/fork_safety.h"
#include "core/join.h"
#include "dispatch/device_kernels.h"
#include "dispatch/registry.h"

namespace fusee {
namespace {

Choice latest(const std::array<Registrations, key_count>& registered, const Operator* op, Key key, bool from_pytorch) {
  const Registrations& all = registered[static_cast<size_t>(key)];
  for (auto entry = all.rbegin(); entry != all.rend(); ++entry)
    if (from_pytorch || !(*entry)->python_function) return {*entry, op, key};
  return {};
}

std::string describe(const Choice& choice, const Operator& op, Key key) {
  if (!choice.registration) return is_backend(key) ? "none" : "falls through";
  const Registration& registration = *choice.registration;
  std::string text = fmt::format("{} {}", name_of(choice.key), choice.op != nullptr ? "kernel" : "fallback");
  if (choice.op != nullptr && choice.key == Key::composite) text = "decomposition";
  if (choice.op != nullptr && choice.key == Key::meta) text = "shape rule";
  if (!registration.kernel && !registration.python_function) text = "falls through";
  if (choice.op != nullptr && choice.op != &op) text += " of " + choice.op->schema().name;
  return fmt::format("{}, from {}", text, registration.place.text);
}

Value run(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments) {
  const Key key = keys.highest();
  if (is_device(choice.key) && key == Key::trace) return trace_device_kernel(choice, op, keys, arguments);
  if (is_device(choice.key)) return run_device_kernel(choice, op, keys, arguments);
  if (!is_backend(key)) return choice.registration->kernel(op, keys, arguments);

  // The factories that a composite calls have no arguments to take the backend from.
  std::optional<KeyScope> backend;
  if (choice.key == Key::composite) backend.emplace(LocalKeys{.included = {key}, .excluded = {Key::functionalize}});
  const Operator& owner = choice.op != nullptr ? *choice.op : op;
  if (&owner == &op && (op.schema().aliasing != Schema::Aliasing::write || !is_device(key)))
    return choice.registration->kernel(op, keys, arguments);
  Stack own(arguments.begin(), arguments.begin() + std::ssize(owner.schema().arguments));
  Value values = choice.registration->kernel(owner, keys, own);
  return is_device(key) ? write_on_host(op, arguments, std::move(values)) : values;
}

}  // namespace

Choice Registry::fallback_of(Key key, bool from_pytorch) const {
  const ForkSafeLock lock(mutex_);
  return latest(fallbacks_, nullptr, key, from_pytorch);
}

Choice Operator::choose(Key key, Key device, bool from_pytorch) const {
  const ForkSafeLock lock(registry_.mutex_);
  Choice choice;
  const auto fallback = [&](Key of) {
    choice = latest(registry_.fallbacks_, nullptr, of, from_pytorch);
    return choice.registration != nullptr;
  };
  const auto kernel = [&](Key of) {
    choice = latest(registered_, this, of, from_pytorch);
    // Only a device's kernel can be given memory for its results, so only that serves the functional variant.
    const bool shares = is_device(of) || (schema_.out_count() > 0 && (of == Key::meta || of == Key::composite));
    if (!choice.registration && variant_ != nullptr && shares)
      choice = latest(variant_->registered_, variant_, of, from_pytorch);
    return choice.registration != nullptr;
  };
  if (kernel(key) || key == Key::composite) return choice;
  if (!is_backend(key)) return fallback(key) ? choice : Choice();
  if (key == Key::meta) return kernel(Key::composite) || fallback(key) ? choice : Choice();

  if (is_device(key)) device = key;
  // An OpenCL program calls kernels with tensors in the host's memory, so the CPU's will do.
  const Key second = device == Key::opencl ? Key::cpu : device;
  const bool exists = kernel(device) || kernel(Key::composite) || kernel(second) || fallback(key) || fallback(device) ||
                      fallback(second);
  return exists ? choice : Choice();
}

std::string Operator::table() const {
  std::string text = fmt::format("{}, defined at {}\n", schema_.text, place_.text);
  for (const Key key : call_keys)
    text += fmt::format("  {:<15}{}\n", name_of(key), describe(choose(key, Key::cpu, true), *this, key));
  return text;
}

void Operator::fail_for_lack_of(Key key) const {
  std::vector<Key> served;
  for (size_t i = 0; i < key_count; ++i) {
    const auto other = static_cast<Key>(i);
    const Choice choice = choose(other, Key::cpu, true);
    if (choice.op != nullptr && choice.key == other) served.push_back(other);
  }
  fail<Unsupported>("{} has no kernel for the {} key. The keys that have one: {}", schema_.name, name_of(key),
                    served.empty() ? "none" : join(served, [](Key other) { return name_of(other); }));
}

Value Operator::call_boxed(Stack positional, Keywords keywords) const {
  Stack arguments = schema_.bind(std::move(positional), std::move(keywords));
  KeySet keys = local_keys().included | KeySet{Key::cpu};
  const auto note_dtype = [&](DType dtype) {
    if (is_complex(dtype)) keys = keys | KeySet{Key::complex};
  };
  for (Value& argument : arguments) {
    if (const auto* dtype = argument.get_if<DType>()) note_dtype(*dtype);
    for_each_tensor(argument, [&](const Tensor& tensor) {
      keys = keys | tensor.keys;
      note_dtype(tensor.dtype());
    });
  }
  return redispatch(keys - local_keys().excluded, arguments);
}

Value Operator::call_in_order(Stack arguments) const {
  Keywords keywords;
  for (; !arguments.empty() && schema_.arguments[arguments.size() - 1].is_keyword_only; arguments.pop_back())
    keywords.emplace_back(schema_.arguments[arguments.size() - 1].name, std::move(arguments.back()));
  return call_boxed(std::move(arguments), std::move(keywords));
}

Value Operator::redispatch(KeySet keys, Stack& arguments) const {
  const KeySet devices = keys.below(Key::meta);
  const Key device = devices.empty() ? Key::cpu : devices.highest();
  for (; !keys.empty(); keys = keys.below(keys.highest())) {
    const Key key = keys.highest();
    // It keeps the kernel alive, should another thread drop its handle now.
    const Choice choice = choose(key, device);
    if (!choice.registration && is_backend(key)) fail_for_lack_of(key == Key::trace ? device : key);
    if (choice.registration && choice.registration->kernel) return run(choice, *this, keys, arguments);
  }
  fail("a call of {} has no dispatch key left", schema_.name);
}

}  // namespace fusee
