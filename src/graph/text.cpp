#include "graph/text.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "core/error.h"
#include "core/join.h"
#include "core/scanner.h"

namespace fusee {
namespace {

/// Bytes that could end the string or the line are written as a backslash and two hex digits.
std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char c : text)
    result += std::isprint(c) != 0 && c != '"' && c != '\\' ? std::string(1, static_cast<char>(c))
                                                            : fmt::format("\\{:02x}", c);
  return result + '"';
}

/// Always with a point, an exponent or a name, which tells it from an integer.
std::string real_text(double value) {
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Graph parse() {
    while (in_.accept("size")) {
      in_.expect(fmt::format("s{}", graph_.sizes.size()));
      in_.expect(">=");
      const auto lowest = number<int64_t>(in_.word());
      in_.expect("hint");
      graph_.add_size(lowest, number<int64_t>(in_.word()));
    }
    while (in_.accept("guard")) {
      Guard& guard = graph_.guards.emplace_back(Guard{sum(), in_.accept("==")});
      if (!guard.is_equality) in_.expect(">=");
      in_.expect("0");
    }
    while (in_.peek() == '%') node();
    in_.expect("return");
    graph_.outputs = values();
    if (!in_.at_end()) in_.refuse("the end");
    return std::move(graph_);
  }

 private:
  static constexpr int deepest_nesting = 100;

  template <class T>
  T number(std::string_view word, auto... base) {
    T value{};
    const char* begin = &*word.begin();
    const auto [end, error] = std::from_chars(begin, begin + word.size(), value, base...);
    if (error != std::errc() || end != begin + word.size()) in_.refuse(fmt::format("a number in place of '{}'", word));
    return value;
  }

  Sym factor(std::string_view word, int depth) {
    if (depth > deepest_nesting) in_.refuse("a size nested less deeply");
    if (in_.accept("(")) {
      const Sym a = sum(in_.word(), depth + 1);
      in_.expect(",");
      const Sym b = sum(in_.word(), depth + 1);
      in_.expect(")");
      if (word == "div") return a / b;
      if (word == "mod") return a % b;
      if (word == "min") return min(a, b);
      if (word == "max") return max(a, b);
      in_.refuse("div, mod, min or max");
    }
    if (word.size() < 2 || word[0] != 's') return number<int64_t>(word);
    const auto id = number<size_t>(word.substr(1));
    if (id >= graph_.sizes.size()) in_.refuse("a size that was declared");
    return graph_.sizes[id];
  }

  Sym sum(std::string_view word, int depth) {
    for (Sym total = 0;; word = in_.word()) {
      Sym term = factor(word, depth);
      while (in_.accept("*")) term = term * factor(in_.word(), depth);
      total = total + term;
      if (!in_.accept("+")) return total;
    }
  }

  Sym sum() { return sum(in_.word(), 0); }

  Shape shape() {
    Shape result;
    for (in_.expect("["); !in_.accept("]"); in_.accept(",")) result.push_back(sum());
    return result;
  }

  std::string unquoted(std::string_view text) {
    std::string result;
    for (size_t i = 0; i < text.size(); ++i) {
      if (text[i] != '\\') {
        result += text[i];
        continue;
      }
      if (i + 2 >= text.size()) in_.refuse("two hex digits after a backslash");
      result += static_cast<char>(number<uint8_t>(text.substr(i + 1, 2), 16));
      i += 2;
    }
    return result;
  }

  Attribute attribute() {
    if (in_.peek() == '[') return shape();
    if (in_.accept("\"")) return unquoted(in_.until('"'));
    const std::string_view word = in_.word();
    if (word == "true" || word == "false") return word == "true";
    if (const std::optional<DType> dtype = dtype_named(word)) return *dtype;
    if (word.find_first_of(".e") != std::string_view::npos || word.ends_with("inf") || word.ends_with("nan"))
      return number<double>(word);
    return sum(word, 0);
  }

  std::vector<Node*> values() {
    std::vector<Node*> result;
    for (; in_.accept("%"); in_.accept(",")) {
      const auto found = names_.find(in_.word());
      if (found == names_.end()) in_.refuse("a value that is defined above");
      result.push_back(found->second);
    }
    return result;
  }

  void node() {
    in_.expect("%");
    const std::string_view name = in_.word();
    in_.expect("=");
    const auto* traits = std::ranges::find(primitives, in_.word(), &PrimitiveTraits::name);
    if (traits == std::end(primitives)) in_.refuse("a primitive");
    in_.expect("(");
    std::vector<Node*> operands = values();
    Attributes attributes;
    for (in_.accept(";"); !in_.accept(")"); in_.accept(",")) attributes.push_back(attribute());
    Node* added = graph_.add(traits->op, std::move(operands), std::move(attributes));
    if (in_.accept(":") && (dtype_named(in_.word()) != added->type.dtype || shape() != added->sizes()))
      in_.refuse(fmt::format("the type {}", added->type.str()));
    if (in_.accept("order"))
      for (const Sym& dim : shape()) added->layout.order.push_back(static_cast<int>(dim.constant()));
    if (in_.accept("padded")) added->layout.padded_dims = number<int>(in_.word());
    if (!names_.emplace(name, added).second) in_.refuse("a name that is not taken");
  }

  Scanner in_;
  Graph graph_;
  std::unordered_map<std::string_view, Node*> names_;
};

}  // namespace

std::string text_of(const Attribute& attribute) {
  if (const auto* flag = std::get_if<bool>(&attribute)) return *flag ? "true" : "false";
  if (const auto* size = std::get_if<Sym>(&attribute)) return size->str();
  if (const auto* real = std::get_if<double>(&attribute)) return real_text(*real);
  if (const auto* text = std::get_if<std::string>(&attribute)) return quoted(*text);
  if (const auto* dtype = std::get_if<DType>(&attribute)) return std::string(name_of(*dtype));
  return text_of(std::get<Shape>(attribute));
}

std::string to_text(const Graph& graph) {
  std::string text;
  for (const Sym& size : graph.sizes)
    text += fmt::format("size {} >= {} hint {}\n", size.str(), size.symbol().lowest, size.hint());
  for (const Guard& guard : graph.guards)
    text += fmt::format("guard {} {} 0\n", guard.value.str(), guard.is_equality ? "==" : ">=");

  std::unordered_map<const Node*, size_t> numbers;
  const auto name = [&](const Node* node) { return fmt::format("%{}", numbers.at(node)); };
  for (const auto& node : graph.nodes) {
    numbers.emplace(node.get(), numbers.size());
    text += fmt::format("{} = {}({}{}{}) : {}", name(node.get()), node->traits().name, join(node->operands, name),
                        node->operands.empty() || node->attributes.empty() ? "" : "; ",
                        join(node->attributes, [](const Attribute& attribute) { return text_of(attribute); }),
                        node->type.str());
    if (!std::ranges::is_sorted(node->layout.order)) text += " order " + text_of(as_shape(node->layout.order));
    if (node->layout.padded_dims != 0) text += fmt::format(" padded {}", node->layout.padded_dims);
    text += '\n';
  }
  return text + "return" + (graph.outputs.empty() ? "" : " ") + join(graph.outputs, name) + '\n';
}

Graph parse_graph(std::string_view text) {
  Graph graph = Parser(text).parse();
  verify(graph);
  return graph;
}

}  // namespace fusee
