#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <source_location>

#include "core/handle.h"
#include "dispatch/boxing.h"

namespace fusee {

class Operator;
class Registry;

/// A boxed kernel. Its own key is the highest of `keys`. An empty kernel is a fallthrough: its key is skipped.
using Kernel = std::function<Value(const Operator& op, KeySet keys, Stack& arguments)>;

/// The file and line of a definition or a registration.
struct Place {
  Place(std::source_location location);
  explicit Place(std::string text) : text(std::move(text)) {}

  std::string text;
};

struct Registration {
  Kernel kernel;
  Place place;
  /// Set instead of `kernel` for one that was written in Python. It serves only the calls that PyTorch makes.
  std::shared_ptr<void> python_function;
};

/// Those of one key. The last one is in force.
using Registrations = std::vector<std::shared_ptr<const Registration>>;

/// An entry of an operator's table: what a key runs, and why.
struct Choice {
  /// Null if nothing runs.
  std::shared_ptr<const Registration> registration;
  /// What it was registered for: the operator, its `.out` or functional variant, or null for the key's fallback.
  const Operator* op = nullptr;
  Key key = Key::composite;
};

/// What a typed function takes and gives, for comparing with a schema.
struct TypedSignature {
  enum class Gives : uint8_t { nothing, one, several };
  using TypeTest = bool (*)(const ArgumentType&);

  template <class Result, class... Parameters>
  static TypedSignature of(Result (*)(Parameters...)) {
    static_assert(std::is_void_v<Result> || std::is_same_v<Result, Tensor> || std::is_same_v<Result, Tensors>);
    static constexpr std::array<TypeTest, sizeof...(Parameters)> tests{
        &Boxing<std::remove_cvref_t<Parameters>>::fits...};
    return {tests, std::is_void_v<Result>           ? Gives::nothing
                   : std::is_same_v<Result, Tensor> ? Gives::one
                                                    : Gives::several};
  }

  std::span<const TypeTest> parameters;
  Gives gives = Gives::one;
};

class Operator {
 public:
  Operator(const Registry& registry, Schema schema, Place place)
      : registry_(registry), schema_(std::move(schema)), place_(std::move(place)) {}

  const Schema& schema() const { return schema_; }
  const Place& place() const { return place_; }

  /// Runs the kernel of the highest key among those of the arguments and of this thread. With none, that is CPU.
  Value call_boxed(Stack positional, Keywords keywords = {}) const;
  /// Runs the kernel of the highest of `keys`, on arguments that are already bound.
  Value redispatch(KeySet keys, Stack& arguments) const;

  template <class Result = Tensor, class... Arguments>
  Result call(Arguments&&... arguments) const {
    return unbox<Result>(call_boxed({Value(std::forward<Arguments>(arguments))...}));
  }

  /// The operator as a function, such as `Tensor(Tensor, double)`. Throws unless that fits the schema.
  template <class Signature>
  auto typed(const Place& place = std::source_location::current()) const {
    return [&]<class Result, class... Parameters>(Result (*signature)(Parameters...)) {
      check_call(TypedSignature::of(signature), place);
      return [this](Parameters... arguments) -> Result {
        [[maybe_unused]] const Value results = call_in_order({Value(arguments)...});
        if constexpr (!std::is_void_v<Result>) return unbox<Result>(results);
      };
    }(static_cast<Signature*>(nullptr));
  }

  /// What a key runs, if the program is for `device`. Python's registrations count only for a call from PyTorch.
  Choice choose(Key key, Key device = Key::cpu, bool from_pytorch = false) const;
  /// The schema, and a line for each key that says what it runs.
  std::string table() const;
  /// Throws Unsupported, listing the keys that do have a kernel.
  [[noreturn]] void fail_for_lack_of(Key key) const;

 private:
  friend class Registry;

  void check_call(const TypedSignature& signature, const Place& place) const;
  /// Takes the keyword-only arguments by position too.
  Value call_in_order(Stack arguments) const;

