#pragma once

#include "dispatch/schema.h"

namespace fusee {

/// Stands for an argument that a kernel does not read.
struct Ignored {};

/// How a typed kernel's parameter of type T is taken from a box, and which types of a schema it can stand for.
/// An `int`, an `int64_t` or a `double` fixes a symbolic integer at its present value, with a guard.
template <class T>
struct Boxing {
  static bool fits(const ArgumentType& type);
  static T unbox(const Value& value);
};

#define FUSEE_BOXED_TYPE(T)                       \
  template <>                                     \
  bool Boxing<T>::fits(const ArgumentType& type); \
  template <>                                     \
  T Boxing<T>::unbox(const Value& value);
FUSEE_BOXED_TYPE(Ignored)
FUSEE_BOXED_TYPE(Tensor)
FUSEE_BOXED_TYPE(Operand)
FUSEE_BOXED_TYPE(Sym)
FUSEE_BOXED_TYPE(int)
FUSEE_BOXED_TYPE(int64_t)
FUSEE_BOXED_TYPE(double)
FUSEE_BOXED_TYPE(bool)
FUSEE_BOXED_TYPE(std::string)
FUSEE_BOXED_TYPE(DType)
#undef FUSEE_BOXED_TYPE

template <class T>
struct Boxing<std::optional<T>> {
  static bool fits(const ArgumentType& type) {
    ArgumentType present = type;
    return std::exchange(present.is_optional, false) && Boxing<T>::fits(present);
  }
  static std::optional<T> unbox(const Value& value) {
    if (value.is_none()) return std::nullopt;
    return Boxing<T>::unbox(value);
  }
};

const Value::List& unbox_list(const Value& value);

template <class T>
struct Boxing<std::vector<T>> {
  static bool fits(const ArgumentType& type) {
    return type.is_list && !type.is_optional && Boxing<T>::fits(type.item());
  }
  static std::vector<T> unbox(const Value& value) {
    std::vector<T> items;
    for (const Value& item : unbox_list(value)) items.push_back(Boxing<T>::unbox(item));
    return items;
  }
};

template <class T>
std::remove_cvref_t<T> unbox(const Value& value) {
  return Boxing<std::remove_cvref_t<T>>::unbox(value);
}

}  // namespace fusee
