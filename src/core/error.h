#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace fusee {

/// Any failure that Fusee reports.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A valid program that Fusee cannot compile. The caller may run it some other way.
struct Unsupported : Error {
  using Error::Error;
};

/// An index, found in a tensor at run time, that lies outside its dimension.
struct IndexOutOfRange : Error {
  using Error::Error;
};

/// A file that is missing, damaged or of another kind.
struct BadFile : Error {
  using Error::Error;
};

/// Arguments that a model cannot take.
struct BadInput : Error {
  using Error::Error;
};

/// The caller has asked for the work to end.
struct Cancelled : Error {
  using Error::Error;
};

/// A message without its "fusee: ", to put inside another.
inline std::string_view without_prefix(std::string_view message) {
  constexpr std::string_view prefix = "fusee: ";
  return message.substr(message.starts_with(prefix) ? prefix.size() : 0);
}

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format(message, std::forward<Args>(args)...));
}

template <class Kind = Error, class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail<Kind>(message, std::forward<Args>(args)...);
}

}  // namespace fusee
