#pragma once

#include <string_view>

namespace fusee {

/// A cursor over text, for the small grammars of schemas and graphs. It skips white space between tokens.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  bool at_end();
  /// The next character, or 0 at the end.
  char peek();
  /// Consumes `token` if it comes next.
  bool accept(std::string_view token);
  void expect(std::string_view token);
  /// A name or a number: letters, digits and `_ . -`, with the `+` of an exponent.
  std::string_view word();
  /// Everything before `delimiter`, which is consumed too.
  std::string_view until(char delimiter);

  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  std::string_view text_;
  size_t position_ = 0;
};

}  // namespace fusee
