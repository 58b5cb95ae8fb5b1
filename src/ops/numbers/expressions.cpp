#include "ops/numbers/expressions.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fusee {
namespace {

constexpr int most_depth = 200;

class Parser {
 public:
  Parser(std::string_view text, const Names& names) : text_(text), rest_(text), names_(names) {}

  Number whole() {
    Number value = conditional();
    if (skip_spaces(); !rest_.empty()) refuse();
    return value;
  }

 private:
  using Spellings = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  [[noreturn]] void refuse() const {
    fail<Unsupported>("Fusee cannot read the expression `{}` at `{}`", text_.substr(0, 200), rest_.substr(0, 20));
  }

  static bool is_in_name(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || (c & 0x80) != 0;
  }
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    if (is_in_name(token.back()) && rest_.size() > token.size() && is_in_name(rest_[token.size()])) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }

  std::string take(size_t count) {
    std::string taken(rest_.substr(0, count));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string name() {
    const size_t length = std::ranges::find_if_not(rest_, is_in_name) - rest_.begin();
    if (length == 0) refuse();
    return take(length);
  }

  bool is_at_string() const { return rest_.starts_with('\'') || rest_.starts_with('"'); }

  std::string string() {
    if (!is_at_string()) refuse();
    const std::string quote = take(1);
    std::string contents = take(rest_.find(quote));
    expect(quote);
    return contents;
  }

  Number number(std::string_view& from) const {
    const char* const end = from.data() + from.size();
    int64_t integer = 0;
    double real = 0;
    const auto as_integer = std::from_chars(from.data(), end, integer);
    const auto as_real = std::from_chars(from.data(), end, real);
    if (as_real.ec != std::errc()) refuse();
    from = {as_real.ptr, end};
    return as_integer.ec == std::errc() && as_integer.ptr == as_real.ptr ? Number(Sym(integer)) : Number(real);
  }

  /// Operators that group from the left.
  Number chain(Number (Parser::*operand)(), Spellings spellings) {
    for (Number left = (this->*operand)();;) {
      const auto* found = std::ranges::find_if(spellings, [&](const auto& spelling) { return accept(spelling.first); });
      if (found == spellings.end()) return left;
      left = calculate(found->second, {left, (this->*operand)()});
    }
  }

  Number nested(Number (Parser::*part)()) {
    require<Unsupported>(++depth_ <= most_depth, "an expression nests more than {} levels deep", most_depth);
    Number value = (this->*part)();
    --depth_;
    return value;
  }

  Number conditional() {
    const Number value = disjunction();
    if (!accept("if")) return value;
    const Number condition = disjunction();
    expect("else");
    return calculate("sym_ite", {condition, value, nested(&Parser::conditional)});
  }

  Number disjunction() { return chain(&Parser::conjunction, {{"or", "Or"}}); }
  Number conjunction() { return chain(&Parser::negation, {{"and", "And"}}); }
  Number negation() { return accept("not") ? calculate("Not", {nested(&Parser::negation)}) : comparison(); }

  /// In Python, `a <= b <= c` is two comparisons.
  Number comparison() {
    const Spellings spellings{{"==", "eq"}, {"!=", "ne"}, {"<=", "le"}, {">=", "ge"}, {"<", "lt"}, {">", "gt"}};
    std::vector<Number> truths;
    for (Number left = bitwise_or();;) {
      const auto* found = std::ranges::find_if(spellings, [&](const auto& spelling) { return accept(spelling.first); });
      if (found == spellings.end()) return truths.empty() ? left : calculate("And", truths);
      const Number right = bitwise_or();
      truths.push_back(calculate(found->second, {std::exchange(left, right), right}));
    }
  }

  Number bitwise_or() { return chain(&Parser::bitwise_xor, {{"|", "or_"}}); }
  Number bitwise_xor() { return chain(&Parser::bitwise_and, {{"^", "xor"}}); }
  Number bitwise_and() { return chain(&Parser::shift, {{"&", "and_"}}); }
  Number shift() { return chain(&Parser::sum, {{"<<", "lshift"}, {">>", "rshift"}}); }
  Number sum() { return chain(&Parser::product, {{"+", "add"}, {"-", "sub"}}); }
  Number product() { return chain(&Parser::unary, {{"*", "mul"}, {"//", "floordiv"}, {"/", "truediv"}, {"%", "mod"}}); }

  Number unary() {
    if (accept("-")) return calculate("neg", {nested(&Parser::unary)});
    const Number base = primary();
    return accept("**") ? calculate("pow", {base, nested(&Parser::unary)}) : base;
  }

  Number argument() {
    std::vector<std::string> keys;
    for (;;) {
      if (accept(".size()[") || accept(".shape[")) {
        const Sym dim = integer_of(number(rest_));
        expect("]");
        return names_.argument(keys, dim.constant());
      }
      if (accept(".")) {
        keys.push_back(name());
      } else if (accept("[")) {
        keys.push_back(is_at_string() ? string() : take(rest_.find(']')));
        expect("]");
      } else {
        return names_.argument(keys, std::nullopt);
      }
    }
  }

  /// The rest of SymPy's `Piecewise(ExprCondPair(value, condition), ...)`, whose last condition is true.
  Number pieces() {
    expect("ExprCondPair(");
    const Number value = nested(&Parser::conditional);
    expect(",");
    const Number condition = nested(&Parser::conditional);
    expect(")");
    if (accept(",")) return calculate("sym_ite", {condition, value, nested(&Parser::pieces)});
    expect(")");
    return value;
  }

  Number primary() {
    if (accept("(")) {
      Number inner = nested(&Parser::conditional);
      expect(")");
      return inner;
    }
    if (accept("True") || accept("true")) return Number::truth(0);
    if (accept("False") || accept("false")) return Number::truth(-1);
    if (accept("math.inf")) return Number(HUGE_VAL);
    if (accept("L")) return argument();
    if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_[0])) != 0) return number(rest_);
    std::string function = name();
    while (accept(".")) function = name();
    expect("(");
    if (function == "Piecewise") return pieces();
    if (function == "Symbol" || function == "Float") {
      const std::string quoted = string();
      take(rest_.find(')'));
      expect(")");
      std::string_view digits = quoted;
      return function == "Symbol" ? names_.symbol(quoted) : calculate("float", {number(digits)});
    }
    std::vector<Number> operands;
    do operands.push_back(nested(&Parser::conditional));
    while (accept(","));
    expect(")");
    return calculate(function, operands);
  }

  std::string_view text_;
  std::string_view rest_;
  const Names& names_;
  int depth_ = 0;
};

}  // namespace

Number evaluate_expression(std::string_view text, const Names& names) { return Parser(text, names).whole(); }

}  // namespace fusee
