#include "dispatch/schema.h"

#include <algorithm>
#include <charconv>

#include "core/scanner.h"

namespace fusee {
namespace {

using Kind = ArgumentType::Kind;

Kind parse_kind(Scanner& scanner) {
  static constexpr std::pair<std::string_view, Kind> kinds[] = {
      {"Tensor", Kind::tensor}, {"Scalar", Kind::scalar}, {"int", Kind::integer},       {"SymInt", Kind::integer},
      {"float", Kind::real},    {"bool", Kind::flag},     {"str", Kind::text},          {"ScalarType", Kind::dtype},
      {"Layout", Kind::text},   {"Device", Kind::text},   {"MemoryFormat", Kind::text},
  };
  const std::string_view word = scanner.word();
  for (const auto& [name, kind] : kinds)
    if (name == word) return kind;
  fail("a schema cannot have the type '{}'", word);
}

template <class Number>
std::optional<Number> number_in(std::string_view word) {
  Number number{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc() && end == word.data() + word.size() ? std::optional(number) : std::nullopt;
}

struct AnnotatedType {
  ArgumentType type;
  Schema::Aliasing aliasing = Schema::Aliasing::none;
};

AnnotatedType parse_type(Scanner& scanner) {
  AnnotatedType parsed{{.kind = parse_kind(scanner)}};
  ArgumentType& type = parsed.type;
  if (scanner.accept("("))
    parsed.aliasing =
        scanner.until(')').find('!') == std::string_view::npos ? Schema::Aliasing::view : Schema::Aliasing::write;
  type.is_optional = scanner.accept("?");
  if (scanner.accept("[")) {
    type.is_list = true;
    type.list_length = number_in<int>(scanner.until(']')).value_or(0);
    type.has_optional_items = std::exchange(type.is_optional, scanner.accept("?"));
  }
  return parsed;
}

Value parse_literal(Scanner& scanner) {
  if (scanner.accept("\"")) return std::string(scanner.until('"'));
  if (scanner.accept("[")) {
    Value::List items;
    while (!scanner.accept("]")) {
      if (!items.empty()) scanner.expect(",");
      items.push_back(parse_literal(scanner));
    }
    return items;
  }
  const std::string_view word = scanner.word();
  if (word == "None") return {};
  if (word == "True" || word == "False") return word == "True";
  if (const auto integer = number_in<int64_t>(word)) return *integer;
  if (const auto real = number_in<double>(word)) return *real;
  fail("a schema cannot have the default '{}'", word);
}

void parse_arguments(Scanner& scanner, Schema& schema) {
  if (scanner.accept(")")) return;
  bool keyword_only = false;
  do {
    if (scanner.accept("*")) {
      keyword_only = true;
      continue;
    }
    const auto [type, aliasing] = parse_type(scanner);
    if (aliasing != Schema::Aliasing::none) {
      require(schema.arguments.empty(), "in {}, only the first argument may be viewed or written", schema.name);
      schema.aliasing = aliasing;
    }
    Argument& argument = schema.arguments.emplace_back(Argument{std::string(scanner.word()), type, {}, keyword_only});
    if (scanner.accept("=")) argument.default_value = parse_literal(scanner);
  } while (scanner.accept(","));
  scanner.expect(")");
}

void parse_results(Scanner& scanner, Schema& schema) {
  const bool is_tuple = scanner.accept("(");
  if (is_tuple && scanner.accept(")")) return;
  do {
    schema.results.push_back(parse_type(scanner).type);
    if (is_tuple && scanner.peek() != ',' && scanner.peek() != ')') scanner.word();
  } while (is_tuple && scanner.accept(","));
  if (is_tuple) scanner.expect(")");
}

}  // namespace

Schema parse_schema(std::string_view text) {
  Scanner scanner(text);
  Schema schema{.text = std::string(text), .name = std::string(scanner.until('('))};
  require(schema.name.find("::") != std::string::npos, "the operator '{}' needs a namespace", schema.name);
  parse_arguments(scanner, schema);
  scanner.expect("->");
  parse_results(scanner, schema);
  if (!scanner.at_end()) scanner.refuse("the end of the schema");
  return schema;
}

Stack Schema::bind(Stack positional, Keywords keywords) const {
  Stack stack = std::move(positional);
  require(stack.size() <= arguments.size() && (stack.empty() || !arguments[stack.size() - 1].is_keyword_only),
          "{} does not take {} positional arguments", name, stack.size());
  while (stack.size() < arguments.size()) {
    const Argument& argument = arguments[stack.size()];
    const auto given = std::ranges::find(keywords, argument.name, &Keywords::value_type::first);
    if (given != keywords.end()) {
      stack.push_back(std::move(given->second));
      keywords.erase(given);
    } else if (argument.default_value) {
      stack.push_back(*argument.default_value);
    } else {
      fail("{} needs the argument '{}'", name, argument.name);
    }
  }
  if (!keywords.empty()) fail("{} has no further argument '{}'", name, keywords.front().first);
  for (size_t i = 0; i < stack.size(); ++i)
    if (arguments[i].type.list_length > 0 && stack[i].get_if<Sym>() != nullptr)
      stack[i] = Value::List(arguments[i].type.list_length, stack[i]);
  return stack;
}

}  // namespace fusee
