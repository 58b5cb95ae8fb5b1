#pragma once

#include <array>
#include <functional>
#include <map>

#include "dispatch/boxing.h"

namespace fusee {

class Operator;

/// A boxed kernel. Its own key is the highest of `keys`. An empty kernel is a fallthrough: its key is skipped.
using Kernel = std::function<Value(const Operator& op, KeySet keys, Stack& arguments)>;

class Operator {
 public:
  explicit Operator(Schema schema) : schema_(std::move(schema)) {}

  const Schema& schema() const { return schema_; }

  /// Runs the kernel of the highest key among those of the arguments and of this thread. With none, that is CPU.
  Value call_boxed(Stack positional, Keywords keywords = {}) const;
  /// Runs the kernel of the highest of `keys`, on arguments that are already bound.
  Value redispatch(KeySet keys, Stack& arguments) const;

  template <class Result = Tensor, class... Arguments>
  Result call(Arguments&&... arguments) const {
    return unbox<Result>(call_boxed({Value(std::forward<Arguments>(arguments))...}));
  }

 private:
  friend class Registry;

  Schema schema_;
  std::array<std::optional<Kernel>, key_count> registered_;
  /// What each key runs, computed from the registrations. Null if nothing does.
  std::array<const Kernel*, key_count> table_{};
  KeySet skipped_;
};

/// Operators by name. Registration must end before other threads call them.
///
/// For each key, an operator runs the first that exists of: its own kernel; the key's fallback, for Python and
/// Functionalize; its Composite kernel; the backend's fallback. Python and Functionalize fall through otherwise.
class Registry {
 public:
  Registry() = default;
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  Operator& define(std::string_view schema);
  void implement(Operator& op, Key key, Kernel kernel);
  void fallback(Key key, Kernel kernel);
  bool has_fallback(Key key) const { return fallbacks_[static_cast<size_t>(key)].has_value(); }

  /// Registers a typed function, which may leave out the schema's last arguments. Throws if its parameters do not fit.
  template <class Function>
  void implement_typed(Operator& op, Key key, Function function) {
    // Plain pointers share one boxing wrapper per signature, which keeps the build short.
    if constexpr (requires { +function; }) {
      implement(op, key, boxed(op.schema(), +function, +function));
    } else {
      const std::function erased(std::move(function));
      implement(op, key, boxed(op.schema(), erased, signature_of(erased)));
    }
  }

  /// Defines an operator in terms of others.
  template <class Function>
  Operator& composite(std::string_view schema, Function function) {
    Operator& op = define(schema);
    implement_typed(op, Key::composite, std::move(function));
    return op;
  }

  /// Null if there is none of this name, such as `aten::add.Tensor`.
  const Operator* find(std::string_view name) const;
  const Operator& at(std::string_view name) const;
  std::vector<std::string> schemas() const;

 private:
  using TypeTest = bool (*)(const ArgumentType&);

  template <class T>
  static bool fits(const ArgumentType& type) {
    return Boxing<std::remove_cvref_t<T>>::fits(type);
  }

  template <class Signature>
  static Signature* signature_of(const std::function<Signature>&) {
    return nullptr;
  }

  template <class Function, class Result, class... Parameters>
  static Kernel boxed(const Schema& schema, Function function, Result (*)(Parameters...)) {
    static_assert(std::is_same_v<Result, Tensor> || std::is_same_v<Result, Tensors>);
    check_signature(schema, {&fits<Parameters>...}, std::is_same_v<Result, Tensors>);
    return [function = std::move(function)](const Operator&, KeySet, [[maybe_unused]] Stack& arguments) {
      return [&]<size_t... I>(std::index_sequence<I...>) {
        return Value(function(unbox<Parameters>(arguments[I])...));
      }(std::index_sequence_for<Parameters...>());
    };
  }

  static void check_signature(const Schema& schema, std::initializer_list<TypeTest> parameters, bool gives_several);
  void compute_table(Operator& op) const;

  std::map<std::string, Operator, std::less<>> operators_;
  std::array<std::optional<Kernel>, key_count> fallbacks_;
};

}  // namespace fusee