  const Registry& registry_;
  Schema schema_;
  Place place_;
  // The registry's mutex guards these two.
  mutable std::array<Registrations, key_count> registered_;
  /// The `.out` variant of a functional operator, and the reverse.
  const Operator* variant_ = nullptr;
};

/// Operators by name. Any thread may register at any time. Definitions are never taken back.
///
/// For each key, an operator runs the first that exists of: its own kernel; the key's fallback, for Python and
/// Functionalize; its Composite kernel; the backend's fallback. Python and Functionalize fall through otherwise.
/// docs/extending.md has the rest.
class Registry {
 public:
  using Warn = FunctionRef<void(const std::string&)>;

  Registry() = default;
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  Operator& define(std::string_view schema, const Place& place = std::source_location::current());

  /// Registers a typed function: a shape rule for Meta, a decomposition for Composite, or a device's kernel.
  /// Throws unless it fits the schema, and warns if it overrides another. The handle must not outlive the registry.
  template <class Function>
  Handle add_kernel(const Operator& op, Key key, Function function,
                    const Place& place = std::source_location::current()) {
    return add(&op, key, {boxed(op, key, std::move(function), place, true), place});
  }
  /// Registers what a key runs for the operators that have nothing else for it.
  Handle add_fallback(Key key, Kernel kernel, const Place& place = std::source_location::current());
  /// Registers a boxed kernel, or a fallback if `op` is null. Without `warn`, warnings go to standard error.
  Handle add(const Operator* op, Key key, Registration registration);
  Handle add(const Operator* op, Key key, Registration registration, Warn warn);

  // Fusee's own registrations are for good, and none of them overrides another.

  void implement(const Operator& op, Key key, Kernel kernel, const Place& place = std::source_location::current());
  void fallback(Key key, Kernel kernel, const Place& place = std::source_location::current());

  /// The function may leave out the schema's last arguments.
  template <class Function>
  void implement_typed(const Operator& op, Key key, Function function,
                       const Place& place = std::source_location::current()) {
    implement(op, key, boxed(op, key, std::move(function), place, false), place);
  }

  /// Defines an operator in terms of others.
  template <class Function>
  Operator& composite(std::string_view schema, Function function,
                      std::source_location location = std::source_location::current()) {
    Operator& op = define_at(schema, location);
    implement_composite(op, boxed(op, Key::composite, std::move(function), op.place(), false));
    return op;
  }

  /// Null if there is none of this name, such as `aten::add.Tensor`.
  const Operator* find(std::string_view name) const;
  const Operator& at(std::string_view name) const;
  std::vector<std::string> schemas() const;
  /// The key's fallback, if it has one.
  Choice fallback_of(Key key, bool from_pytorch = false) const;

 private:
  friend class Operator;

  template <class Signature>
  static Signature* signature_of(const std::function<Signature>&) {
    return nullptr;
  }

  template <class Function>
  static Kernel boxed(const Operator& op, Key key, Function function, const Place& place, bool takes_all) {
    // Plain pointers share one boxing wrapper per signature, which keeps the build short.
    if constexpr (requires { +function; }) {
      check_kernel(op, key, TypedSignature::of(+function), place, takes_all);
      return wrapper(+function, +function);
    } else {
      const std::function erased(std::move(function));
      check_kernel(op, key, TypedSignature::of(signature_of(erased)), place, takes_all);
      return wrapper(erased, signature_of(erased));
    }
  }

  template <class Function, class Result, class... Parameters>
  static Kernel wrapper(Function function, Result (*)(Parameters...)) {
    return [function = std::move(function)](const Operator&, KeySet, [[maybe_unused]] Stack& arguments) {
      return [&]<size_t... I>(std::index_sequence<I...>) {
        if constexpr (std::is_void_v<Result>) {
          function(unbox<Parameters>(arguments[I])...);
          return Value();
        } else {
          return Value(function(unbox<Parameters>(arguments[I])...));
        }
      }(std::index_sequence_for<Parameters...>());
    };
  }

  static void check_kernel(const Operator& op, Key key, const TypedSignature& signature, const Place& place,
                           bool takes_all);
  Operator& define_at(std::string_view schema, std::source_location location);
  void implement_composite(const Operator& op, Kernel kernel);
  void add_for_good(const Operator* op, Key key, Registration registration);
  Registrations& registrations(const Operator* op, Key key);

  mutable std::mutex mutex_;
  std::map<std::string, Operator, std::less<>> operators_;
  std::array<Registrations, key_count> fallbacks_;
};

}  // namespace fusee
