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
      {"Layout", Kind::text},   {"Device", Kind::text},   {"MemoryFormat", Kind::text}, {"Generator", Kind::text},
      {"SymBool", Kind::flag},  {"SymFloat", Kind::real},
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
    const bool is_written = aliasing == Schema::Aliasing::write;
    if (aliasing != Schema::Aliasing::none) {
      require(is_written ? schema.aliasing != Schema::Aliasing::view : schema.arguments.empty(),
              "in {}, only the first argument may be viewed, and then none written", schema.name);
      require(type.kind == Kind::tensor, "in {}, only tensors may be viewed or written", schema.name);
      schema.aliasing = aliasing;
    }
    Argument& argument =
        schema.arguments.emplace_back(Argument{std::string(scanner.word()), type, {}, keyword_only, is_written});
    if (scanner.accept("=")) argument.default_value = parse_literal(scanner);
    // PyTorch prints a default dtype as its number, and lets a schema name only these two.
    if (argument.type.kind == ArgumentType::Kind::dtype && argument.default_value &&
        argument.default_value->get_if<Sym>()) {
      const Sym number = *argument.default_value->get_if<Sym>();
      require(number == 4 || number == 6, "the default dtype of '{}' is neither i64 nor f32", argument.name);
      argument.default_value = number == 4 ? DType::i64 : DType::f32;
    }
  } while (scanner.accept(","));
  scanner.expect(")");
}

void parse_results(Scanner& scanner, Schema& schema) {
  const bool is_tuple = scanner.accept("(");
  if (is_tuple && scanner.accept(")")) return;
  do {
    const auto [type, aliasing] = parse_type(scanner);
    const bool is_written = aliasing == Schema::Aliasing::write;
    if (schema.results.empty()) schema.returns_written = is_written;
    require(is_written == schema.returns_written && (!is_written || schema.aliasing == aliasing),
            "in {}, the results must be either the written arguments or new", schema.name);
    schema.results.push_back(type);
    if (is_tuple ? scanner.peek() != ',' && scanner.peek() != ')' : scanner.peek() >= 'a') scanner.word();  // Its name.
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

size_t Schema::out_count() const {
  const auto is_out = [](const Argument& argument) {
    return argument.is_written && argument.is_keyword_only && argument.type == ArgumentType();
  };
  if (!name.ends_with(".out") && !name.ends_with("_out")) return 0;
  return std::find_if_not(arguments.rbegin(), arguments.rend(), is_out) - arguments.rbegin();
}

Tensors Schema::written(const Stack& bound) const {
  Value::List values;
  for (size_t i = 0; i < bound.size(); ++i)
    if (arguments[i].is_written) values.push_back(bound[i]);
  return tensors_in(std::move(values));
}

Value Schema::packed(Tensors tensors) const {
  if (results.empty()) return {};
  if (results.size() > 1 || results[0].is_list) return tensors;
  require(tensors.size() == 1, "{} has one result, but its kernel gave {}", name, tensors.size());
  return std::move(tensors[0]);
}

}  // namespace fusee
