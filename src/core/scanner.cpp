#include "core/scanner.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"

namespace fusee {

bool Scanner::at_end() {
  position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
  return position_ == text_.size();
}

char Scanner::peek() { return at_end() ? '\0' : text_[position_]; }

bool Scanner::accept(std::string_view token) {
  if (at_end() || !text_.substr(position_).starts_with(token)) return false;
  position_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) refuse(fmt::format("'{}'", token));
}

std::string_view Scanner::word() {
  at_end();
  const size_t start = position_;
  for (; position_ < text_.size(); ++position_) {
    const auto c = static_cast<unsigned char>(text_[position_]);
    const bool in_exponent = c == '+' && position_ > start && text_[position_ - 1] == 'e';
    if (std::isalnum(c) == 0 && c != '_' && c != '.' && c != '-' && !in_exponent) break;
  }
  if (position_ == start) refuse("a name or a number");
  return text_.substr(start, position_ - start);
}

std::string_view Scanner::until(char delimiter) {
  const size_t end = text_.find(delimiter, position_);
  if (end == std::string_view::npos) refuse(fmt::format("a closing '{}'", delimiter));
  const size_t start = std::exchange(position_, end + 1);
  return text_.substr(start, end - start);
}

void Scanner::refuse(std::string_view expected) const {
  const std::string_view rest = text_.substr(position_, 40);
  fail("line {}: expected {} at '{}'", 1 + std::ranges::count(text_.substr(0, position_), '\n'), expected,
       rest.substr(0, rest.find('\n')));
}

}  // namespace fusee
