#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/error.h"
#include "core/function_ref.h"
#include "dispatch/tensor.h"

namespace fusee {

/// A kernel needs a number while tracing, but got one that is known only at call time.
struct NeedsNumber : Unsupported {
  using Unsupported::Unsupported;
};

/// A tensor or a number. PyTorch passes either for both `Tensor` and `Scalar`.
class Operand {
 public:
  Operand(Tensor tensor) : held_(std::move(tensor)) {}
  Operand(Sym integer) : held_(std::move(integer)) {}
  Operand(bool flag) : held_(flag) {}
  Operand(int integer) : held_(Sym(integer)) {}
  Operand(int64_t integer) : held_(Sym(integer)) {}
  Operand(double real) : held_(real) {}

  /// Null for a number.
  const Tensor* tensor() const { return std::get_if<Tensor>(&held_); }
  /// Numbers are bool, i64 or f64.
  DType dtype() const;
  /// The value of a bool or an integer.
  std::optional<Sym> integer() const;
  /// The value of a number that is not symbolic.
  std::optional<double> constant() const;

 private:
  std::variant<Tensor, bool, Sym, double> held_;
};

/// A boxed argument or result. Layouts, devices and memory formats are strings; several results are a list.
struct Value {
  using List = std::vector<Value>;

  Value();
  Value(std::nullopt_t);
  Value(Tensor tensor);
  Value(bool flag);
  Value(Sym integer);
  Value(int integer) : Value(Sym(integer)) {}
  Value(int64_t integer) : Value(Sym(integer)) {}
  Value(double real);
  Value(std::string text);
  Value(const char* text) : Value(std::string(text)) {}
  Value(DType dtype);
  Value(List items);
  template <class T>
  Value(const std::vector<T>& items) : Value(List(items.begin(), items.end())) {}
  template <class T>
  Value(const std::optional<T>& item) : Value(item ? Value(*item) : Value()) {}

  // Out of line, or every file of operators would compile the variant's visitors again.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  bool is_none() const { return held.index() == 0; }
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&held);
  }

  std::variant<std::monostate, Tensor, bool, Sym, double, std::string, DType, List> held;
};

using Stack = std::vector<Value>;
using Tensors = std::vector<Tensor>;

/// Visits the value's tensors, those in lists too.
void for_each_tensor(Value& value, FunctionRef<void(Tensor&)> visit);
Tensors tensors_in(Value value);

}  // namespace fusee
